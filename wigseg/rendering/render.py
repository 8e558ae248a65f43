"""Rendering the output from an image and its mask, for the command line, Python, video and the server."""

import cv2
import numpy as np

from wigseg.io.color import convert_color_profile, is_output_profile
from wigseg.io.credits import Credits, parse_credits
from wigseg.io.decoders import MAX_PIXELS
from wigseg.io.encoders import RenderedImage
from wigseg.io.images import DecodedImage, to_rendered_image, zero_transparent_pixels
from wigseg.rendering.backgrounds import blur_background, composite_over_background
from wigseg.rendering.cutout import create_cutout, create_overlay, multiply_alpha
from wigseg.rendering.largest_object import keep_largest_object
from wigseg.rendering.learned_matting import MattingFunction
from wigseg.rendering.matting import estimate_alpha_matte
from wigseg.rendering.options import RenderOptions, validate_output_shape
from wigseg.rendering.placement import Placement, compute_placement
from wigseg.rendering.shadows import add_shadow, create_drop_shadow, place_original_shadow

NO_BACKDROP_WARNING = "the backdrop is not plain, so the result has a drop shadow instead of the original"


def _render_cutout(
    image: DecodedImage, source: DecodedImage, alpha: np.ndarray, options: RenderOptions, placement: Placement
) -> RenderedImage:
    """`source` is `image` at the bit depth and in the color space of the output."""
    cutout = placement.place_image(create_cutout(source, alpha))._replace(dpi=image.dpi)
    background, warning = options.background, None
    if options.shadow:
        assert cutout.alpha is not None
        shadow = place_original_shadow(image, alpha, placement) if options.shadow == "original" else None
        if shadow is None:
            shadow = create_drop_shadow(cutout.alpha)
            warning = NO_BACKDROP_WARNING if options.shadow == "original" else None
        cutout = add_shadow(cutout, shadow, placement)
    if isinstance(background, str):  # `RenderOptions` converts every string but 'blur' to a color.
        blurred = placement.place_array(blur_background(image, alpha), cv2.BORDER_REFLECT)
        background = DecodedImage(blurred, profile=image.profile)
    result = cutout if background is None else composite_over_background(cutout, background)
    return to_rendered_image(result)._replace(warning=warning)


def render_image(
    image: DecodedImage,
    mask: np.ndarray,
    options: RenderOptions,
    matting_network: MattingFunction,
    placement: Placement | None = None,
    max_pixels: int = MAX_PIXELS,
) -> RenderedImage:
    """Render the output that `options` describes, from the model's uint8 `mask` (H, W) for `image`.

    A cut-out or an overlay has the bit depth of `image`. A mask or an alpha has 8 bits.

    Args:
        placement: Replaces the one that is computed from the object's bounding box.
        max_pixels: A larger output is rejected before it is allocated.
    """
    alpha = mask = keep_largest_object(mask) if options.keep else mask
    if options.format in ("cutout", "alpha") or (options.margin is not None and not placement):
        alpha = estimate_alpha_matte(image, mask, matting_network)
        alpha = keep_largest_object(alpha) if options.keep else alpha  # Binarization can split the object.
    # Every format gets the same placement, so that a mask aligns with its cut-out.
    placement = placement or compute_placement(zero_transparent_pixels(alpha, image.alpha), options)
    validate_output_shape(placement.shape, max(max_pixels, mask.size))
    if options.format in ("mask", "alpha"):
        gray = mask if options.format == "mask" else multiply_alpha(alpha, image)
        rendered = RenderedImage(placement.place_array(gray), dpi=image.dpi)
    else:
        source, adds_colors = image.to_full_depth(), options.format == "overlay" or options.background
        if adds_colors and not is_output_profile(source.profile):
            source = source._replace(rgb=convert_color_profile(source.rgb, source.profile), profile=None)
        if options.format == "overlay":
            rendered = to_rendered_image(placement.place_image(create_overlay(source, mask)))
        else:
            rendered = _render_cutout(image, source, alpha, options, placement)
    credits = parse_credits(image.metadata) if options.keep_metadata else Credits()
    return rendered._replace(credits=credits, source_box=placement.locate_source(mask.shape))


def render_to_bytes(
    image: DecodedImage, mask: np.ndarray, options: RenderOptions, matting_network: MattingFunction
) -> bytes:
    """`render_image`, encoded as `options.file_type`."""
    return render_image(image, mask, options, matting_network).encode(options.file_type, options.quality)
