"""Binarizing a probability mask. A probability of 0.5 means uncertainty, not half transparency."""

import cv2
import numpy as np

from wigseg.rendering.color_estimation import SamplingGrid

GRID_SIZE = 256
UNCERTAINTY_SIGMA = 3  # In grid cells.
THRESHOLD_GAIN = 2.5  # The threshold's shift, per gray level of the nearby uncertain pixels' mean.
MIN_THRESHOLD = 40
CONFIDENCE_MARGIN = 24  # A component is confident if its median is this close to 0 or 255.
AGREEMENT_MARGIN = 80  # And if the model's own median is this close, whatever the colors suggest.
SMALL_COMPONENT_SIZE = 1 / 250  # Of the image's long edge.
MIN_COMPONENT_AREA = 4  # In pixels. A smaller component or hole is noise, however confident.
LARGE_AREA_RATIO = 0.03  # Of the largest component. One this large is kept, however uncertain.


def _threshold_adaptively(mask: np.ndarray, long_edge: int) -> np.ndarray:
    """0 or 255. An uncertain region gets the class of its mean, so that it does not fragment."""
    grid = SamplingGrid.from_long_edge(long_edge, GRID_SIZE)
    centered = grid.subsample(mask).astype(np.float32) - 127.5
    is_uncertain = (np.abs(centered) < 127.5 - CONFIDENCE_MARGIN / 2).astype(np.float32)
    bias, density = (
        cv2.GaussianBlur(x, (0, 0), UNCERTAINTY_SIGMA) for x in (centered * is_uncertain, is_uncertain)
    )
    # The offset keeps the few uncertain pixels of a sharp boundary from shifting the threshold.
    threshold = (128 - THRESHOLD_GAIN * bias / (density + 0.25)).clip(MIN_THRESHOLD, 255 - MIN_THRESHOLD)
    return cv2.compare(mask, grid.upsample(threshold.astype(np.uint8), mask.shape), cv2.CMP_GT)


def _is_confident(
    contour: np.ndarray, mask: np.ndarray, binary: np.ndarray, value: int, margin: int = CONFIDENCE_MARGIN
) -> bool:
    left, top, width, height = cv2.boundingRect(contour)
    roi, inside = np.s_[top : top + height, left : left + width], np.zeros((height, width), np.uint8)
    cv2.drawContours(inside, [contour], 0, (1,), cv2.FILLED, offset=(-left, -top))
    values = mask[roi][inside.view(bool) & (binary[roi] == value)]
    return len(values) >= MIN_COMPONENT_AREA and abs(float(np.median(values)) - value) <= margin


def binarize_mask(mask: np.ndarray, probability: np.ndarray, long_edge: int) -> np.ndarray:
    """uint8 (H, W) -> 0 or 255. A small component or hole is kept only if it is confident.

    Args:
        mask: `probability` after any color-based correction.
        probability: The model's output. The smallest components are tested against it, because the
            correction turns noise into confident holes.
        long_edge: Of the full image, of which `mask` may be a crop.
    """
    binary = _threshold_adaptively(mask, long_edge)
    # Thresholding an uncertain region leaves gaps one pixel wide, which would be semi-transparent.
    closed = cv2.morphologyEx(binary, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    cv2.copyTo(closed, (mask > CONFIDENCE_MARGIN).view(np.uint8), binary)
    contours, hierarchy = cv2.findContours(binary, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return binary
    # A contour passes through pixel centers, so a line one pixel wide has a contour area of 0.
    areas = [cv2.contourArea(contour) + cv2.arcLength(contour, True) / 2 + 1 for contour in contours]
    hole_flags = hierarchy[0, :, 3] >= 0
    small_area, large_area = (SMALL_COMPONENT_SIZE * long_edge) ** 2, LARGE_AREA_RATIO * max(areas)
    for value, selects_holes in ((0, True), (255, False)):
        removed = [
            contour
            for contour, area, is_hole in zip(contours, areas, hole_flags, strict=True)
            if is_hole == selects_holes
            and area < large_area
            and not (
                _is_confident(contour, probability if area < small_area else mask, binary, value)
                and _is_confident(contour, probability, binary, value, AGREEMENT_MARGIN)
            )
        ]
        for contour in removed:
            cv2.drawContours(binary, [contour], 0, (255 - value,), cv2.FILLED)
    return binary
