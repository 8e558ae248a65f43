"""Limiting the refinement of an input mask to its boundary, so that its choice of object is kept."""

import cv2
import numpy as np

from wigseg.errors import WigsegError
from wigseg.io.masks import MASK_THRESHOLD, read_input_mask
from wigseg.regions import (
    compute_distance_to,
    compute_signed_distance,
    downsample_to_long_edge,
    find_boundary,
)
from wigseg.runtime.mask_resolution import estimate_resolution

PRIOR_LONG_EDGE = 1280
PRIOR_SLOPE = 5.0  # Logits per pixel at that size.
# Fractions of the image's long edge. The model's boundary is typically `MODEL_BOUNDARY_ERROR` from the true
# one, so only a greater disagreement shows that the input mask is coarse, and widens the boundary band.
MODEL_BOUNDARY_ERROR, MIN_BAND_RADIUS, MAX_BAND_RADIUS = 0.0007, 0.00025, 0.02
BAND_GAIN = 8  # The band's radius per unit of that excess disagreement.
MIN_EXACT_RESOLUTION = 128  # A mask with a shorter long edge is always treated as coarse.


def _compute_min_band(resolution: int, long_edge: int) -> float:
    """The edge error of a mask with `resolution` pixels along its long edge, as a fraction of the image's."""
    return (1 / resolution - 1 / min(MIN_EXACT_RESOLUTION, long_edge)) / 2


class MaskConstraint:
    """An input mask of any size (h, w), for an image whose displayed `shape` is (H, W).

    Args:
        min_band: How far its boundary may always move, as a fraction of the image's long edge. By default
            that follows from the mask's resolution, which is estimated if the mask may have been upsampled.
    """

    def __init__(self, source: np.ndarray, shape: tuple[int, int], min_band: float | None = None) -> None:
        mask = read_input_mask(source)
        self._may_be_upsampled = min_band is None and max(mask.shape) >= MIN_EXACT_RESOLUTION
        self._min_band = max(min_band or MIN_BAND_RADIUS, _compute_min_band(max(mask.shape), max(shape)))
        (mask_height, mask_width), (height, width) = mask.shape, shape
        # Many models output a square mask. Any other mismatch is a crop, a rotation or a wrong file.
        aspect_error = abs(mask_height * width - mask_width * height)
        if mask_height != mask_width and aspect_error > max(*mask.shape, *shape):
            raise WigsegError(
                f"mask is {mask_width}×{mask_height}, but the image is displayed as {width}×{height}. "
                "A mask must have its image's aspect ratio, or be square."
            )
        interpolation = cv2.INTER_AREA if mask_height > height and mask_width > width else cv2.INTER_CUBIC
        self.mask = cv2.resize(mask, (width, height), interpolation=interpolation)

    def compute_prior_logits(self) -> np.ndarray:
        """float32 (h, w): the prior for the detail branch."""
        foreground = downsample_to_long_edge(self.mask, PRIOR_LONG_EDGE) > MASK_THRESHOLD
        return (PRIOR_SLOPE * compute_signed_distance(foreground)).astype(np.float32)

    def clamp_to_boundary_band(self, refined: np.ndarray) -> np.ndarray:
        """The model's uint8 mask (H, W) near the input mask's boundary, and the input mask elsewhere."""
        foreground, long_edge = self.mask > MASK_THRESHOLD, max(self.mask.shape)
        boundary, predicted_boundary = find_boundary(foreground), find_boundary(refined > MASK_THRESHOLD)
        if not (boundary.any() and predicted_boundary.any()):
            return self.mask
        distance = compute_distance_to(boundary)
        excess_error = np.median(distance[predicted_boundary]) / long_edge - MODEL_BOUNDARY_ERROR
        min_band = self._min_band
        if self._may_be_upsampled and (resolution := estimate_resolution(foreground, distance, refined)):
            min_band = max(min_band, _compute_min_band(resolution, long_edge))
        radius = long_edge * min(max(BAND_GAIN * excess_error, min_band), MAX_BAND_RADIUS)
        # The band must not cover a small object completely.
        radius = min(radius, distance.max(where=foreground, initial=0) / 4)

        max_change = cv2.convertScaleAbs((np.float32(radius) - distance).clip(0, 1), alpha=255)
        binary = foreground.view(np.uint8) * np.uint8(255)
        lower_bound = cv2.min(self.mask, cv2.subtract(binary, max_change))
        upper_bound = cv2.max(self.mask, cv2.add(binary, max_change))
        return cv2.min(cv2.max(refined, lower_bound), upper_bound)
