"""The strips of the global pass, and the ROIs and blend weights of the zoom passes."""

from collections.abc import Sequence
from math import sqrt
from typing import Any, NamedTuple

import cv2
import numpy as np

MAX_ASPECT_RATIO = 6  # Above this, the global pass splits the image into strips.
MAX_ROI_COUNT = 3
MAX_UNION_AREA_RATIO = 3  # Two ROIs merge if their bounding box has at most this many times their area.
ROI_MARGIN = 0.08  # As a fraction of the object's bounding box.
ROI_ERROR_MARGIN = 0.012  # For the global pass's error, as a fraction of the image's geometric mean size.
MIN_FOREGROUND_THRESHOLD = -2.0
MAX_ZOOM_FACTOR = 6  # The resolution of the merged context, relative to the global pass's.
# The zoom pass's weight for an ROI of area 0 and of area 1. The global pass sees more of the surroundings.
ROI_BLEND_WEIGHTS = (0.75, 0.5)


class Strips(NamedTuple):
    """A panorama (B, C, H, W) is split along `long_axis`, and its strips are stacked along `short_axis`."""

    long_axis: int
    short_axis: int
    strip_count: int
    strip_length: int  # The remainder of the long edge is below the output's resolution.

    def compute_divisible_size(self, shape: Sequence[int]) -> list[int]:
        """Return the size (h, w) to which an output of `shape` (B, C, h, w) is resized to be split again."""
        lengths = list(shape)
        lengths[self.short_axis] += -lengths[self.short_axis] % self.strip_count
        return lengths[2:]


def plan_strips(shape: Sequence[int]) -> Strips | None:
    """Return the strips for an image of `shape` (B, C, H, W), or None unless it is a panorama."""
    long_axis, short_axis = (3, 2) if shape[3] > shape[2] else (2, 3)
    aspect_ratio = shape[long_axis] / shape[short_axis]
    if aspect_ratio <= MAX_ASPECT_RATIO:
        return None
    strip_count = round(sqrt(aspect_ratio))
    return Strips(long_axis, short_axis, strip_count, shape[long_axis] // strip_count)


class Roi(NamedTuple):
    """A region of interest, as fractions of the image."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)

    def compute_union(self, other: Roi) -> Roi:
        return Roi(*map(min, self[:2], other[:2]), *map(max, self[2:], other[2:]))

    def can_merge(self, other: Roi) -> bool:
        overlaps_in_x = self.left < other.right and other.left < self.right
        overlaps = overlaps_in_x and self.top < other.bottom and other.top < self.bottom
        return overlaps or self.compute_union(other).area <= MAX_UNION_AREA_RATIO * (self.area + other.area)

    def crop_tensor(self, x: Any) -> Any:
        """Return a view of this region of `x` (B, C, H, W), of size 1×1 at least."""
        height, width = x.shape[2:]
        top, left = min(round(self.top * height), height - 1), min(round(self.left * width), width - 1)
        bottom, right = max(round(self.bottom * height), top + 1), max(round(self.right * width), left + 1)
        return x[:, :, top:bottom, left:right]


def find_foreground(logits: Any) -> Any:
    """Return where the global pass's `logits` get a zoom pass. The threshold drops if no logit reaches 1."""
    return logits > (logits.max() - 1).clip(MIN_FOREGROUND_THRESHOLD, 0.0)


def add_roi_margin(starts: Any, ends: Any, image_size: Any) -> tuple[Any, Any]:
    """Expand a box whose corners are fractions of `image_size`. All have the shape (2,)."""
    margin = ROI_MARGIN * (ends - starts) + ROI_ERROR_MARGIN * image_size.prod() ** 0.5 / image_size
    return (starts - margin).clip(0, 1), (ends + margin).clip(0, 1)


def find_rois(logits: np.ndarray, image_size: Sequence[int]) -> list[Roi]:
    """Return the zoom passes' ROIs, from the global pass's `logits` (h, w) and `image_size` (H, W)."""
    return find_foreground_rois(find_foreground(logits), image_size)


def find_foreground_rois(foreground: np.ndarray, image_size: Sequence[int]) -> list[Roi]:
    """As `find_rois`, from the result of `find_foreground`."""
    # Rows of x, y, width, height and area.
    components = cv2.connectedComponentsWithStats(foreground.view(np.uint8))[2][1:]
    rois: list[Roi] = []
    for x, y, width, height, _ in sorted(components.tolist(), key=lambda row: -row[4]):
        starts, ends = np.array([(x, y), (x + width, y + height)]) / foreground.shape[::-1]
        roi = Roi(*np.concatenate(add_roi_margin(starts, ends, np.array(image_size[::-1]))).tolist())
        while neighbor := next((other for other in rois if other.can_merge(roi)), None):
            rois.remove(neighbor)
            roi = roi.compute_union(neighbor)
        rois.append(roi)
    return sorted(rois, key=lambda roi: -roi.area)[:MAX_ROI_COUNT]


def compute_merged_size(
    global_size: Sequence[int], roi_size: Sequence[int], rois: Sequence[Roi]
) -> list[int]:
    """Return a size (h, w) for the full image that preserves the resolution of the zoom passes' outputs."""
    extents = zip(*((roi.bottom - roi.top, roi.right - roi.left) for roi in rois), strict=True)
    return [
        round(min(max(roi_length / min(extent), length), MAX_ZOOM_FACTOR * length))
        for length, roi_length, extent in zip(global_size, roi_size, extents, strict=True)
    ]


def compute_roi_weight(area: Any) -> Any:
    """Return the zoom pass's blend weight for an ROI that covers the fraction `area` of the image."""
    return ROI_BLEND_WEIGHTS[0] + (ROI_BLEND_WEIGHTS[1] - ROI_BLEND_WEIGHTS[0]) * area


def compute_blend_weights(roi: Roi, height: int, width: int) -> np.ndarray:
    """Return the weight of the zoom pass at each position of `roi`, float32 (height, width)."""
    return np.outer(*compute_blend_factors(roi, height, width))


def compute_blend_factors(roi: Roi, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the vectors (height,) and (width,) whose outer product is `compute_blend_weights`."""
    row_weights = compute_roi_weight(roi.area) * _compute_margin_weights(height, roi.top, roi.bottom)
    return (row_weights, _compute_margin_weights(width, roi.left, roi.right))


def _compute_margin_weights(length: int, start: float, end: float) -> np.ndarray:
    """Return (length,): 1, falling to 0 across the outer half of the margin, except at the image's border."""
    ramp = (np.linspace(0, 2 / ROI_MARGIN, length, dtype=np.float32) + 1 / length).clip(max=1)
    return ramp ** int(start > 0) * ramp[::-1] ** int(end < 1)
