"""Reading masks and predicted probability maps in all common encodings. docs/data.md lists the rules."""

import cv2
import numpy as np

from wigseg.errors import WigsegError
from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.decoders import ImageFile, get_source_name, open_image
from wigseg.io.files import StrPath
from wigseg.io.images import (
    DecodedImage,
    ImageHeader,
    decode_image,
    get_header,
    split_alpha,
    zero_transparent_pixels,
)
from wigseg.io.orientation import apply_exif_orientation, swaps_axes

MASK_THRESHOLD = 128  # A greater value is foreground.
COLOR_TOLERANCE = 24  # The error that lossy formats add to a uniform color.
MAX_CLASS_COUNT = 16  # A mask with more gray levels is a soft mask.
ASPECT_RATIO_TOLERANCE = 0.02
_ARRAY_NAME = "The mask array"  # For error messages, instead of a path.


def _to_uint8(values: np.ndarray, name: StrPath) -> np.ndarray:
    """Wider types often contain 0/1 or 0/255, which are not rescaled."""
    if values.dtype == np.uint8:
        return values
    if values.min() >= 0 and (values.dtype.kind != "f" or values.max() > 1) and values.max() <= 255:
        return np.rint(values).astype(np.uint8)
    try:
        return convert_bit_depth(values, np.uint8)
    except ValueError as error:
        raise WigsegError(f"{name}: {error}") from error


def _erode_region(region: np.ndarray) -> np.ndarray:
    """Removes thin structures, such as another region's antialiased boundary, from a bool (H, W)."""
    return cv2.erode(region.view(np.uint8), np.ones((5, 5), np.uint8)).view(bool)


def _has_mask_in_colors(colors: np.ndarray, alpha: np.ndarray) -> bool:
    """Whether the opaque pixels are neither one uniform color nor the object of a cut-out."""
    opaque = colors[alpha == 255]
    if not len(opaque):
        return False
    sample = opaque[:: len(opaque) // 10_000 + 1].astype(int)
    palette, counts = np.unique(sample, axis=0, return_counts=True)
    first, second = np.argsort(-counts)[[0, min(1, len(palette) - 1)]]
    # Next to black, any other value is a label. Otherwise a small difference is noise.
    tolerance = COLOR_TOLERANCE if palette[first].any() and palette[second].any() else 0
    if len(opaque) > 0.95 * alpha.size:  # Such as a mask with a transparent row or corner.
        return bool(np.ptp(opaque, axis=0).max() > tolerance)
    is_bimodal = counts[first] + counts[second] > 0.9 * len(sample) and counts[second] > 0.001 * len(sample)
    return bool(is_bimodal and np.abs(palette[first] - palette[second]).max() > tolerance)


def _convert_color_mask(rgb: np.ndarray, is_lossy: bool, name: StrPath) -> np.ndarray:
    channels = cv2.split(rgb)
    channel_max = cv2.max(cv2.max(channels[0], channels[1]), channels[2])
    channel_min = cv2.min(cv2.min(channels[0], channels[1]), channels[2])
    if (channel_max - channel_min).max() <= COLOR_TOLERANCE:
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)

    # One color on black, possibly with soft edges: every pixel is a multiple of that color.
    is_bright = channel_max > channel_max.max() // 2
    color = [float(np.median(channel[is_bright])) for channel in channels]
    is_other_color = np.zeros(channel_max.shape, bool)
    for channel, level in zip(channels, color, strict=True):
        expected = cv2.convertScaleAbs(channel_max, alpha=level / max(color))
        is_other_color |= cv2.absdiff(channel, expected) > COLOR_TOLERANCE
    if (_erode_region(is_other_color) if is_lossy else is_other_color).any():
        raise WigsegError(f"{name}: has several colors, so several classes. A mask is one color on black.")
    return cv2.convertScaleAbs(channel_max, alpha=255 / max(color))


def _extract_plane(samples: np.ndarray, is_lossy: bool, name: StrPath) -> np.ndarray:
    """(H, W, C) of any type -> the uint8 (H, W) that contains the mask."""
    colors, alpha = split_alpha(samples)
    if alpha is not None and (alpha := _to_uint8(alpha, name)).min() <= MASK_THRESHOLD:
        if _has_mask_in_colors(_to_uint8(colors, name), alpha):
            raise WigsegError(
                f"{name}: has one mask in its color channels and another in its alpha channel. "
                "Save it as 255 on 0, without transparency."
            )
        return alpha
    if colors.shape[2] == 1:
        return _to_uint8(colors[..., 0], name)
    return _convert_color_mask(_to_uint8(colors, name), is_lossy, name)


