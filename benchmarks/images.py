"""Cases on images and masks: the included models, cut-outs, metrics and CLI commands."""

import shlex
import subprocess
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.measure import Work
from wigseg.datasets.samples import list_images
from wigseg.datasets.synthetic.scenes import generate_layout
from wigseg.io.encoders import RenderedImage
from wigseg.io.images import DecodedImage, read_image, write_png

Shape = tuple[int, int]


def _generate_sample(shape: Shape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A synthetic image, its mask, and a soft prediction that is shifted by a few pixels."""
    image, mask = (cv2.resize(x, shape[::-1]) for x in generate_layout((270, 480), np.random.default_rng(0)))
    return image, cv2.threshold(mask, 127, 255, cv2.THRESH_BINARY)[1], cv2.blur(np.roll(mask, 7, 1), (15, 15))


def load_images(directory: Path | None, shape: Shape, max_count: int) -> list[np.ndarray]:
    """Up to `max_count` evenly spaced images, resized. Without a `directory`, one synthetic image."""
    paths = list_images(directory) if directory else []
    selected_paths = paths[:: max(-(-len(paths) // max_count), 1)]
    return [cv2.resize(read_image(path).rgb, shape[::-1]) for path in selected_paths] or [
        _generate_sample(shape)[0]
    ]


def prepare_prediction(
    directory: Path | None, shape: Shape, precision: str, device: str, **options: Any
) -> Work:
    """From an array to its mask. Large or dense cases use fewer images."""
    from wigseg import Predictor

    predictor = Predictor(device=device, precision=precision, **options)
    max_count = 3 if options.get("dense") or shape[0] > 2160 else 24
    return Work([partial(predictor, image) for image in load_images(directory, shape, max_count)])


def prepare_file_conversion(
    convert_file: Callable[[bytes], bytes], directory: Path | None, shape: Shape
) -> Work:
    """From a JPEG's bytes to those of its cut-out as a PNG. A peer's case can use this too."""
    return Work(
        [
            partial(convert_file, RenderedImage(image).encode("jpeg"))
            for image in load_images(directory, shape, 4)
        ]
    )


def prepare_cutout_file(
    directory: Path | None, model: str, shape: Shape, precision: str, device: str
) -> Work:
    from wigseg import Predictor
    from wigseg.rendering.options import RenderOptions
    from wigseg.rendering.render import render_to_bytes
    from wigseg.runtime.matting import run_matting_network

    predictor = Predictor(model=model, device=device, precision=precision)

    def convert_file(content: bytes) -> bytes:
        image = read_image(content)
        return render_to_bytes(image, predictor(image), RenderOptions("cutout"), run_matting_network)

    return prepare_file_conversion(convert_file, directory, shape)


def prepare_cutout(shape: Shape, precision: str, device: str) -> Work:
    from wigseg.rendering.cutout import create_cutout
    from wigseg.rendering.matting import estimate_alpha_matte
    from wigseg.runtime.matting import run_matting_network

    image, _, prediction = _generate_sample(shape)
    return Work(
        [
            lambda: create_cutout(
                DecodedImage(image),
                estimate_alpha_matte(DecodedImage(image), prediction, run_matting_network),
            )
        ]
    )


def prepare_metrics(shape: Shape, precision: str, device: str, with_boundary: bool) -> Work:
    from wigseg.evaluation import score_image

    _, mask, prediction = _generate_sample(shape)
    return Work([partial(score_image, prediction, mask, with_boundary)])


def prepare_pysodmetrics(shape: Shape, precision: str, device: str) -> Work:
    import py_sod_metrics as peer

    _, mask, prediction = _generate_sample(shape)
    with warnings.catch_warnings(action="ignore"):
        metrics = [peer.MAE(), peer.Smeasure(), peer.Emeasure(), peer.Fmeasure()]
    return Work([lambda: [metric.step(prediction, mask) for metric in metrics]])


def prepare_command(
    arguments: str, directory: Path | None, shape: Shape, precision: str, device: str
) -> Work:
    """A new interpreter for each run, in a directory with one image, one mask and one prediction."""
    working_directory = tempfile.TemporaryDirectory()
    (image,), (_, mask, prediction) = load_images(directory, shape, 1), _generate_sample(shape)
    cv2.imwrite(f"{working_directory.name}/image.jpg", image[..., ::-1])
    write_png(Path(working_directory.name, "masks/x.png"), mask)
    write_png(Path(working_directory.name, "predictions/x.png"), prediction)
    command = [sys.executable, *shlex.split(arguments)]
    return Work(
        [lambda: subprocess.run(command, cwd=working_directory.name, check=True, capture_output=True)]
    )


def prepare_onnx_command(directory: Path | None, shape: Shape, precision: str, device: str) -> Work:
    """From a new interpreter to a cut-out, with an ONNX export of lite."""
    export_directory = tempfile.TemporaryDirectory()
    path = f"{export_directory.name}/lite.onnx"
    subprocess.run(
        [sys.executable, "-m", "wigseg", "export", path, "--model", "lite"], check=True, capture_output=True
    )
    arguments = f"-m wigseg predict image.jpg --format cutout --checkpoint {shlex.quote(path)}"
    work = prepare_command(arguments, directory, shape, precision, device)
    weakref.finalize(work.steps[0], export_directory.cleanup)
    return work
