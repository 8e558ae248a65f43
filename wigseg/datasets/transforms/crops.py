"""Split an image into its context input and its crops."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS
from numpy.random import Generator

from wigseg.datasets.synthetic.noise import sample_log_uniform
from wigseg.datasets.tiled_images import LazyImage, to_contiguous
from wigseg.ops.sampling import resize_images

STRIP_ROWS = 64


@dataclass
class Crop:
    image: np.ndarray  # (S, S, 3) uint8
    mask: np.ndarray  # (S, S) uint8
    valid: np.ndarray  # (S, S) bool, false on padding
    box: tuple[float, float, float, float]  # Left, top, right and bottom, as fractions of the image.
    zoom: float  # Crop pixels per image pixel.
    long_edge: float  # Of the image at `zoom`, in pixels.
    prior: np.ndarray | None = None  # (S, S) logits, instead of the model's coarse mask
    logit_bounds: np.ndarray | None = None  # (2, S, S): the lower and upper bounds of the prior's logits


def create_rng() -> Generator:
    """Seeded from NumPy's global state, which mmengine seeds for each run and worker."""
    return np.random.default_rng(np.random.randint(2**31))


def resize_image(image: np.ndarray | LazyImage, height: int, width: int) -> np.ndarray:
    """uint8 (H, W) or (H, W, 3). An RGB image is resized exactly as in prediction."""
    is_lazy = isinstance(image, LazyImage)
    if isinstance(image, LazyImage):
        image = image.read_for_size(height, width)
    if image.strides[1] < 0:  # Flipped by `Reframe`. Flipping the result is cheaper than copying the input.
        return cv2.flip(resize_image(image[:, ::-1], height, width), 1)
    if image.ndim == 2 and image.shape[0] <= height and image.shape[1] <= width:
        return cv2.resize(image, (width, height))  # Upsampling needs no antialiasing.
    # torch takes twice as long for one channel as for three, so a large mask is first halved.
    factor = 2 if is_lazy else 4
    while image.ndim == 2 and image.shape[0] >= factor * height and image.shape[1] >= factor * width:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_LINEAR)
    # torch resizes each row first. Doing that in strips avoids a full copy of a non-contiguous image.
    if len(image) > STRIP_ROWS and image.shape[1] != width and not image.flags.c_contiguous:
        strips = (image[top : top + STRIP_ROWS] for top in range(0, len(image), STRIP_ROWS))
        image = np.concatenate([resize_image(strip, len(strip), width) for strip in strips])
    batch = torch.from_numpy(np.ascontiguousarray(np.atleast_3d(image)))[None].permute(0, 3, 1, 2)
    resized = resize_images(batch, (height, width))[0].permute(1, 2, 0).numpy()
    return np.ascontiguousarray(resized if image.ndim == 3 else resized[..., 0])


def _find_edge_pixels(mask: np.ndarray) -> np.ndarray:
    """uint8 (H, W) -> rows and columns (n, 2)."""
    return np.argwhere(cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) > 32)


@TRANSFORMS.register_module()
class SplitPhoto(BaseTransform):
    """Make the context input and several crops from one decoded image.

    Args:
        view_size: The size of the model's context input; the runner fills it in.
        crops, crop_size: The number of square crops, and their size in pixels. If they are omitted, the
            runner fills in the config's `crops_per_photo` and `crop_size`.
        native: The fraction of crops at the image's native scale. The others are scaled so that the image's
            long edge is between `ratios` times `view_size`, but upsampled by at most `max_zoom`.
        on_edge: The fraction of crops on the mask's boundary; the others are sampled uniformly.
    """

    def __init__(
        self,
        view_size: int,
        crops: int = 2,
        crop_size: int = 512,
        native: float = 0.5,
        ratios: Sequence[float] = (1, 17),
        max_zoom: float = 2.0,
        on_edge: float = 0.75,
    ) -> None:
        self.view_size, self.crops, self.crop_size = view_size, crops, crop_size
        self.native, self.ratios, self.max_zoom, self.on_edge = native, ratios, max_zoom, on_edge

    def transform(self, sample: dict) -> dict:
        image, mask, rng = sample.pop("img"), sample.pop("mask"), create_rng()
        context_input, context_mask = (resize_image(x, self.view_size, self.view_size) for x in (image, mask))
        edge_pixels = _find_edge_pixels(context_mask) if self.crops else np.empty((0, 2))
        crops = []
        for _ in range(self.crops):
            on_edge = len(edge_pixels) and rng.random() < self.on_edge
            center = (
                (rng.choice(edge_pixels) + rng.random(2) - 0.5) / self.view_size if on_edge else rng.random(2)
            )
            crops.append(
                self._extract_crop(image, mask, center, self._sample_zoom(max(mask.shape), rng), rng)
            )
        return sample | {"view": context_input, "view_mask": context_mask, "crops": crops}

    def _sample_zoom(self, long_edge: int, rng: Generator) -> float:
        if rng.random() < self.native:
            return 1.0
        low, high = (min(ratio * self.view_size / long_edge, self.max_zoom) for ratio in self.ratios)
        return sample_log_uniform(rng, low, high)

    def _extract_crop(
        self, image: np.ndarray, mask: np.ndarray, center: np.ndarray, zoom: float, rng: Generator
    ) -> Crop:
        size, shape = self.crop_size, np.array(mask.shape)
        source_size = max(round(size / zoom), 1)
        extent = np.minimum(source_size, shape)  # Rows and columns taken from the image.
        start = np.rint(center * shape - source_size * rng.uniform(0.2, 0.8, 2))
        start = start.clip(0, shape - extent).astype(int)
        rows, columns = (max(round(length * size / source_size), 1) for length in extent)
        region = np.s_[start[0] : start[0] + extent[0], start[1] : start[1] + extent[1]]
        image, mask = image[region], mask[region]
        if source_size > size:
            image, mask = resize_image(image, rows, columns), resize_image(mask, rows, columns)
        image, mask = to_contiguous(np.asarray(image)), to_contiguous(np.asarray(mask))
        if source_size < size:
            image = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_CUBIC)
            mask = cv2.resize(mask, (columns, rows), interpolation=cv2.INTER_LINEAR)
            mask = cv2.addWeighted(mask, zoom, mask, 0, 127.5 * (1 - zoom))  # The edge stays a pixel wide.
        # Reflection padding, so that BatchNorm gets only real pixels. The loss ignores the padding.
        image, mask = (
            cv2.copyMakeBorder(x, 0, size - rows, 0, size - columns, cv2.BORDER_REFLECT)
            for x in (image, mask)
        )
        valid = np.zeros((size, size), bool)
        valid[:rows, :columns] = True
        (top, left), (bottom, right) = start / shape, (start + extent * size / (rows, columns)) / shape
        return Crop(image, mask, valid, (left, top, right, bottom), zoom, zoom * shape.max())
