"""Geometry on the downsampled grid on which objects are selected. A region is bool (h, w)."""

from collections.abc import Sequence

import cv2
import numpy as np

from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import compute_distance_to
from wigseg.selection.prompt import BoxCoordinates, Point

MAX_GRID_SIZE = 1024  # The long edge, in cells.
MIN_REMNANT_AREA_RATIO = 0.05  # A smaller component next to a subtracted region is removed with it.
BOUNDARY_TOLERANCE_RATIO = 0.02  # Of the square root of a region's area.
MIN_PIECE_AREA_RATIO = 0.02  # Of an object's area. A smaller component of it is a fragment.
WEAK_THRESHOLD, CONFIDENT_THRESHOLD = 32, 223  # Between these, a uint8 mask is uncertain.
SAM_BOUNDARY_ERROR = 1 / 256  # One cell of SAM's mask, as a fraction of the image's long edge.


class RegionGrid:
    """The grid for an image of `shape` (H, W). Points and boxes are always in the image's pixels."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        scale = min(MAX_GRID_SIZE / max(shape), 1)
        self.shape = max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)
        self._scale = np.divide(self.shape[::-1], shape[::-1])
        self._image_size = shape[::-1]

    def create_empty_region(self) -> np.ndarray:
        return np.zeros(self.shape, bool)

    def downsample_mask(self, mask: np.ndarray, threshold: int = MASK_THRESHOLD) -> np.ndarray:
        """The region in which a uint8 `mask` (H, W) exceeds `threshold`."""
        return cv2.resize(mask, self.shape[::-1]) > threshold

    def upsample_region(self, region: np.ndarray) -> np.ndarray:
        """bool (H, W) at the image's size."""
        return cv2.resize(region * np.uint8(255), self._image_size) > MASK_THRESHOLD

    def locate_points(self, points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray]:
        """The row and column indices of the points' cells."""
        x, y = (np.reshape(points, (-1, 2)) * self._scale).astype(int).T
        return y, x

    def draw_box(self, box: BoxCoordinates, margin: float = 0) -> np.ndarray:
        """The box as a region, expanded on each side by `margin` times its size."""
        start, end = np.reshape(box, (2, 2)) * self._scale
        padding = margin * (end - start)
        (x0, y0), (x1, y1) = np.floor(start - padding).clip(0).astype(int), np.ceil(end + padding).astype(int)
        region = self.create_empty_region()
        region[y0:y1, x0:x1] = True
        return region

    def draw_disc(self, center: Point, radius: float) -> np.ndarray:
        """`radius` is in cells."""
        (y,), (x,) = self.locate_points([center])
        canvas = self.create_empty_region().view(np.uint8)
        return cv2.circle(canvas, (x, y), round(radius), (1,), cv2.FILLED).view(bool)

    def paste_logits(self, logits: np.ndarray, window: BoxCoordinates) -> np.ndarray:
        """The region in which `logits` (G, G), which cover `window` of the image, are positive."""
        (x0, y0), (x1, y1) = (np.reshape(window, (2, 2)) * self._scale).round().astype(int)
        region = self.create_empty_region()
        region[y0:y1, x0:x1] = cv2.resize(logits, (x1 - x0, y1 - y0)) > 0
        return region


def compute_area(region: np.ndarray) -> int:
    return int(np.count_nonzero(region))


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return compute_area(first & second) / max(compute_area(first | second), 1)


def compute_boundary_tolerance(region: np.ndarray) -> float:
    """The distance in cells by which two boundaries of this object may differ."""
    return max(BOUNDARY_TOLERANCE_RATIO * compute_area(region) ** 0.5, 1.5)


