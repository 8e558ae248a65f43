"""Removing all objects but the largest from a mask or an alpha."""

import cv2
import numpy as np

from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import compute_distance_to, find_roi


def keep_largest_object(mask: np.ndarray) -> np.ndarray:
    """uint8 (H, W) with only its largest connected foreground component, and that component's soft edge."""
    if (roi := find_roi(mask)) is None:
        return mask
    values, is_foreground = mask[roi], mask[roi] > MASK_THRESHOLD
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats(is_foreground.view(np.uint8))
    if label_count == 1:
        return mask
    is_largest, is_candidate = labels == 1 + stats[1:, cv2.CC_STAT_AREA].argmax(), values > 0
    if label_count > 2:  # A soft region between two objects belongs to the nearer one.
        is_candidate &= compute_distance_to(is_largest) < compute_distance_to(is_foreground & ~is_largest)
    labels = cv2.connectedComponents(is_candidate.view(np.uint8))[1]
    result = np.zeros_like(mask)
    result[roi] = values * (labels == labels.flat[is_largest.argmax()])
    return result
