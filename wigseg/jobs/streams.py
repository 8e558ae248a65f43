"""Prediction on a stream of images, for `Predictor`'s batch methods."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image

from wigseg.errors import WigsegError
from wigseg.io.images import DecodedImage, read_image
from wigseg.io.tensors import CHANNEL_COUNTS, is_tensor
from wigseg.runtime.image_segmenter import ImageSegmenter, ModelInput
from wigseg.runtime.pipeline import run_pipeline


def _snapshot_source(source: Any) -> Any:
    """The iterable may reuse or close `source` when it advances, which is before a worker reads it."""
    if is_tensor(source):
        return source.detach().clone()
    if isinstance(source, np.ndarray):
        return source.copy()
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    try:
        return source if isinstance(source, str | os.PathLike | bytes) else read_image(source)
    except WigsegError as error:
        return error


def _is_one_image(shape: tuple[int, ...]) -> bool:
    """(3, H, W) counts as one, although it could be three gray images."""
    return len(shape) < 3 or (len(shape) == 3 and (shape[0] in CHANNEL_COUNTS or shape[2] in CHANNEL_COUNTS))


def predict_stream[Output](
    segmenter: ImageSegmenter,
    images: Any,
    settings: dict[str, Any],
    write: Callable[[Any, Any], Output],
    return_exceptions: bool,
    decodes_tensors: bool = False,
) -> Iterator[Output | WigsegError]:
    """Yield `write(image, mask)` for each of `images`. An image is a `DecodedImage` or a tensor.

    Args:
        decodes_tensors: Convert tensors to `DecodedImage` too.
    """
    is_array = isinstance(images, np.ndarray) or is_tensor(images)
    is_single = isinstance(images, str | os.PathLike | bytes | Image.Image | DecodedImage)
    if is_single or hasattr(images, "read") or (is_array and _is_one_image(images.shape)):
        raise WigsegError(f"images must be an iterable of images, not one {type(images).__name__}")
    segmenter.backend.settings.replace_settings(**settings)  # Raises now, and not for each image.

    def read_input(source: Any) -> tuple[Any, ModelInput]:
        if isinstance(source, WigsegError):
            raise source
        image = source if is_tensor(source) and not decodes_tensors else read_image(source)
        return image, segmenter.prepare_input(image)

    def iterate_outputs(sources: Iterator) -> Iterator[Output | WigsegError]:
        futures = run_pipeline(
            sources,
            read_input,
            lambda inputs: segmenter.predict_masks([model_input for _, model_input in inputs], **settings),
            lambda image_and_input, mask: write(image_and_input[0], mask),
            segmenter,
        )
        with closing(futures):
            for future in futures:
                error = future.exception()
                yield error if return_exceptions and isinstance(error, WigsegError) else future.result()

    return iterate_outputs(map(_snapshot_source, images))
