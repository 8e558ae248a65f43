import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from wigseg.runtime.onnx_sessions import create_session_options, onnxruntime


def compute_mean_error(first, second):
    return np.abs(first / 255 - second / 255).mean()


def open_session(path):
    return onnxruntime.InferenceSession(path, create_session_options())


def predict_with_graph(session, image):
    """Return the output `masks` for one image, from 0 to 255."""
    return 255 * session.run(None, {"photos": image[None]})[0][0]
