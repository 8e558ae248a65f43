"""The alpha matte of a cut-out: binary, except where the image shows hair, fur or blur."""

from collections.abc import Iterator

import cv2
import numpy as np

from wigseg.io.images import DecodedImage
from wigseg.regions import find_roi
from wigseg.rendering.binarization import binarize_mask
from wigseg.rendering.color_estimation import SamplingGrid, estimate_alpha, find_nonzero_chunks
from wigseg.rendering.learned_matting import MattingFunction, apply_matting_network
from wigseg.rendering.transition_region import (
    BACKGROUND_THRESHOLD,
    EDGE_RADIUS,
    GRID_SIZE,
    LocalColorModel,
    find_uncertain_pixels,
    linear_ramp,
)

BACKGROUND_LOGIT_PENALTY = 4  # For an uncertain pixel that has exactly the background color.
MIN_RESIDUAL, MAX_RESIDUAL = 0.3, 0.6  # Over this range, the weight of a color-based alpha falls to 0.


def estimate_alpha_matte(image: DecodedImage, mask: np.ndarray, network: MattingFunction) -> np.ndarray:
    """The model's uint8 probability `mask` (H, W) -> uint8 alpha (H, W)."""
    long_edge, alpha = max(mask.shape), np.zeros(mask.shape, np.uint8)
    grid = SamplingGrid.from_long_edge(long_edge, GRID_SIZE)
    roi = find_roi(mask > BACKGROUND_THRESHOLD, 3 * EDGE_RADIUS * grid.stride)
    if roi is None:
        return alpha
    if image.alpha is None:
        alpha[roi] = _estimate_soft_alpha(image.rgb[roi], mask[roi], grid, long_edge, network)
    else:  # The image is already matted, and has no background color to estimate.
        alpha[roi] = _binarize_and_antialias(mask[roi], mask[roi], long_edge)
    return alpha


def _binarize_and_antialias(mask: np.ndarray, probability: np.ndarray, long_edge: int) -> np.ndarray:
    """Pixels at which `mask` is already 0 or 255 are not antialiased."""
    binary = binarize_mask(mask, probability, long_edge)
    antialiased = cv2.GaussianBlur(binary, (3, 3), 0.6)
    return cv2.copyTo(binary, cv2.compare(mask, binary, cv2.CMP_EQ), antialiased)


def _iterate_color_based_alpha(
    rgb: np.ndarray, selected: np.ndarray, weight: np.ndarray, model: LocalColorModel, grid: SamplingGrid
) -> Iterator[tuple[tuple, np.ndarray, np.ndarray]]:
    """For each chunk of the `selected` pixels: its index, its alpha, and `weight` reduced by the residual."""
    grid_maps = (
        model.foreground_color,
        model.background_color,
        cv2.merge([model.min_alpha, model.max_alpha, weight]),
    )
    for coordinates in find_nonzero_chunks(selected):
        index = coordinates[:, 1], coordinates[:, 0]
        foreground, background, scalars = (grid.interpolate(values, coordinates) for values in grid_maps)
        min_alpha, max_alpha, chunk_weight = scalars.T
        alpha, residual = estimate_alpha(rgb[index].astype(np.float32), foreground, background)
        alpha = ((alpha - min_alpha) / np.maximum(max_alpha - min_alpha, 0.1)).clip(0, 1)
        yield index, alpha, chunk_weight * linear_ramp(residual, MAX_RESIDUAL, MIN_RESIDUAL)


def _estimate_soft_alpha(
    rgb: np.ndarray, mask: np.ndarray, grid: SamplingGrid, long_edge: int, network: MattingFunction
) -> np.ndarray:
    model = LocalColorModel(grid.subsample(rgb).astype(np.float32), grid.subsample(mask))
    # An uncertain pixel with the background color, such as one between two hairs, is background.
    penalized, uncertain = mask.copy(), find_uncertain_pixels(mask).view(np.uint8)
    for index, alpha, weight in _iterate_color_based_alpha(rgb, uncertain, model.confidence, model, grid):
        background_odds = 255 / mask[index].astype(np.float32) - 1
        penalty = BACKGROUND_LOGIT_PENALTY * weight * (1 - 2 * alpha).clip(0)
        penalized[index] = 255 / (1 + background_odds * np.exp(penalty))

    matte = _binarize_and_antialias(penalized, mask, long_edge)
    binarized = matte.copy()
    transition_weight = model.compute_transition_weight(grid.subsample(matte) > 127)
    apply_matting_network(network, rgb, mask, matte, transition_weight)
    if transition_weight.any():
        selected = grid.upsample((transition_weight > 0).view(np.uint8), mask.shape)
        for index, alpha, weight in _iterate_color_based_alpha(rgb, selected, transition_weight, model, grid):
            matte[index] = np.rint(matte[index] * (1 - weight) + 255 * alpha * weight)
    _remove_detached_alpha(matte, binarized)
    return matte


def _remove_detached_alpha(matte: np.ndarray, binarized: np.ndarray) -> None:
    """Zero each visible component of `matte` that does not overlap the object: it is background texture."""
    if not (roi := find_roi(cv2.absdiff(matte, binarized), 1)):
        return
    count, labels = cv2.connectedComponents((matte[roi] > BACKGROUND_THRESHOLD).view(np.uint8))
    is_kept = np.arange(count) == 0
    is_kept[labels[binarized[roi] > BACKGROUND_THRESHOLD]] = True
    matte[roi] *= is_kept[labels]
