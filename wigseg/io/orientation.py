"""The eight EXIF orientations, which also describe the rotation of HEIF images and videos."""

import cv2
import numpy as np

# For orientations 1 to 8: the 2×2 matrix, row by row, that maps stored (x, y) to displayed (x, y).
_MATRICES = [(1, 0, 0, 1), (-1, 0, 0, 1), (-1, 0, 0, -1), (1, 0, 0, -1)]
_MATRICES += [(0, 1, 1, 0), (0, -1, 1, 0), (0, -1, -1, 0), (0, 1, -1, 0)]
_FLIP_CODES = {2: 1, 6: 1, 3: -1, 7: -1, 4: 0, 8: 0}  # For cv2.flip, after any transposition.


def find_exif_orientation(matrix: np.ndarray) -> int:
    """The orientation nearest to a (2, 2) matrix that maps stored (x, y) to displayed (x, y)."""
    return 1 + int(np.argmax(np.array(_MATRICES, float) @ matrix.ravel()))


def swaps_axes(orientation: int) -> bool:
    return orientation >= 5


def orient_axes[T](values: tuple[T, T], orientation: int) -> tuple[T, T]:
    """Convert one value per axis, such as a shape, from stored to displayed order or back."""
    return values[::-1] if swaps_axes(orientation) else values


def apply_exif_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Stored (H, W, ...) -> as displayed."""
    pixels = cv2.transpose(pixels) if swaps_axes(orientation) else pixels
    return cv2.flip(pixels, _FLIP_CODES[orientation]) if orientation in _FLIP_CODES else pixels
