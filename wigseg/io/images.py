"""Reading an image from a file, bytes, a PIL image or an array. Every command uses this module."""

import os
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from wigseg.errors import WigsegError
from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.color import convert_to_srgb8, is_gray_profile, iterate_strips, to_rgb_profile
from wigseg.io.color_tags import apply_color_tags
from wigseg.io.credits import select_raw_metadata
from wigseg.io.decoders import MAX_PIXELS, ImageFile, ImageHandle, open_image
from wigseg.io.encoders import Dpi, RenderedImage, encode_png
from wigseg.io.files import StrPath, write_bytes
from wigseg.io.orientation import apply_exif_orientation, orient_axes
from wigseg.io.tensors import is_tensor, tensor_to_array
from wigseg.regions import find_roi

FLATTEN_GRAY_LEVELS = (255, 0, 128)  # The candidate backgrounds for transparent pixels in the model input.


class ImageHeader(NamedTuple):
    shape: tuple[int, int]  # (H, W) as displayed.
    orientation: int = 1  # As in EXIF.

    @property
    def stored_shape(self) -> tuple[int, int]:
        return orient_axes(self.shape, self.orientation)


class DecodedImage(NamedTuple):
    rgb: np.ndarray  # uint8 (H, W, 3), with the orientation applied. Black where alpha is 0.
    alpha: np.ndarray | None = None  # uint8 (H, W), or None for an opaque image.
    profile: bytes | None = None  # The ICC profile of `rgb`.
    dpi: Dpi | None = None
    rgb16: np.ndarray | None = None  # `rgb` as uint16, if the source has more than 8 bits.
    alpha16: np.ndarray | None = None  # `alpha` likewise.
    metadata: dict[str, Any] | None = None  # Unparsed, for `parse_credits`.

    def to_full_depth(self) -> DecodedImage:
        """For rendering: the image with uint16 `rgb` and `alpha`, if the source has more than 8 bits."""
        return self if self.rgb16 is None else DecodedImage(self.rgb16, self.alpha16, self.profile, self.dpi)


ImageSource = ImageFile | np.ndarray | DecodedImage


def get_header(handle: ImageHandle) -> ImageHeader:
    return ImageHeader(orient_axes(handle.shape, handle.orientation), handle.orientation)


def read_header(source: ImageFile) -> ImageHeader:
    with open_image(source, header_only=True) as handle:
        return get_header(handle)


