"""`wigseg.ops.sampling` for NumPy arrays."""

from collections.abc import Sequence

import cv2
import numpy as np

_BLOCK_ROW_COUNT = 8  # Output rows in one matrix product.
_MAX_FRACTION_BITS = 22


def to_batch(pixels: np.ndarray) -> np.ndarray:
    """(H, W, C) -> a view (1, C, H, W)."""
    return pixels.transpose(2, 0, 1)[None]


def resize_image(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """uint8 (1, 3, H, W) -> (1, 3, *size), antialiased, with the fixed-point weights of torch's CPU kernel.

    Pillow's result differs by 1 in 0.2% of the values, which changes logits enough to move an ROI.
    """
    pixels = image[0].transpose(1, 2, 0)
    if size[1] != pixels.shape[1]:
        pixels = cv2.transpose(_resize_rows(cv2.transpose(pixels), size[1]))
    return to_batch(pixels if size[0] == len(pixels) else _resize_rows(pixels, size[0]))


def _resize_rows(pixels: np.ndarray, row_count: int) -> np.ndarray:
    """uint8 (H, W, C) -> (row_count, W, C)."""
    scale = len(pixels) / row_count
    radius, centers = max(scale, 1), scale * (np.arange(row_count) + 0.5)
    blocks = []
    for block_centers in np.split(centers, range(_BLOCK_ROW_COUNT, row_count, _BLOCK_ROW_COUNT)):
        start = max(int(block_centers[0] - radius), 0)
        stop = min(int(block_centers[-1] + radius) + 1, len(pixels))
        weights = (1 - np.abs(np.arange(start, stop) + 0.5 - block_centers[:, None]) / radius).clip(min=0)
        blocks.append((slice(start, stop), weights / weights.sum(1, keepdims=True)))
    max_weight = max(weights.max() for _, weights in blocks)
    unit = max(
        2**bits for bits in range(_MAX_FRACTION_BITS + 1) if max_weight * 2**bits + 0.5 < 2**15
    )  # int16
    results = []
    for rows, weights in blocks:
        rounded_weights = np.floor(weights * unit + 0.5) / unit
        sums = np.tensordot(rounded_weights, pixels[rows].astype(np.float64), 1)  # float32 is not exact.
        results.append((sums + 0.5).clip(max=255).astype(np.uint8))
    return np.concatenate(results)


def upsample_bilinear(feature_map: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """float32 (1, C, h, w) -> a new array (1, C, *size)."""
    result = np.empty((*feature_map.shape[:2], *size), np.float32)
    for source, target in zip(feature_map[0], result[0], strict=True):
        cv2.resize(source, (size[1], size[0]), target)
    return result


def blend_into(target: np.ndarray, source: np.ndarray, weights: np.ndarray) -> None:
    """As `target.lerp_(source, weights)` in torch."""
    target += (source - target) * weights
