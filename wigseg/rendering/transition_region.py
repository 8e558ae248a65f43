"""Detecting the transition region, where hair, fur or blur mix the foreground and background colors.

All arrays are on a `SamplingGrid`, and all distances and areas are in its cells. The thresholds were tuned on
the real images that docs/cutouts.md names.
"""

import cv2
import numpy as np

from wigseg.regions import compute_distance_to, compute_signed_distance
from wigseg.rendering.color_estimation import dot_rgb, estimate_alpha, interpolate_push_pull

GRID_SIZE = 400
EDGE_RADIUS = 8  # Colors at least this far from the boundary count as unmixed.
BACKGROUND_THRESHOLD, FOREGROUND_THRESHOLD = 15, 240  # A probability between them is uncertain.
# A solid object has a few small false detections. An object with hair has at least one large component.
MIN_COMPONENT_AREA, MIN_LARGEST_COMPONENT_AREA = 150, 1000


def linear_ramp(values: np.ndarray, start: float, end: float) -> np.ndarray:
    """0 at `start` and 1 at `end`, and clamped outside."""
    return ((values - np.float32(start)) / np.float32(end - start)).clip(0, 1)


def find_uncertain_pixels(probability: np.ndarray) -> np.ndarray:
    """uint8 -> bool."""
    return (probability > BACKGROUND_THRESHOLD) & (probability < FOREGROUND_THRESHOLD)


def remove_small_components(weight: np.ndarray) -> np.ndarray:
    """Zero the connected components of `weight` (h, w), from 0 to 1, whose weighted area is too small."""
    labels: np.ndarray = cv2.connectedComponents((weight > 0.02).view(np.uint8))[1]
    areas = np.bincount(labels.ravel(), weight.ravel())
    areas[0] = 0
    return weight * ((areas > MIN_COMPONENT_AREA) & (areas.max() > MIN_LARGEST_COMPONENT_AREA))[labels]


def _compute_local_mean(values: np.ndarray, region: np.ndarray, radius: float) -> np.ndarray:
    """The mean of float32 (h, w) over the nearby cells of the bool `region`; 0 where there are none."""
    kernel_size, weight = (2 * round(radius) + 1,) * 2, region.astype(np.float32)
    sums, total = (cv2.blur(cv2.blur(x, kernel_size), kernel_size) for x in (values * weight, weight))
    return sums / (total + np.float32(0.01))


def _select_band(distance: np.ndarray, min_distance: float, max_distance: float) -> np.ndarray:
    return (distance > min_distance) & (distance < max_distance)


class LocalColorModel:
    """The local foreground and background colors along a mask's boundary, and how separable they are.

    Args:
        colors: float32 RGB (h, w, 3).
        probability: uint8 (h, w).

    Attributes:
        foreground_color, background_color: (h, w, 3).
        min_alpha, max_alpha: (h, w). An estimated alpha below the first is background, and one above the
            second is foreground.
        confidence: (h, w), from 0 to 1. High if those two are far apart and the background is uniform.
    """

    def __init__(self, colors: np.ndarray, probability: np.ndarray) -> None:
        self._inner_distance = compute_distance_to(probability < FOREGROUND_THRESHOLD)
        outer_distance = compute_distance_to(probability > BACKGROUND_THRESHOLD)
        self.foreground_color, self.background_color = (
            cv2.blur(interpolate_push_pull(colors, linear_ramp(distance, 0, EDGE_RADIUS) ** 6, 0.3), (5, 5))
            for distance in (self._inner_distance, outer_distance)
        )
        self._alpha, self._residual = estimate_alpha(colors, self.foreground_color, self.background_color)
        self._background_band = _select_band(outer_distance, 1.25 * EDGE_RADIUS, 2.5 * EDGE_RADIUS)
        foreground_band = _select_band(self._inner_distance, 0.75 * EDGE_RADIUS, 2 * EDGE_RADIUS)
        # Texture within the foreground or the background must not count as a mixture.
        self.min_alpha = 0.02 + 2 * self._compute_alpha_rmse(0, self._background_band)
        self.max_alpha = 0.98 - 1.2 * self._compute_alpha_rmse(1, foreground_band)
        separation = linear_ramp(self.max_alpha - self.min_alpha, 0.1, 0.4)
        self.confidence = separation * linear_ramp(self.min_alpha, 0.45, 0.25)

    def _compute_alpha_rmse(self, expected_alpha: float, band: np.ndarray) -> np.ndarray:
        squared_error = (self._alpha - expected_alpha).clip(-1, 1) ** 2
        return np.sqrt(_compute_local_mean(squared_error, band, 2 * EDGE_RADIUS).clip(0))

    def _detect_hair(self, signed_distance: np.ndarray) -> np.ndarray:
        """Thin lines of the foreground color just outside the mask, in excess of the background's own."""
        alpha, band = self._alpha.clip(-0.5, 1.5), _select_band(-signed_distance, 1, EDGE_RADIUS / 2)
        detail = (alpha - cv2.medianBlur(alpha, 3)).clip(0, 0.08)
        background_detail = _compute_local_mean(detail, self._background_band, 2 * EDGE_RADIUS)
        excess = _compute_local_mean(detail, band, 1.5 * EDGE_RADIUS) - 1.3 * background_detail
        mean_alpha = _compute_local_mean(alpha.clip(0, 1), band, 1.5 * EDGE_RADIUS)
        return linear_ramp(excess * linear_ramp(mean_alpha, 0.45, 0.3), 0.0025, 0.006)

    def _detect_blur(self, signed_distance: np.ndarray) -> np.ndarray:
        """Mixed colors on both sides of the boundary."""
        fit_weight = linear_ramp(self._residual, 0.15, 0.05)
        outside, inside = (
            _compute_local_mean(
                fit_weight * mixture.clip(0, 0.3), _select_band(sign * signed_distance, 0.8, 2), EDGE_RADIUS
            )
            for sign, mixture in ((-1, self._alpha - self.min_alpha), (1, self.max_alpha - self._alpha))
        )
        return linear_ramp(np.minimum(outside, inside), 0.015, 0.04)

    def _compute_hue_contrast(self) -> np.ndarray:
        """From 0 to 1: the color difference that no shadow or highlight explains. Those resemble blur."""
        difference, background = self.foreground_color - self.background_color, self.background_color + 10
        squared_contrast, white = dot_rgb(difference, difference), np.ones(3, np.float32)
        explained = np.maximum(
            dot_rgb(difference, background) ** 2 / dot_rgb(background, background),
            dot_rgb(difference, white) ** 2 / 3,
        )
        unexplained = (squared_contrast - explained).clip(0)
        return linear_ramp(np.sqrt(unexplained / (squared_contrast + 2500)), 0.12, 0.25)

    def compute_transition_weight(self, foreground: np.ndarray) -> np.ndarray:
        """(h, w), from 0 to 1: the blend weight of the color-based alpha against the bool `foreground`."""
        distance = compute_signed_distance(foreground).astype(np.float32)
        hue_contrast = self._compute_hue_contrast()
        evidence = np.maximum(self._detect_hair(distance), hue_contrast * self._detect_blur(distance))
        inner_falloff = linear_ramp(self._inner_distance / (EDGE_RADIUS / 2 * (1 + hue_contrast)), 1.25, 0.75)
        inner_falloff *= linear_ramp(distance, 2 * EDGE_RADIUS, 1.5 * EDGE_RADIUS)
        outer_falloff = linear_ramp(-distance, 1.5 * EDGE_RADIUS, EDGE_RADIUS)
        return remove_small_components(
            evidence * self.confidence * np.where(foreground, inner_falloff, outer_falloff)
        )
