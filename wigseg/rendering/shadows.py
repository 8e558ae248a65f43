"""Shadows below a cut-out. A shadow is black, so it is fully described by its opacity."""

from math import ceil

import cv2
import numpy as np

from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.color import iterate_strips
from wigseg.io.images import DecodedImage, zero_transparent_pixels
from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import RoiSlices, downsample_to_long_edge, find_bounding_box
from wigseg.rendering.backdrop import estimate_original_shadow
from wigseg.rendering.placement import AxisPlacement, Placement

DROP_SHADOW_SIZE = 640  # The long edge at which a drop shadow is computed.
DROP_SHADOW_RADIUS = 0.2  # Its extent beyond the object, as a fraction of the object's long edge.
MIN_AREA_RATIO = 0.05  # Of the largest object. A smaller one casts no shadow.
MAX_GROUND_SLOPE = 0.4  # In perspective, the ground can be this steep. A steeper outline rises from it.
# As fractions of an object's size: the height above the ground at which a layer falls to 1/e, its offset
# downward, and its horizontal and vertical blur. The last value is its opacity.
DROP_SHADOW_LAYERS = (
    (0.012, 0.003, 0.008, 0.004, 0.6),
    (0.06, 0.008, 0.025, 0.010, 0.35),
    (0.25, 0.012, 0.05, 0.02, 0.22),
)


def _find_ground(silhouette: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns of a bool (h, w) that have foreground, its bottom in each, and the ground's row in each.

    The ground is the lower convex hull, with its slope limited to `MAX_GROUND_SLOPE`.
    """
    columns = np.flatnonzero(silhouette.any(0))
    bottoms = len(silhouette) - silhouette[::-1, columns].argmax(0)
    slopes = np.linspace(-MAX_GROUND_SLOPE, MAX_GROUND_SLOPE, 41)[:, None]
    supporting_lines = (bottoms - slopes * columns).max(1, keepdims=True) + slopes * columns
    return columns, bottoms, supporting_lines.min(0)


def _compute_transmittance(silhouette: np.ndarray) -> np.ndarray:
    """float32 (h, w): the fraction of the light that reaches the ground around one object."""
    left, top, right, bottom = find_bounding_box(silhouette)
    size = np.sqrt((right - left) * (bottom - top))
    columns, bottoms, ground = _find_ground(silhouette)
    transmittance, rows = np.ones(silhouette.shape, np.float32), np.arange(len(silhouette))[:, None] + 0.5
    for *lengths, opacity in DROP_SHADOW_LAYERS:
        falloff_height, offset, sigma_x, sigma_y = size * np.array(lengths)
        # A band along the ground, of which the object hides the upper part.
        band = (2 * sigma_y - np.abs(rows - (ground + offset - 2 * sigma_y)) + 0.5).clip(0, 1)
        footprint = np.zeros_like(transmittance)
        footprint[:, columns] = band * np.exp((bottoms - ground) / falloff_height)
        transmittance *= 1 - opacity * cv2.GaussianBlur(footprint, (0, 0), sigma_x, sigmaY=sigma_y)
    return transmittance


def _find_shadow_roi(left: int, top: int, right: int, bottom: int) -> RoiSlices:
    radius = ceil(DROP_SHADOW_RADIUS * max(right - left, bottom - top))
    return slice(max(top - radius, 0), bottom + radius), slice(max(left - radius, 0), right + radius)


def create_drop_shadow(alpha: np.ndarray) -> np.ndarray:
    """uint16 (H, W): the contact shadow of the objects in the uint8 or uint16 `alpha` (H, W)."""
    alpha, shadow = convert_bit_depth(alpha, np.uint8), np.zeros(alpha.shape, np.uint16)
    if not any(box := find_bounding_box(alpha > MASK_THRESHOLD)):
        return shadow
    roi = _find_shadow_roi(*box)
    silhouettes = downsample_to_long_edge(alpha[roi], DROP_SHADOW_SIZE) > MASK_THRESHOLD
    _, labels, stats, _ = cv2.connectedComponentsWithStats(silhouettes.view(np.uint8))
    areas, transmittance = stats[1:, cv2.CC_STAT_AREA], np.ones(labels.shape, np.float32)
    for label in 1 + np.flatnonzero(areas >= MIN_AREA_RATIO * areas.max(initial=0)):
        if label not in labels[-1]:  # An object at the bottom edge has no visible ground.
            left, top, width, height, _ = stats[label]
            window = _find_shadow_roi(left, top, left + width, top + height)
            transmittance[window] *= _compute_transmittance(labels[window] == label)
    opacity = convert_bit_depth((1 - transmittance).clip(0, 1), np.uint16)
    shadow[roi] = cv2.resize(opacity, shadow[roi].shape[::-1])
    return shadow


def _compute_fade(length: int, widths: tuple[float, float]) -> np.ndarray:
    """float32 (length,): it rises smoothly from 0 at each end, over that end's width. A width of 0 is 1."""
    fade, distances = np.ones(length, np.float32), np.arange(length)
    for width, direction in zip(widths, (1, -1), strict=True):
        if width:
            fade *= np.sin(np.pi / 2 * (distances[::direction] / width).clip(max=1)) ** 2
    return fade


def place_original_shadow(image: DecodedImage, alpha: np.ndarray, placement: Placement) -> np.ndarray | None:
    """uint16 at the output's size: the shadow on the backdrop of `image`, or None if that is not plain."""
    # Where the output extends beyond the image, the shadow would end in a straight line.
    covered_ranges = np.array([*map(AxisPlacement.find_covered_range, placement, alpha.shape)])
    faded_sides = covered_ranges != [(0, length) for length in placement.shape]
    shadow = estimate_original_shadow(image, alpha, faded_sides)
    return None if shadow is None else placement.place_array(shadow)


def add_shadow(cutout: DecodedImage, shadow: np.ndarray, placement: Placement) -> DecodedImage:
    """Composite `cutout` over the uint16 `shadow` (H, W), which fades out across the output's margin."""
    assert cutout.alpha is not None
    rgb, alpha = np.empty_like(cutout.rgb), np.empty_like(cutout.alpha)
    max_value = np.float32(np.iinfo(alpha.dtype).max)
    row_fade, column_fade = (_compute_fade(axis.length, axis.margins) for axis in placement)
    for strip in iterate_strips(alpha.shape):
        opacity = cutout.alpha[strip].astype(np.float32)
        darkness = shadow[strip] * (row_fade[strip, None] / np.float32(65535) * column_fade)
        total = opacity + darkness * (max_value - opacity)
        alpha[strip] = np.rint(total)
        rgb[strip] = np.rint(cutout.rgb[strip] * (opacity / np.maximum(total, 1))[..., None])
    return cutout._replace(rgb=rgb, alpha=zero_transparent_pixels(alpha, convert_bit_depth(alpha, np.uint8)))
