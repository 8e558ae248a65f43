"""Recovering an object's real shadow, as the ratio of an image to its plain backdrop without shadows."""

import cv2
import numpy as np
from numpy.polynomial.legendre import legvander

from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.images import DecodedImage
from wigseg.regions import compute_distance_to, downsample_to_long_edge, find_bounding_box
from wigseg.rendering.color_estimation import dot_rgb, interpolate_push_pull
from wigseg.rendering.transition_region import linear_ramp

WORKING_SIZE = 1024  # The long edge at which the shadow is estimated.
FIT_STRIDE, FIT_ITERATION_COUNT = 8, 12
POLYNOMIAL_DEGREE = 2  # Enough for a gradient and vignetting, and too low to follow a shadow.
MIN_SAMPLE_COUNT = 50
EDGE_WIDTH = 1.5  # Pixels this close to the object still have some of its color.
MIN_BRIGHTNESS = 40  # Of 255. On a darker backdrop, a shadow is mostly noise.
# A backdrop is plain if this fraction of it is within this relative error of the fit. Shadows cover the rest.
MIN_PLAIN_FRACTION, MAX_RELATIVE_ERROR = 0.35, 0.04
MAX_BRIGHTER_FRACTION = 0.1  # No shadow explains a pixel that is brighter than the fit.
MAX_TEXTURE = 0.009  # The mean relative amplitude of the backdrop's fine detail.
MAX_HUE_ERROR = 0.25  # A dark region whose relative color differs more is another object.
MIN_SHADOW_DEPTH = 0.3  # From the object's top, of its height. A dark region centered higher is on the wall.
NOISE_FLOOR = 0.025  # A smaller opacity is the backdrop's own variation.
CLUTTER_THRESHOLD = 0.15  # Above this darkness, other objects are separate from the shadow.
FADE_DISTANCES = (0.6, 0.25)  # From the object, as fractions of its long edge: no shadow, and full shadow.
BORDER_FADE_WIDTH = 0.2  # Of the object's long edge.


def _fit_backdrop(colors: np.ndarray, is_background: np.ndarray) -> np.ndarray | None:
    """A smooth float32 (h, w, 3) through the unshadowed `colors`, or None if too few are background."""
    row_basis, column_basis = (
        legvander(np.linspace(-1, 1, n), POLYNOMIAL_DEGREE) for n in is_background.shape
    )
    stride = max(round(FIT_STRIDE * max(is_background.shape) / WORKING_SIZE), 1)
    rows, columns = (stride * indices for indices in np.nonzero(is_background[::stride, ::stride]))
    if len(rows) < MIN_SAMPLE_COUNT:
        return None
    design = (row_basis[rows, :, None] * column_basis[columns, None, :]).reshape(len(rows), -1)
    samples = colors[rows, columns]
    fitted = np.median(samples, axis=0, keepdims=True)
    for scale in np.geomspace(0.15, 0.015, FIT_ITERATION_COUNT):
        # Iteratively reweighted least squares. Dark outliers count less, since shadows only darken.
        error = (samples - fitted).mean(1) / np.maximum(fitted.mean(1), 1) / scale
        weights = 1 / (1 + np.where(error < 0, 1, 0.25) * error**2)[:, None]
        coefficients = np.linalg.lstsq(design * weights, samples * weights)[0]
        fitted = design @ coefficients
    coefficients = coefficients.reshape(POLYNOMIAL_DEGREE + 1, POLYNOMIAL_DEGREE + 1, 3)
    backdrop = np.einsum("yi,xj,ijc->yxc", row_basis, column_basis, coefficients, optimize=True)
    return backdrop.clip(1, 255).astype(np.float32)


def _is_plain(colors: np.ndarray, backdrop: np.ndarray, is_background: np.ndarray) -> bool:
    brightness, gray = backdrop.mean(2), colors.mean(2)
    error = (gray / brightness - 1)[is_background]
    detail = np.abs(cv2.GaussianBlur(gray, (0, 0), 1) - cv2.GaussianBlur(gray, (0, 0), 3)) / brightness
    is_far = cv2.erode(is_background.view(np.uint8), np.ones((13, 13), np.uint8)).view(bool)
    return bool(
        np.median(brightness) >= MIN_BRIGHTNESS
        and np.mean(np.abs(error) < MAX_RELATIVE_ERROR) >= MIN_PLAIN_FRACTION
        and np.mean(error > 2 * MAX_RELATIVE_ERROR) <= MAX_BRIGHTER_FRACTION
        and detail[is_far].sum() < MAX_TEXTURE * is_far.sum()
    )


