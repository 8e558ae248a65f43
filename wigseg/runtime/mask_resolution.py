"""Estimating the resolution from which a mask was upsampled.

Smoothness is not sufficient: the exact mask of a ball is smooth too. But the model's refined mask is close to
the true one, so if the input is the true mask resampled through a coarse grid, resampling the refined mask
through the same grid brings it closer to the input. For an exact input, no grid does so.
"""

import cv2
import numpy as np

from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import downsample_to_long_edge

RESOLUTIONS = range(16, 97)  # Along the long edge. A finer mask is about as exact as the model.
PROBE_RADIUS = 1 / 250  # Of the long edge. A disagreement beyond it is not a boundary error.
PROBE_COUNT, MIN_PROBE_COUNT = 8000, 500
# Any grid also smooths the model's noise, so the best one must beat similar sizes by this factor.
MAX_ERROR_RATIO, NEIGHBOR_OFFSETS = 0.72, (-3, -2, -1, 1, 2, 3)
WORKING_SIZE = 320


def _list_grid_sizes(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The candidates as (width, height): square, or with the aspect ratio of `shape` (H, W)."""
    height, width = (size / max(shape) for size in shape)
    sizes = {(max(round(n * width), 1), max(round(n * height), 1)) for n in RESOLUTIONS}
    return sorted(sizes | {(n, n) for n in RESOLUTIONS})


def estimate_resolution(foreground: np.ndarray, distance: np.ndarray, refined: np.ndarray) -> int | None:
    """The long edge of the grid that a mask was upsampled from, or None if its boundary shows no such grid.

    Args:
        foreground: The input mask, bool (H, W).
        distance: Each pixel's distance from its boundary, float32 (H, W).
        refined: The model's mask, uint8 (H, W).
    """
    height, width = foreground.shape
    indices = np.flatnonzero(distance <= PROBE_RADIUS * max(height, width))
    if len(indices) < MIN_PROBE_COUNT:
        return None
    indices = np.random.default_rng(0).choice(indices, min(PROBE_COUNT, len(indices)), replace=False)
    rows, columns = np.divmod(indices[None], width)
    expected = foreground[rows, columns]
    centers = np.dstack([(columns + 0.5) / width, (rows + 0.5) / height]).astype(np.float32)  # (1, n, 2)
    binary = cv2.threshold(refined, MASK_THRESHOLD, 255, cv2.THRESH_BINARY)[1]
    coverage = downsample_to_long_edge(binary, WORKING_SIZE)

    def count_errors(grid_size: tuple[int, int]) -> int:
        grid = cv2.resize(coverage, grid_size, interpolation=cv2.INTER_AREA)
        x, y = ((centers[..., axis] * size - 0.5) for axis, size in enumerate(grid_size))
        values = cv2.remap(grid, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        return int(np.count_nonzero((values > MASK_THRESHOLD) != expected))

    error_count, grid_size = min((count_errors(size), size) for size in _list_grid_sizes(foreground.shape))
    unsampled_error_count = np.count_nonzero(binary[rows, columns].astype(bool) != expected)
    neighbor_error_count = np.median(
        [count_errors((max(grid_size[0] + k, 1), max(grid_size[1] + k, 1))) for k in NEIGHBOR_OFFSETS]
    )
    is_explained = error_count < min(unsampled_error_count, MAX_ERROR_RATIO * neighbor_error_count)
    return max(grid_size) if is_explained else None
