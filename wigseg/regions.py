"""Geometry of binary masks. A region is a bool array (H, W)."""

import cv2
import numpy as np

RoiSlices = tuple[slice, slice]  # The rows and the columns of a region of interest.
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def find_boundary(region: np.ndarray) -> np.ndarray:
    """The pixels on both sides of the region's boundary. The image border does not count as one."""
    return cv2.morphologyEx(region.view(np.uint8), cv2.MORPH_GRADIENT, _CROSS_KERNEL).view(bool)


def compute_distance_to(region: np.ndarray) -> np.ndarray:
    """float32 (H, W): the Euclidean distance from each pixel to the nearest pixel of `region`."""
    return cv2.distanceTransform((~region).view(np.uint8), cv2.DIST_L2, 5)


def compute_signed_distance(region: np.ndarray) -> np.ndarray:
    """The distance from each pixel to the region's boundary: positive inside, and clamped to ±1000."""
    return np.where(region, compute_distance_to(~region) - 0.5, 0.5 - compute_distance_to(region)).clip(
        -1000, 1000
    )


def downsample_to_long_edge(image: np.ndarray, long_edge: int) -> np.ndarray:
    """Resize (H, W) or (H, W, C) by area averaging. A smaller image keeps its size."""
    scale = min(long_edge / max(image.shape[:2]), 1)
    size = [max(round(length * scale), 1) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def find_bounding_box(mask: np.ndarray) -> tuple[int, int, int, int]:
    """(left, top, right, bottom) of the nonzero pixels of a bool or uint8 (H, W).

    `right` and `bottom` are exclusive. An empty mask gives (0, 0, 0, 0).
    """
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return left, top, left + width, top + height


def find_roi(mask: np.ndarray, margin: int = 0) -> RoiSlices | None:
    """The bounding box plus `margin` pixels, as slices whose stop may exceed the image. None if empty."""
    left, top, right, bottom = find_bounding_box(mask)
    if not right:
        return None
    return slice(max(top - margin, 0), bottom + margin), slice(max(left - margin, 0), right + margin)