def split_alpha(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """(H, W, C) -> the colors (H, W, 1 or 3), and alpha (H, W) or None."""
    if samples.shape[2] in (1, 3):
        return samples, None
    *colors, alpha = cv2.split(samples)
    return np.atleast_3d(cv2.merge(colors)), alpha


def join_alpha(colors: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """Append any `alpha` to gray (H, W) or RGB (H, W, 3), which must be black where `alpha` is 0."""
    if alpha is None:
        return colors
    joined = np.zeros((*alpha.shape, np.atleast_3d(colors).shape[2] + 1), colors.dtype)
    # Only the bounding box is written: for a large image, the page faults cost more than the copy.
    if roi := find_roi(alpha if alpha.dtype == np.uint8 else alpha > 0):
        cv2.mixChannels(
            [colors[roi], alpha[roi]], [joined[roi]], np.arange(joined.shape[2]).repeat(2).tolist()
        )
    return joined


def zero_transparent_pixels(values: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """`values` (H, W, ...), with 0 where the uint8 `alpha` is 0. In a mask, those are never foreground."""
    return values if alpha is None else cv2.copyTo(values, alpha, np.zeros_like(values))


def _build_image(colors: np.ndarray, alpha: np.ndarray | None, orientation: int = 1) -> DecodedImage:
    """uint8 or uint16 `colors` (H, W, 1 or 3), and `alpha` (H, W) of the same type."""
    is_rgb = colors.shape[2] == 3
    rgb = apply_exif_orientation(colors if is_rgb else cv2.cvtColor(colors, cv2.COLOR_GRAY2RGB), orientation)
    if alpha is None or convert_bit_depth(alpha.min(keepdims=True), np.uint8).item() == 255:
        alpha = alpha8 = None
    else:
        alpha = apply_exif_orientation(alpha, orientation)
        alpha8 = convert_bit_depth(alpha, np.uint8)
        # Invisible colors are discarded here, so that they cannot affect the mask or reach the output.
        rgb = zero_transparent_pixels(rgb, alpha8)
    if rgb.dtype == np.uint8:
        return DecodedImage(rgb, alpha8)
    # Pillow keeps the high byte of 16-bit color. Doing the same gives a file and its PIL image one mask.
    rgb8 = (rgb >> 8).astype(np.uint8) if is_rgb else convert_bit_depth(rgb, np.uint8)
    alpha16 = None if alpha is None else zero_transparent_pixels(alpha, alpha8)
    return DecodedImage(rgb8, alpha8, rgb16=rgb, alpha16=alpha16)


def _to_integer_samples(samples: np.ndarray) -> np.ndarray:
    return samples if samples.dtype == np.uint8 else convert_bit_depth(samples, np.uint16)


def decode_image(handle: ImageHandle) -> DecodedImage:
    """Decode the pixels, and apply the color tags and the orientation."""
    colors, alpha = split_alpha(_to_integer_samples(handle.decode()))
    colors, profile = apply_color_tags(colors, handle.info)
    image = _build_image(colors, alpha, handle.orientation)
    image = image._replace(profile=profile, metadata=select_raw_metadata(handle.info))
    dpi = handle.info.get("dpi")
    if dpi and all(1 < value < 65536 for value in dpi):  # Programs write 0 or 1 for "unknown".
        return image._replace(dpi=orient_axes((float(dpi[0]), float(dpi[1])), handle.orientation))
    return image


def _convert_array(pixels: np.ndarray) -> DecodedImage:
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] not in (1, 3, 4):
        raise WigsegError(f"image must have the shape (H, W, 3), (H, W, 4) or (H, W), not {pixels.shape}")
    if pixels.dtype.kind != "f" and pixels.dtype not in (np.uint8, np.uint16):
        raise WigsegError(f"image must be uint8, uint16, or floats from 0 to 1, not {pixels.dtype}")
    try:
        samples = np.require(_to_integer_samples(np.atleast_3d(pixels)), requirements=["C", "W"])
    except ValueError as error:
        raise WigsegError(f"image is invalid: {error}") from error
    return _build_image(*split_alpha(samples))


def read_image(source: ImageSource, name: str | None = None, max_pixels: int = MAX_PIXELS) -> DecodedImage:
    """Raises `WigsegError` if `source` is not a readable image.

    Args:
        source: A path, a file's bytes, an open file, a PIL image, or an array (H, W, 3) in RGB order. An
            array may also be gray or RGBA, and contains uint8, uint16, or floats from 0 to 1.
        name: For error messages. The default is the path.
        max_pixels: A larger image is rejected before it is decoded.
    """
    if isinstance(source, DecodedImage):
        return source
    if is_tensor(source):
        return _convert_array(tensor_to_array(source))
    if isinstance(source, np.ndarray):
        return _convert_array(source)
    is_supported = isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)
    if not is_supported and not hasattr(source, "read"):
        raise WigsegError(
            f"image must be a path, bytes, an open file, a PIL image or an array, not {type(source).__name__}"
        )
    with open_image(source, name, max_pixels) as handle:
        return decode_image(handle)


def blend_images(background: np.ndarray, foreground: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Composite two (H, W, 3) of one type with the foreground's `alpha` (H, W). Each is uint8 or uint16."""
    blended = np.empty(foreground.shape, foreground.dtype)
    for strip in iterate_strips(alpha.shape):
        weight = alpha[strip] / np.float32(np.iinfo(alpha.dtype).max)
        if foreground.dtype == np.uint8:
            cv2.blendLinear(foreground[strip], background[strip], weight, 1 - weight, blended[strip])
        else:  # blendLinear has no uint16, and in float32 its epsilon would change opaque pixels.
            weight = cv2.merge([weight] * 3)
            blended[strip] = np.rint(foreground[strip] * weight + background[strip] * (1 - weight))
    return blended


def flatten_alpha(image: DecodedImage) -> np.ndarray:
    """uint8 (H, W, 3): the image on the gray level that contrasts most with it."""
    if image.alpha is None:
        return image.rgb
    histogram = cv2.calcHist([cv2.cvtColor(image.rgb, cv2.COLOR_RGB2GRAY)], [0], image.alpha, [256], [0, 256])
    # The fourth root penalizes zero contrast with some pixels more than slightly less contrast with all.
    gray = max(
        FLATTEN_GRAY_LEVELS, key=lambda level: np.abs(np.arange(256) - level) ** 0.25 @ histogram.ravel()
    )
    return blend_images(np.full_like(image.rgb, gray), image.rgb, image.alpha)


def to_model_input(image: DecodedImage) -> np.ndarray:
    """uint8 sRGB (H, W, 3), without transparency."""
    srgb = convert_to_srgb8(image.to_full_depth().rgb, image.profile)
    return flatten_alpha(image if srgb is None else DecodedImage(srgb, image.alpha))


def to_rendered_image(image: DecodedImage) -> RenderedImage:
    colors, profile = image.rgb, image.profile
    if is_gray_profile(profile):  # A file with a gray profile must have one color channel.
        is_gray = (colors == colors[..., :1]).all()
        colors, profile = (colors[..., 0], profile) if is_gray else (colors, to_rgb_profile(profile))
    return RenderedImage(join_alpha(colors, image.alpha), profile, image.dpi)


def write_png(path: StrPath, pixels: np.ndarray) -> None:
    write_bytes(path, encode_png(pixels))
