"""From a decoded image to its mask, with or without an input mask."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from wigseg.accelerate.memory import release_freed_memory
from wigseg.geometry.tiles import count_images_per_batch
from wigseg.io.images import DecodedImage, ImageSource, read_image, to_model_input, zero_transparent_pixels
from wigseg.io.tensors import is_tensor, tensor_to_rgb
from wigseg.runtime.backend import Backend, Context
from wigseg.runtime.mask_constraint import MaskConstraint

_UINT8_PROBABILITIES = (np.arange(256) / 255).clip(1e-4, 1 - 1e-4)
_UINT8_LOGITS = np.log(_UINT8_PROBABILITIES / (1 - _UINT8_PROBABILITIES)).astype(np.float32)


class ModelInput(NamedTuple):
    pixels: Any  # uint8 sRGB (H, W, 3), as an array or a tensor.
    alpha: np.ndarray | None = None


class ImageSegmenter:
    """Runs a `Backend` on images. Every method returns uint8 (H, W) unless it says otherwise.

    In all methods, `context` is the result of `encode_context`, and `settings` override the backend's.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self.device = backend, backend.device
        self._last_shape: tuple[int, ...] = ()

    @property
    def batch_size(self) -> int:
        """For `predict_masks`, if the next images have the size of the last one."""
        if not (self.backend.prefers_batches and self._last_shape):
            return 1
        return count_images_per_batch(self._last_shape[0] * self._last_shape[1])

    @property
    def can_overlap(self) -> bool:
        """Whether a CPU is idle. If not, other work preempts one of the model's threads, which stalls all."""
        thread_count = self.backend.count_threads()
        return thread_count == 1 or thread_count < (os.process_cpu_count() or 1)

    def prepare_input(self, image: ImageSource) -> ModelInput:
        """Do the work that precedes the model, on any thread. An RGB tensor stays on its device."""
        if is_tensor(image) and self.backend.uses_torch and (pixels := tensor_to_rgb(image)) is not None:
            return ModelInput(pixels)
        image = read_image(image)
        return ModelInput(to_model_input(image), image.alpha)

    def predict_masks(self, inputs: Sequence[ModelInput], **settings: Any) -> list[Any]:
        """The mask of each image's salient object. It is a tensor if `pixels` is."""
        self._track_shape(max((tuple(x.pixels.shape) for x in inputs), key=math.prod))
        masks = self.backend.predict_masks([x.pixels for x in inputs], **settings)
        return [zero_transparent_pixels(mask, x.alpha) for mask, x in zip(masks, inputs, strict=True)]

    def encode_context(self, image: ImageSource, **settings: Any) -> Context:
        """The output of the context branch, which later calls on the same image can reuse."""
        return self.backend.encode_context(self._get_pixels(read_image(image)), **settings)

    def __call__(self, image: ImageSource, context: Context | None = None, **settings: Any) -> np.ndarray:
        """The mask of the salient object."""
        image = read_image(image)
        return zero_transparent_pixels(self._run_refiner(image, context, None, **settings), image.alpha)

    def refine_mask(
        self,
        image: ImageSource,
        mask: np.ndarray,
        context: Context | None = None,
        min_band: float | None = None,
        **settings: Any,
    ) -> np.ndarray:
        """Refine a coarse `mask` of any size within its boundary band. See `MaskConstraint`."""
        image = read_image(image)
        constraint = MaskConstraint(mask, image.rgb.shape[:2], min_band)
        prior_logits = constraint.compute_prior_logits()
        refined = self._run_refiner(image, context, prior_logits, **settings)
        return zero_transparent_pixels(constraint.clamp_to_boundary_band(refined), image.alpha)

    def refine_boundary(self, image: DecodedImage, mask: np.ndarray, context: Context) -> np.ndarray:
        """Run only the full-resolution pass, on a uint8 `mask` (h, w) that is accurate at its own size."""
        return self._run_refiner(image, context, cv2.LUT(mask, _UINT8_LOGITS), passes=())

    def _run_refiner(
        self, image: DecodedImage, context: Context | None, prior_logits: np.ndarray | None, **settings: Any
    ) -> np.ndarray:
        return self.backend.predict_mask(self._get_pixels(image), context, prior_logits, **settings)

    def _get_pixels(self, image: DecodedImage) -> np.ndarray:
        pixels = to_model_input(image)
        self._track_shape(pixels.shape)
        return pixels

    def _track_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self._last_shape:  # Freed heap blocks are reused only by images of the same size.
            release_freed_memory()
        self._last_shape = shape
