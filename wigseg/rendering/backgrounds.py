"""Compositing a cut-out over a color, an image, or its own blurred background."""

import cv2
import numpy as np

from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.color import convert_color_profile, convert_srgb_color, iterate_strips
from wigseg.io.images import DecodedImage, blend_images, flatten_alpha
from wigseg.rendering.options import Color

BLUR_SIZE = 512  # A blurred image has no detail, so it is computed at about this long edge.
BLUR_SIGMA = 0.012  # As a fraction of the long edge.


def blur_background(image: DecodedImage, alpha: np.ndarray) -> np.ndarray:
    """RGB (H, W, 3) at the image's full bit depth. Object pixels are excluded, to avoid a halo."""
    stride = max(round(max(alpha.shape) / BLUR_SIZE), 1)
    size = [-(-length // stride) for length in alpha.shape[::-1]]
    colors = cv2.resize(flatten_alpha(image), size, interpolation=cv2.INTER_AREA).astype(np.float32)
    coverage = cv2.resize(alpha, size, interpolation=cv2.INTER_AREA)
    # The dilation also excludes the boundary pixels that the mask misses.
    weight = (1 - cv2.dilate(coverage, np.ones((3, 3), np.uint8)) / np.float32(255)) ** 16 + 1e-12
    weighted = np.dstack([colors * weight[..., None], weight])
    sums: np.ndarray = cv2.GaussianBlur(weighted, (0, 0), BLUR_SIGMA * max(size))
    sums += np.float32(1e-4) * weighted.mean((0, 1))  # For pixels with no background within the kernel.
    blurred = (sums[..., :3] / (255 * sums[..., 3:])).clip(0, 1)
    return cv2.resize(convert_bit_depth(blurred, image.to_full_depth().rgb.dtype), alpha.shape[::-1])


def _resize_to_fill(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Center-crop and resize (h, w, ...) to `shape`, keeping the aspect ratio."""
    scale = max(new / old for new, old in zip(shape, pixels.shape, strict=False))
    height, width = (max(round(length / scale), 1) for length in shape)
    top, left = (len(pixels) - height) // 2, (pixels.shape[1] - width) // 2
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(
        pixels[top : top + height, left : left + width], shape[::-1], interpolation=interpolation
    )


def _create_background_layer(background: Color | DecodedImage, reference: DecodedImage) -> DecodedImage:
    """An sRGB color or an image, at the size, bit depth and ICC profile of `reference`."""
    shape, dtype = reference.rgb.shape[:2], reference.rgb.dtype
    if isinstance(background, DecodedImage):
        source = background.to_full_depth()
        rgb = convert_bit_depth(source.rgb, np.promote_types(source.rgb.dtype, dtype))
        rgb = convert_bit_depth(convert_color_profile(rgb, source.profile, reference.profile), dtype)
        alpha = (
            None if source.alpha is None else _resize_to_fill(convert_bit_depth(source.alpha, dtype), shape)
        )
        return DecodedImage(_resize_to_fill(rgb, shape), alpha)
    *color, opacity = background
    rgb = np.tile(convert_srgb_color(color, reference.profile, dtype), (shape[1], 1))[None].repeat(
        shape[0], axis=0
    )
    return DecodedImage(
        rgb, None if opacity == 255 else convert_bit_depth(np.full(shape, opacity, np.uint8), dtype)
    )


def composite_over_background(cutout: DecodedImage, background: Color | DecodedImage) -> DecodedImage:
    """Composite a cut-out over an sRGB (R, G, B, A), or over an image that is scaled to fill it."""
    assert cutout.alpha is not None
    layer = _create_background_layer(background, cutout)
    if layer.alpha is None:
        return cutout._replace(rgb=blend_images(layer.rgb, cutout.rgb, cutout.alpha), alpha=None)
    alpha, weight = np.empty_like(cutout.alpha), np.empty(cutout.alpha.shape, np.uint16)
    for strip in iterate_strips(alpha.shape):  # Porter and Duff's "over", with straight alpha.
        opacity = cutout.alpha[strip].astype(np.float32)
        total = opacity + layer.alpha[strip] * (1 - opacity / np.iinfo(alpha.dtype).max)
        alpha[strip] = np.rint(total)
        # Where both are transparent, the cut-out's black is used.
        weight[strip] = np.rint(65535 * np.divide(opacity, total, out=np.ones_like(total), where=total > 0))
    return cutout._replace(rgb=blend_images(layer.rgb, cutout.rgb, weight), alpha=alpha)
