"""Conversion between sample types."""

import cv2
import numpy as np
from numpy.typing import DTypeLike


def convert_bit_depth(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Scale to the range of `dtype`, uint8 or uint16. Floats range to 1, other integer types to 65535."""
    if values.dtype == dtype:
        return values
    if values.dtype == np.uint8:
        return values * np.uint16(257)
    if values.dtype == np.uint16:
        return cv2.convertScaleAbs(values.reshape(len(values), -1), alpha=1 / 257).reshape(values.shape)
    source_max = 1 if values.dtype.kind in "fb" else 65535
    if not 0 <= values.min() <= values.max() <= source_max:
        raise ValueError(f"its values range from {values.min()} to {values.max()}, outside 0 to {source_max}")
    target_max = 255 if np.dtype(dtype) == np.uint8 else 65535
    return np.rint(np.multiply(values, np.float32(target_max / source_max))).astype(dtype)
