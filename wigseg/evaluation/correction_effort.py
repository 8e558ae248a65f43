"""HCE, the human correction effort: the clicks that would correct a mask (Qin et al., ECCV 2022)."""

import cv2
import numpy as np

from wigseg.evaluation.skeleton import compute_skeleton
from wigseg.io.masks import MASK_THRESHOLD

RELAXATION_RADIUS = 5  # The paper's gamma. An error that stays within this many pixels of the edge is free.
POLYGON_TOLERANCE = 2.0
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def _dilate_region(region: np.ndarray) -> np.ndarray:
    return cv2.dilate(region.view(np.uint8), _CROSS_KERNEL).view(bool)


def _relax_errors(region: np.ndarray, other: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Return the pixels of `region` outside `other` that lie in `interior`, or within a short path of it."""
    allowed = ~other
    errors = region & allowed & interior
    for _ in range(RELAXATION_RADIUS):
        errors = _dilate_region(errors) & allowed
    return errors & region


def _count_control_points(points: np.ndarray, is_redrawn: np.ndarray) -> int:
    """Return the vertex count of the polylines that approximate the redrawn runs of a contour (n, 2)."""
    run_limits = np.flatnonzero(np.diff(is_redrawn, prepend=False, append=False)).reshape(-1, 2)
    runs = [points[start:stop] for start, stop in run_limits]
    if len(runs) > 1 and np.abs(runs[0][0] - runs[-1][-1]).max() == 1:
        runs = [*runs[1:-1], np.concatenate([runs[-1], runs[0][::-1]])]  # Reversed, as the authors join them.
    return sum(len(cv2.approxPolyDP(run, POLYGON_TOLERANCE, closed=False)) for run in runs)


def _count_clicks(errors: np.ndarray, target: np.ndarray) -> int:
    """The boundary between `errors` and `target` is redrawn. A component without one takes one click."""
    contours, _ = cv2.findContours(errors.view(np.uint8), cv2.RETR_TREE, cv2.CHAIN_APPROX_NONE)
    if not contours:
        return 0
    points: np.ndarray = np.concatenate(contours)[:, 0]  # (N, 2): x and y
    indices = points[:, 1].astype(np.intp) * errors.shape[1] + points[:, 0]
    is_redrawn = np.zeros(len(points), bool)
    is_redrawn[np.unique(indices, return_index=True)[1]] = True  # A pixel on two contours counts once.
    is_redrawn &= _dilate_region(target).take(indices)
    label_count, labels = cv2.connectedComponents(errors.view(np.uint8))
    isolated_count = label_count - 1 - len(np.unique(labels.take(indices[is_redrawn])))
    starts = np.cumsum([len(contour) for contour in contours])[:-1]
    return isolated_count + sum(
        map(_count_control_points, np.split(points, starts), np.split(is_redrawn, starts))
    )


def compute_correction_effort(prediction: np.ndarray, mask: np.ndarray) -> float:
    """Return the HCE of two uint8 (H, W) arrays."""
    predicted, actual = prediction > MASK_THRESHOLD, mask > MASK_THRESHOLD
    union = (predicted | actual).view(np.uint8)
    interior = cv2.erode(union, _CROSS_KERNEL, iterations=RELAXATION_RADIUS).view(bool)
    false_positives = _relax_errors(predicted, actual, interior)
    # A missed part counts however thin it is, through its skeleton.
    false_negatives = _relax_errors(actual, predicted, interior) | (compute_skeleton(actual) & ~predicted)
    foreground = (predicted & actual) | false_negatives
    return float(
        _count_clicks(false_positives, foreground)
        + _count_clicks(false_negatives, ~(foreground | false_positives))
    )