def _label_components(region: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's connected component, where 0 is the background, and each component's area."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(region.view(np.uint8))
    return labels, statistics[:, cv2.CC_STAT_AREA]


def select_components(region: np.ndarray, other: np.ndarray, min_overlap: float) -> np.ndarray:
    """The components of `region` that have more than the fraction `min_overlap` of their area in `other`."""
    labels, areas = _label_components(region)
    return (np.bincount(labels[region & other], minlength=len(areas)) > min_overlap * areas).take(labels)


def remove_small_components(region: np.ndarray, min_area: float) -> np.ndarray:
    """Remove the components and fill the holes that have fewer cells than `min_area`."""
    for _ in range(2):
        labels, areas = _label_components(region)
        region = ~(region & (areas >= min_area).take(labels))
    return region


def remove_fragments(region: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """`region` without its small components, except those that overlap `anchors`."""
    labels, areas = _label_components(region)
    is_large = (areas >= MIN_PIECE_AREA_RATIO * compute_area(region)).take(labels)
    return region & (is_large | select_components(region, anchors, 0))


def find_cracks(region: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """The cells of `region` that bridge large components of `pieces`, which is another mask of it."""
    large_pieces = remove_fragments(pieces & region, np.zeros_like(region))
    if not large_pieces.any():
        return large_pieces
    # Each cell gets the label of its nearest piece, so the labels change along the middle of a gap.
    distance, labels = cv2.distanceTransformWithLabels((~large_pieces).view(np.uint8), cv2.DIST_L2, 5)
    gaps = region & ~large_pieces
    midline = gaps & (cv2.morphologyEx(labels.astype(np.float32), cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0)
    return gaps & (compute_distance_to(midline) <= distance.max(where=midline, initial=0) + 2)


def repair_tears(region: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """`pieces`, plus the cells of `region` in which it has a wide hole, a missing part or a crack."""
    tolerance = compute_boundary_tolerance(region)
    wide_gaps = region & (compute_distance_to(pieces) > tolerance)
    # A wide gap is also wide inside `region`. This excludes a strip along its boundary.
    wide_gaps = select_components(wide_gaps, compute_distance_to(~region) > tolerance, 0)
    near_gaps = compute_distance_to(wide_gaps) <= 2 * tolerance
    return pieces | (region & near_gaps) | find_cracks(region, pieces)


def find_missing_part(proposal: np.ndarray, selected: np.ndarray, click: np.ndarray) -> np.ndarray:
    """What the object `proposal` adds to `selected` at the region `click`.

    It omits other parts that touch `selected`, and the slivers where the two boundaries differ.
    """
    missing, tolerance = proposal & ~selected, 1.5 * max(SAM_BOUNDARY_ERROR * max(proposal.shape), 1)
    distance = compute_distance_to(selected)
    core = missing & ((distance > tolerance) | (compute_distance_to(click) <= tolerance))
    separate = remove_fragments(missing, click) & ~select_components(missing, distance < 2, 0)
    return separate | (missing & (compute_distance_to(select_components(core, click, 0)) <= 1.5 * tolerance))


def subtract_region(region: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    """`region` without `excluded`, and without the thin or small remnants where their boundaries differ."""
    remainder, radius = region & ~excluded, 2 * compute_boundary_tolerance(excluded)
    distance = compute_distance_to(excluded)
    core = remainder & ((distance > 2 * radius) | (compute_distance_to(~remainder) > radius))
    remainder &= compute_distance_to(core) <= 1.5 * radius
    adjacent = select_components(remainder, distance <= 2 * radius, 0)
    min_area = MIN_REMNANT_AREA_RATIO * min(compute_area(excluded), compute_area(remainder))
    return remainder & (~adjacent | remove_small_components(adjacent, min_area))


def find_agreement_region(
    selected: np.ndarray,
    salient: np.ndarray,
    weakly_salient: np.ndarray,
    click_indices: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    """The region in which the automatic mask contains the selected object and nothing else.

    Args:
        salient: The binarized automatic mask.
        weakly_salient: The same at a low threshold. Near the object, the difference is hair; farther away,
            it is another object.
    """
    distance, tolerance = compute_distance_to(selected), compute_boundary_tolerance(selected)
    is_far = distance > 3 * tolerance
    differs = (salient & (distance > tolerance)) | (selected & (compute_distance_to(salient) > tolerance))
    differs |= weakly_salient & is_far
    differs[click_indices] |= (selected != salient)[click_indices]
    return ~is_far & (compute_distance_to(differs) > 4 * tolerance)
