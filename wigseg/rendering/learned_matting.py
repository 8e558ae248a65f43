"""Alpha matting by a network, for hair that the local color model cannot separate.

It applies only where the mask is uncertain, because the network mistakes some solid boundaries for fur.
"""

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple

import cv2
import numpy as np

from wigseg.rendering.color_estimation import find_nonzero_chunks, sample_bilinear
from wigseg.rendering.transition_region import find_uncertain_pixels, linear_ramp, remove_small_components

MAX_INPUT_PIXELS = 300_000
INPUT_SIZE_MULTIPLE, OUTPUT_STRIDE = 4, 2
UNCERTAINTY_RADIUS = 12  # In output cells.
ALPHA_NOISE_LEVEL = 0.03  # An alpha this close to 0 or 1 is rounded to it.
# Each range maps a measure to a blend weight from 0 to 1.
UNCERTAIN_FRACTION_RANGE = (0.3, 0.45)  # In a 7×7 window. A sharp boundary across it gives less.
TRANSITION_PROBABILITY_RANGE = (0.5, 0.8)
DETAIL_RATIO_RANGE = (0.025, 0.055)  # A smooth semi-transparent area is the network's uncertainty, not hair.


class MattingPrediction(NamedTuple):
    """float32 arrays. (h, w) is the input size (H, W) divided by `OUTPUT_STRIDE`."""

    transition_probability: np.ndarray  # (h, w).
    alpha_coefficients: np.ndarray  # (h, w, 4): the weights of RGB from 0 to 1, and a bias.
    alpha: np.ndarray  # (H, W), from 0 to 1.


# Takes uint8 RGB (H, W, 3) and a bool mask (H, W). `wigseg.runtime.matting` has the implementation.
MattingFunction = Callable[[np.ndarray, np.ndarray], MattingPrediction]


def _compute_uncertainty_weight(probability: np.ndarray) -> np.ndarray:
    """uint8 (h, w) -> from 0 to 1, and high near a wide band of uncertain pixels."""
    uncertain_fraction = cv2.blur(find_uncertain_pixels(probability).astype(np.float32), (7, 7))
    weight = linear_ramp(uncertain_fraction, *UNCERTAIN_FRACTION_RANGE)
    kernel = np.ones((2 * UNCERTAINTY_RADIUS + 1,) * 2, np.uint8)
    return cv2.blur(cv2.dilate(weight, kernel), (UNCERTAINTY_RADIUS, UNCERTAINTY_RADIUS))


def _compute_detail_ratio(alpha: np.ndarray, output_size: list[int]) -> np.ndarray:
    """float32 (H, W) -> (h, w): the high-frequency part of `alpha`, relative to its semi-transparency."""
    detail, semi_transparency = (
        cv2.blur(cv2.resize(x, output_size), (2 * UNCERTAINTY_RADIUS + 1,) * 2)
        for x in (np.abs(alpha - cv2.medianBlur(alpha, 5)), 4 * alpha * (1 - alpha))
    )
    return detail / (semi_transparency + 1e-3)


def apply_matting_network(
    network: MattingFunction,
    rgb: np.ndarray,
    probability: np.ndarray,
    alpha: np.ndarray,
    excluded_weight: np.ndarray,
) -> None:
    """Blend the network's alpha into the binarized `alpha`, in place. It and `probability` are uint8 (H, W).

    Args:
        excluded_weight: From 0 to 1, at any resolution: where another method will set the alpha.
    """
    size, scale = alpha.shape[::-1], min(sqrt(MAX_INPUT_PIXELS / alpha.size), 1)
    input_size = [INPUT_SIZE_MULTIPLE * max(round(n * scale / INPUT_SIZE_MULTIPLE), 1) for n in size]
    output_size = [length // OUTPUT_STRIDE for length in input_size]
    weight = _compute_uncertainty_weight(
        cv2.resize(probability, output_size, interpolation=cv2.INTER_NEAREST)
    )
    if not remove_small_components(weight).any():
        return
    # No antialiasing: it would remove hair, and hide the noise that the coefficients must tolerate.
    prediction = network(cv2.resize(rgb, input_size), cv2.resize(alpha, input_size) > 127)
    weight = remove_small_components(
        weight
        * linear_ramp(prediction.transition_probability, *TRANSITION_PROBABILITY_RANGE)
        * linear_ramp(_compute_detail_ratio(prediction.alpha, output_size), *DETAIL_RATIO_RANGE)
    )
    if not weight.any():
        return
    weight = weight * (1 - cv2.resize(excluded_weight, output_size))

    output_scale = np.array(output_size, np.float32) / np.array(size, np.float32)
    for coordinates in find_nonzero_chunks(cv2.resize(cv2.convertScaleAbs(weight, alpha=255), size)):
        index = coordinates[:, 1], coordinates[:, 0]
        output_coordinates = (coordinates + np.float32(0.5)) * output_scale - np.float32(0.5)
        coefficients = sample_bilinear(prediction.alpha_coefficients, output_coordinates)
        blend_weight = sample_bilinear(weight[..., None], output_coordinates)[:, 0]
        predicted = np.einsum("nc,nc->n", coefficients[:, :3], rgb[index] / np.float32(255))
        predicted = linear_ramp(predicted + coefficients[:, 3], ALPHA_NOISE_LEVEL, 1 - ALPHA_NOISE_LEVEL)
        alpha[index] = np.rint(alpha[index] * (1 - blend_weight) + 255 * blend_weight * predicted)
