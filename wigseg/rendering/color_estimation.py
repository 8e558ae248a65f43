"""The foreground and background colors that mix at an object's boundary.

They vary slowly, so they are estimated on a subsampled copy of the image.
"""

from typing import NamedTuple

import cv2
import numpy as np

REMAP_WIDTH = 1024  # cv2.remap takes its coordinates as a 2D map, with each dimension below 2¹⁵.
CHUNK_PIXELS = 2**16  # The temporaries of this many pixels fit in the CPU cache.


class SamplingGrid(NamedTuple):
    """Every `stride`th pixel. Unlike averaging, subsampling keeps hair texture and does not mix colors."""

    stride: int

    @classmethod
    def from_long_edge(cls, image_long_edge: int, grid_long_edge: int) -> SamplingGrid:
        return cls(max(round(image_long_edge / grid_long_edge), 1))

    def subsample(self, image: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(image[:: self.stride, :: self.stride])

    def upsample(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """(h, w) on the grid -> `shape` (H, W)."""
        return cv2.resize(values, None, fx=self.stride, fy=self.stride)[: shape[0], : shape[1]]

    def interpolate(self, values: np.ndarray, pixel_coordinates: np.ndarray) -> np.ndarray:
        """float32 (h, w, C) on the grid, at the image's (x, y) coordinates (n, 2) -> (n, C)."""
        return sample_bilinear(values, pixel_coordinates / np.float32(self.stride))


def sample_bilinear(values: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """float32 (h, w, C), at its own (x, y) coordinates (n, 2) -> (n, C)."""
    padded = np.zeros((-(-len(coordinates) // REMAP_WIDTH) * REMAP_WIDTH, 2), np.float32)
    padded[: len(coordinates)] = coordinates
    x, y = padded.T.reshape(2, -1, REMAP_WIDTH)
    samples = cv2.remap(values, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return samples.reshape(-1, values.shape[2])[: len(coordinates)]


def find_nonzero_chunks(mask: np.ndarray) -> list[np.ndarray]:
    """The (x, y) coordinates of the nonzero pixels of a uint8 (H, W), in arrays (n ≤ `CHUNK_PIXELS`, 2)."""
    coordinates = cv2.findNonZero(mask)
    if coordinates is None:
        return []
    return np.split(coordinates.reshape(-1, 2), range(CHUNK_PIXELS, len(coordinates), CHUNK_PIXELS))


def interpolate_push_pull(colors: np.ndarray, weight: np.ndarray, coarse_weight: float) -> np.ndarray:
    """Fill float32 (h, w, 3) from its surroundings where `weight` (h, w) is low.

    Args:
        coarse_weight: The weight of the next coarser pyramid level in each level's weighted mean.
    """
    pyramid = [cv2.merge([*(plane * weight for plane in cv2.split(colors)), weight])]
    while max(pyramid[-1].shape[:2]) > 1:
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    filled = pyramid.pop()
    filled = filled / np.maximum(filled[..., 3:], 1e-30)
    filled[..., 3] = 1
    for level in reversed(pyramid):  # The fourth channel is the weight, which is 1 after the division.
        sums = cv2.scaleAdd(cv2.resize(filled, level.shape[1::-1]), coarse_weight, level)
        filled = cv2.divide(sums, cv2.merge([cv2.extractChannel(sums, 3)] * 4))
    return cv2.cvtColor(filled, cv2.COLOR_RGBA2RGB)


def dot_rgb(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The dot product of two (..., 3) along the last axis."""
    product = first * second
    return product[..., 0] + product[..., 1] + product[..., 2]


def estimate_alpha(
    colors: np.ndarray, foreground_color: np.ndarray, background_color: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Project `colors` onto the line from the background to the foreground color. All are float32 (..., 3).

    Returns:
        The unclamped alpha, and the residual distance from that line segment relative to its length.
    """
    direction, offset = foreground_color - background_color, colors - background_color
    squared_contrast = dot_rgb(direction, direction)
    alpha = dot_rgb(offset, direction) / (squared_contrast + 1)
    residual = offset - alpha.clip(0, 1)[..., None] * direction
    return alpha, np.sqrt(dot_rgb(residual, residual) / (squared_contrast + 100))