def _compute_darkness(
    colors: np.ndarray, backdrop: np.ndarray, is_backdrop: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The darkness and the hue error (h, w) against `backdrop`. Other pixels are interpolated."""
    colors = cv2.GaussianBlur(interpolate_push_pull(colors, is_backdrop.astype(np.float32), 1e-3), (0, 0), 1)
    darkness = 1 - colors.mean(2) / backdrop.mean(2)
    residual = colors - (1 - darkness[..., None]) * backdrop
    return darkness, np.sqrt(dot_rgb(residual, residual) / (dot_rgb(colors, colors) + MIN_BRIGHTNESS**2))


def _find_clutter(
    darkness: np.ndarray, hue_error: np.ndarray, distance: np.ndarray, threshold: float
) -> np.ndarray:
    """bool (h, w): the regions darker than `threshold` that are no shadow of the object.

    Its shadow touches it, is not above it, and has the backdrop's hue.
    """
    is_dark = (darkness > threshold) & (distance > EDGE_WIDTH)
    labels: np.ndarray = cv2.connectedComponents(is_dark.view(np.uint8))[1]
    _, top, _, bottom = find_bounding_box(distance == 0)
    depth = (np.arange(len(labels))[:, None] - top) / (bottom - top)
    mass, depth_sums, hue_error_sums, contact = (
        np.bincount(labels.ravel(), (darkness * is_dark * values).ravel())
        for values in (1, depth, hue_error, distance < 2 * EDGE_WIDTH)
    )
    is_shadow = (
        (contact > 0) & (depth_sums > MIN_SHADOW_DEPTH * mass) & (hue_error_sums < MAX_HUE_ERROR * mass)
    )
    return is_dark & ~is_shadow[labels]


def _compute_fade(distance: np.ndarray, faded_sides: np.ndarray) -> np.ndarray:
    """float32 (h, w). It falls from 1 at the object to 0 far from it, and at the image's `faded_sides`."""
    left, top, right, bottom = find_bounding_box(distance == 0)
    object_length = max(right - left, bottom - top)
    border_distance = compute_distance_to(
        np.pad(np.zeros(distance.shape, bool), 1, constant_values=faded_sides)
    )[1:-1, 1:-1]
    width = np.minimum(border_distance + distance, BORDER_FADE_WIDTH * object_length)
    fade = linear_ramp(distance / object_length, *FADE_DISTANCES) * ((border_distance - 1) / width).clip(0, 1)
    return np.sin(np.pi / 2 * fade) ** 2


def estimate_original_shadow(
    image: DecodedImage, alpha: np.ndarray, faded_sides: np.ndarray
) -> np.ndarray | None:
    """uint16 (H, W): the opacity of black that darkens the backdrop as the object's shadow does.

    Returns None if the backdrop is not plain.

    Args:
        alpha: The object's, as uint8 (H, W).
        faded_sides: bool ((top, bottom), (left, right)): the borders before which the shadow must end.
    """
    coverage = downsample_to_long_edge(alpha, WORKING_SIZE)
    if not coverage.any():
        return np.zeros(alpha.shape, np.uint16)
    distance = compute_distance_to(coverage > 0)
    is_background = distance > EDGE_WIDTH
    if image.alpha is not None:
        is_background &= downsample_to_long_edge(image.alpha, WORKING_SIZE) == 255
    colors = downsample_to_long_edge(image.rgb, WORKING_SIZE).astype(np.float32)
    backdrop = _fit_backdrop(colors, is_background)
    if backdrop is None or not _is_plain(colors, backdrop, is_background):
        return None
    clutter = _find_clutter(*_compute_darkness(colors, backdrop, is_background), distance, CLUTTER_THRESHOLD)
    is_backdrop = is_background & (compute_distance_to(clutter) > 4 * EDGE_WIDTH)
    darkness, hue_error = _compute_darkness(colors, backdrop, is_backdrop)
    opacity = darkness * linear_ramp(darkness, NOISE_FLOOR, 3 * NOISE_FLOOR)
    opacity[_find_clutter(darkness, hue_error, distance, NOISE_FLOOR)] = 0
    # The shadow continues below the object, so that a soft edge shows no bright outline.
    opacity = interpolate_push_pull(cv2.merge([opacity] * 3), is_background.astype(np.float32), 1e-3)[..., 0]
    opacity = (opacity * _compute_fade(distance, faded_sides)).clip(0, 1)
    return cv2.resize(convert_bit_depth(opacity, np.uint16), alpha.shape[::-1])
