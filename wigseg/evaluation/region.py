"""MAE, S-, E- and F-measure, all from one joint histogram of prediction and mask."""

from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from wigseg.io.masks import MASK_THRESHOLD

EPSILON = float(np.spacing(1))
BETA_SQUARED = 0.3
MAX_EXACT_COUNT = 2**24  # OpenCV counts in float32.
THRESHOLDS = np.arange(256)[::-1]
Region = tuple[slice, slice]


class Curves(NamedTuple):
    """Each is (256,), for the `THRESHOLDS` from 255 down to 0."""

    precision: np.ndarray
    recall: np.ndarray
    f_measure: np.ndarray
    e_measure: np.ndarray


def _compute_histogram(prediction: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the pixel counts (2, 256) by class and predicted value."""
    counts = np.zeros((2, 256), np.int64)
    rows = max(MAX_EXACT_COUNT // max(mask.shape[1], 1), 1)
    for top in range(0, len(mask) if mask.size else 0, rows):
        images = [mask[top : top + rows], prediction[top : top + rows]]
        ranges = [0, 2 * (MASK_THRESHOLD + 1), 0, 256]
        counts += cv2.calcHist(images, [0, 1], None, [2, 256], ranges).astype(np.int64)
    return counts


def _split_quadrants(mask: np.ndarray) -> list[Region]:
    """Return the four quadrants around the object's centroid."""
    binary_mask = cv2.threshold(mask, MASK_THRESHOLD, 1, cv2.THRESH_BINARY)[1]
    split_indices = []
    for axis in (1, 0):
        counts = cv2.reduce(binary_mask, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel().astype(np.int64)
        split_indices.append(round(int(counts @ np.arange(len(counts))) / max(int(counts.sum()), 1)) + 1)
    return list(product(*((slice(index), slice(index, None)) for index in split_indices)))  # type: ignore[arg-type]


def get_normalized_levels(low: int, high: int) -> np.ndarray:
    """Return the lookup table (256,) that min-max normalizes a prediction with values `low` to `high`."""
    values = np.arange(256) / 255
    return values if low == high else ((values - values[low]) / (values[high] - values[low])).clip(0, 1)


def compute_f_measure(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    product = (1 + BETA_SQUARED) * precision * recall
    return product / np.where(product == 0, 1, BETA_SQUARED * precision + recall)


def _compute_curves(positives: np.ndarray, totals: np.ndarray) -> Curves:
    """Take the background and object pixel counts: `positives` (2, N) at N thresholds, and `totals` (2,)."""
    pixel_count, positive_count = totals.sum(), positives.sum(0)
    precision, recall = positives[1] / np.maximum(positive_count, 1), positives[1] / max(totals[1], 1)
    if totals.all():
        # Axes: predicted class, true class, threshold.
        counts = np.stack([totals[:, None] - positives, positives])
        predicted = np.arange(2)[:, None, None] - positive_count / pixel_count
        true = np.arange(2)[:, None] - totals[1] / pixel_count
        alignment = 2 * predicted * true / (predicted**2 + true**2 + EPSILON)
        enhanced = ((alignment + 1) ** 2 / 4 * counts).sum((0, 1))
    else:
        enhanced = positive_count if totals[1] else pixel_count - positive_count
    return Curves(precision, recall, compute_f_measure(precision, recall), enhanced / max(pixel_count - 1, 1))


def _compute_object_score(counts: np.ndarray, values: np.ndarray) -> float:
    pixel_count = counts.sum()
    mean = counts @ values / pixel_count
    deviation = np.sqrt(counts @ (values - mean) ** 2 / max(pixel_count - 1, 1))
    return 2 * mean / (mean**2 + 1 + deviation + EPSILON)


def _compute_similarity(
    counts: np.ndarray, values: np.ndarray, prediction: np.ndarray, region: Region
) -> float:
    """Return the structural similarity of one quadrant, from its histogram (2, 256)."""
    pixel_count, value_counts = counts.sum(), counts.sum(0)
    x, y = value_counts @ values / pixel_count, counts[1].sum() / pixel_count
    if np.count_nonzero(counts) == 1:
        # Two constants score 1, but the reference gives 0 if rounding moves its mean off the value.
        value = values[value_counts.argmax()]
        return float(value in (0, 1) or x == y == 0 or values[prediction][region].mean() == value)
    degrees_of_freedom = pixel_count - 1 + EPSILON
    variances = (value_counts @ (values - x) ** 2 + pixel_count * y * (1 - y)) / degrees_of_freedom
    covariance = ((1 - y) * counts[1] - y * counts[0]) @ (values - x) / degrees_of_freedom
    return 4 * x * y * covariance / ((x**2 + y**2) * variances + EPSILON)


def compute_region_scores(prediction: np.ndarray, mask: np.ndarray) -> tuple[dict[str, float], Curves]:
    """Return the region metrics and curves of two uint8 (H, W) arrays."""
    regions = _split_quadrants(mask)
    quadrants = [_compute_histogram(prediction[region], mask[region]) for region in regions]
    counts = np.sum(quadrants, axis=0)
    totals, value_counts, pixel_count = counts.sum(1), counts.sum(0), mask.size
    used_levels = value_counts.nonzero()[0]
    values = get_normalized_levels(used_levels[0], used_levels[-1])
    mean = value_counts @ values / pixel_count

    if totals.all():
        object_score = totals[0] * _compute_object_score(counts[0], 1 - values) + totals[
            1
        ] * _compute_object_score(counts[1], values)
        similarity = sum(
            quadrant.sum() * _compute_similarity(quadrant, values, prediction, region)
            for quadrant, region in zip(quadrants, regions, strict=True)
            if quadrant.any()
        )
        structure = max(0, (object_score + similarity) / (2 * pixel_count))
    else:
        structure = mean if totals[1] else 1 - mean

    levels = (values * 255).astype(np.uint8)
    level_counts = np.stack([np.bincount(levels, weights=row, minlength=256) for row in counts])
    curves = _compute_curves(level_counts[:, ::-1].cumsum(1), totals)
    if mean and np.isclose(values[used_levels], 2 * mean, rtol=1e-12, atol=0).any():
        mean = values[prediction].mean()  # On a tie, rounding decides; round as the reference does.
    adaptive = _compute_curves(counts[:, values >= min(2 * mean, 1)].sum(1, keepdims=True), totals)
    scores = {
        "MAE": (counts[0] @ values + counts[1] @ (1 - values)) / pixel_count,
        "Sm": structure,
        "Em_adaptive": adaptive.e_measure[0],
        "Fm_adaptive": adaptive.f_measure[0],
    }
    return {key: float(value) for key, value in scores.items()}, curves


def compute_weighted_f_measure(prediction: np.ndarray, mask: np.ndarray) -> float:
    """Margolin et al., CVPR 2014. It needs a distance transform of the full image, so it is slow."""
    from scipy import ndimage

    is_object = mask > MASK_THRESHOLD
    if not is_object.any():
        return 0.0
    error = np.abs(get_normalized_levels(prediction.min(), prediction.max())[prediction] - is_object)
    distance, nearest = ndimage.distance_transform_edt(~is_object, return_indices=True)
    gaussian = cv2.getGaussianKernel(7, 5)
    smoothed_error = cv2.sepFilter2D(
        error[tuple(nearest)], -1, gaussian, gaussian, borderType=cv2.BORDER_CONSTANT
    )
    false_negatives = np.minimum(error, smoothed_error)[is_object]
    false_positives = error[~is_object] @ (2 - 0.5 ** (distance[~is_object] / 5))
    true_positives = false_negatives.size - false_negatives.sum()
    recall, precision = (
        true_positives / false_negatives.size,
        true_positives / (true_positives + false_positives + EPSILON),
    )
    return float(2 * recall * precision / (recall + precision + EPSILON))
