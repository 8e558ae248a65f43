"""Selects the backend for a checkpoint, and imports only that one."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from wigseg.checkpoints.model_names import is_onnx_file
from wigseg.errors import WigsegError, require_package
from wigseg.io.files import StrPath
from wigseg.runtime.backend import Backend


def import_backend(checkpoint: StrPath | None) -> ModuleType:
    """Return the module of the backend for `checkpoint`. Importing its libraries can take seconds."""
    if is_onnx_file(checkpoint):
        require_package("onnxruntime", "An ONNX file")
        return import_module("wigseg.runtime.onnx_backend")
    if find_spec("torch") is None:
        raise WigsegError(
            "torch is not installed, so the checkpoint must be an ONNX file from `wigseg export`. "
            "Pass it as --checkpoint, or as the first argument of Predictor."
        )
    return import_module("wigseg.runtime.torch_backend")


def load_backend(
    checkpoint: StrPath, device: Any, encoder_dir: StrPath | None, providers: Sequence | None, **settings: Any
) -> Backend:
    """`Predictor` describes the arguments."""
    if is_onnx_file(checkpoint):
        return import_backend(checkpoint).OnnxBackend(checkpoint, device, providers, **settings)
    if providers is not None:
        raise WigsegError("providers applies only to an ONNX file. For a torch model, pass device.")
    return import_backend(checkpoint).TorchBackend(checkpoint, device, encoder_dir, **settings)
