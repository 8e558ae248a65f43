"""Cut-outs and overlays, from an image and its alpha or mask."""

import cv2
import numpy as np

from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.color import convert_srgb_color
from wigseg.io.images import DecodedImage, blend_images, zero_transparent_pixels
from wigseg.regions import find_roi
from wigseg.rendering.color_estimation import SamplingGrid, find_nonzero_chunks, interpolate_push_pull

GRID_SIZE = 768
BACKGROUND_MARGIN = 16  # The grid cells around the object from which the background color is estimated.
# The weight of a pixel's color, indexed by coverage. The linear term is for a layer that is nowhere opaque.
COVERAGE_WEIGHTS = ((np.arange(256) / 255) ** 400 + 1e-9 * np.arange(256) / 255).astype(np.float32)
OVERLAY_COLOR = (255, 40, 120)


def _estimate_foreground(
    rgb: np.ndarray, alpha: np.ndarray, source_alpha: np.ndarray | None, grid: SamplingGrid
) -> np.ndarray:
    """RGB (H, W, 3) without the background's contribution to semi-transparent pixels.

    Both colors are interpolated from where they are unmixed. The residual of their composite is added to the
    foreground in proportion to alpha (Forte and Pitié, ICIP 2021).
    """
    max_value = np.iinfo(rgb.dtype).max
    grid_colors, grid_alpha = grid.subsample(rgb).astype(np.float32), grid.subsample(alpha)
    visibility = 1 if source_alpha is None else grid.subsample(source_alpha) / np.float32(max_value)
    layers = [
        interpolate_push_pull(grid_colors, COVERAGE_WEIGHTS[coverage] * visibility, coarse_weight=1e-3)
        for coverage in (grid_alpha, 255 - grid_alpha)
    ]
    result = rgb.copy()
    for coordinates in find_nonzero_chunks(((alpha > 0) & (alpha < 255)).view(np.uint8)):
        index = coordinates[:, 1], coordinates[:, 0]
        foreground, background = (grid.interpolate(layer, coordinates) for layer in layers)
        opacity = alpha[index][:, None] / np.float32(255)
        foreground += opacity * (rgb[index] - background - opacity * (foreground - background))
        result[index] = foreground.round().clip(0, max_value)
    return result


def multiply_alpha(alpha: np.ndarray, image: DecodedImage) -> np.ndarray:
    """The object's uint8 `alpha` (H, W) times `image.alpha`, at the bit depth of `image.rgb`."""
    alpha = convert_bit_depth(alpha, image.rgb.dtype)
    if image.alpha is None:
        return alpha
    return cv2.multiply(alpha, image.alpha, scale=1 / np.iinfo(alpha.dtype).max)


def create_cutout(image: DecodedImage, alpha: np.ndarray) -> DecodedImage:
    """The object on a transparent background, at the bit depth of `image.rgb`. `alpha` is uint8 (H, W)."""
    # Transparent pixels are black, so that the file does not contain the removed background.
    rgb = np.zeros(image.rgb.shape, image.rgb.dtype)
    grid = SamplingGrid.from_long_edge(max(alpha.shape), GRID_SIZE)
    combined_alpha = multiply_alpha(alpha, image)
    # OpenCV's masks are uint8. The test is on the rounded value, so that an 8-bit encoding hides nothing.
    is_visible = convert_bit_depth(combined_alpha, np.uint8)
    if roi := find_roi(is_visible, BACKGROUND_MARGIN * grid.stride):
        source_alpha = None if image.alpha is None else image.alpha[roi]
        foreground = _estimate_foreground(image.rgb[roi], alpha[roi], source_alpha, grid)
        cv2.copyTo(foreground, is_visible[roi], rgb[roi])
    if rgb.dtype != np.uint8:
        combined_alpha = zero_transparent_pixels(combined_alpha, is_visible)
    return DecodedImage(rgb, combined_alpha, image.profile)


def create_overlay(image: DecodedImage, mask: np.ndarray) -> DecodedImage:
    """The image with its object tinted."""
    tint = np.full_like(image.rgb, convert_srgb_color(OVERLAY_COLOR, image.profile, image.rgb.dtype))
    return image._replace(rgb=blend_images(image.rgb, tint, mask // 2))