def _read_plane(source: ImageFile) -> tuple[np.ndarray, bool]:
    """The uint8 (H, W) as displayed, and whether the file's compression is lossy."""
    with open_image(source) as handle:
        values = _extract_plane(handle.decode(), handle.is_lossy, get_source_name(source))
        return apply_exif_orientation(values, handle.orientation), handle.is_lossy


def _is_class_level(values: np.ndarray, level: int) -> bool:
    region = values == level
    return bool(np.count_nonzero(_erode_region(region)) > 0.2 * np.count_nonzero(region))


def _to_full_range(values: np.ndarray, is_lossy: bool, name: StrPath) -> np.ndarray:
    levels = cv2.calcHist([values], [0], None, [256], [0, 256]).ravel().nonzero()[0]
    if levels[-1] == 0 or (is_lossy and levels[-1] > MASK_THRESHOLD):
        return values
    if not is_lossy and (list(levels) == [1] or (len(levels) == 2 and levels[0] == 0)):
        return cv2.compare(values, np.zeros_like(values), cv2.CMP_GT) if levels[-1] < 255 else values
    if levels[-1] <= MASK_THRESHOLD:
        cause = f"no value is above {MASK_THRESHOLD}"
    elif 2 < len(levels) <= MAX_CLASS_COUNT and any(_is_class_level(values, level) for level in levels[1:-1]):
        cause = "an intermediate gray level fills an area"
    else:
        return values
    level_list = ", ".join(map(str, levels[:8])) + (", …" if len(levels) > 8 else "")
    raise WigsegError(
        f"{name}: seems to contain several classes, because {cause} (values: {level_list}). "
        "Save it as 255 on 0."
    )


def infer_mask_orientation(shape: tuple[int, ...], header: ImageHeader, name: StrPath) -> int:
    """The EXIF orientation that aligns a mask of `shape` with the image of `header`, as displayed."""
    if shape == header.shape:
        return 1
    if shape == header.stored_shape:
        return header.orientation
    raise WigsegError(
        f"{name}: is {shape[1]}×{shape[0]}, but its image is {header.shape[1]}×{header.shape[0]}"
    )


def read_mask(source: ImageFile, header: ImageHeader | None = None) -> np.ndarray:
    """uint8 (H, W) with the foreground at 255 and soft values kept, oriented as in any `header`."""
    name = get_source_name(source)
    mask = _to_full_range(*_read_plane(source), name)
    if header is None:
        return mask
    return apply_exif_orientation(mask, infer_mask_orientation(mask.shape, header, name))


def read_input_mask(source: ImageFile | np.ndarray) -> np.ndarray:
    """Like `read_mask`, for a file or for an array (H, W) or (H, W, C) of a file's samples."""
    if not isinstance(source, np.ndarray):
        return read_mask(source)
    samples = np.ascontiguousarray(np.atleast_3d(source))
    has_valid_shape = source.ndim in (2, 3) and source.size and samples.shape[2] <= 4
    if not has_valid_shape or source.dtype.kind not in "buif":
        raise WigsegError(
            f"mask must be a numeric array of shape (H, W) or (H, W, C), not {source.dtype} {source.shape}"
        )
    if samples.dtype not in (np.uint8, np.uint16, np.float32):  # cv2.split does not take every type.
        samples = _to_uint8(samples, _ARRAY_NAME)
    return _to_full_range(_extract_plane(samples, False, _ARRAY_NAME), False, _ARRAY_NAME)


def read_oriented_input_mask(source: ImageFile, header: ImageHeader) -> np.ndarray:
    """A mask of any size for the image of `header`. One in the stored orientation is rotated with it."""
    mask = read_mask(source)
    aspect_error, transposed_aspect_error = (
        abs(np.log(mask.shape[0] * width / (mask.shape[1] * height)))
        for height, width in (header.shape, header.shape[::-1])
    )
    if not transposed_aspect_error < ASPECT_RATIO_TOLERANCE < aspect_error:
        return mask
    if not swaps_axes(header.orientation):
        raise WigsegError(
            f"{get_source_name(source)}: is {mask.shape[1]}×{mask.shape[0]}, a quarter turn (90°) "
            f"from its {header.shape[1]}×{header.shape[0]} image. Save it in the image's orientation."
        )
    return apply_exif_orientation(mask, header.orientation)


def read_image_and_mask(image_path: StrPath, mask_path: StrPath) -> tuple[DecodedImage, np.ndarray]:
    """An image and its ground truth, which is set to 0 where the image is fully transparent."""
    with open_image(image_path) as handle:
        image = decode_image(handle)
    return image, zero_transparent_pixels(read_mask(mask_path, get_header(handle)), image.alpha)


def read_prediction(path: StrPath) -> np.ndarray:
    """A predicted probability as uint8 (H, W). Unlike `read_mask`, it does not rescale low values."""
    return _read_plane(path)[0]
