"""The rendering options that the command line, Python and the server share."""

import os
import re
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, cast

from PIL import ImageColor

from wigseg.errors import WigsegError
from wigseg.io.decoders import MAX_PIXELS, ImageTooLargeError
from wigseg.io.encoders import DEFAULT_QUALITY
from wigseg.io.images import DecodedImage, ImageSource, join_alpha, read_image
from wigseg.io.provenance import compute_hash

FORMATS = ("mask", "alpha", "cutout", "overlay")
FILE_TYPES = {"png": "png", "webp": "webp", "jpg": "jpeg", "jpeg": "jpeg", "tif": "tiff", "tiff": "tiff"}
BLUR = "blur"
SHADOWS = ("drop", "original")
KEEP_MODES = ("largest",)
DEFAULT_CANVAS_MARGIN = 0.05
# A hash omits these if they are unset, so that the hashes in existing stamps stay valid.
_OPTIONAL_HASH_FIELDS = ("size", "shadow", "keep", "keep_metadata")

Color = tuple[int, ...]
Background = str | Color | DecodedImage
CropMargin = bool | int | float | str
CanvasSize = int | str | tuple[int, int]


@dataclass(frozen=True)
class RenderOptions:
    """Validated on construction. No file is read, so a server can pass a client's values.

    Args:
        format: 'mask' is the foreground probability, and 'alpha' the alpha channel of the cut-out.
            'cutout' is the object alone, and 'overlay' the image with its object tinted.
        background: For a cut-out: a CSS color, (R, G, B), (R, G, B, A), 'blur', or a `DecodedImage`.
        crop: Crop to the object. True, a margin in pixels, or a fraction of the object's long edge such as
            '5%' or 0.05. With `size`, a fraction is of the canvas's short edge, and the default is 5%.
        file_type: 'png', 'webp', 'jpeg' or 'tiff'.
        quality: From 1 to 100, for JPEG and WebP. WebP is lossless at 100.
        size: Scale and center the object on a canvas: 'WxH', (width, height), or the edge of a square.
        shadow: For a cut-out: 'drop' adds a contact shadow, and 'original' keeps that on a plain backdrop.
        keep: 'largest' removes all objects but the largest.
        keep_metadata: Copy the image's creator, copyright and caption.
    """

    format: str = "cutout"
    background: Background | None = None
    crop: CropMargin | None = None
    file_type: str = "png"
    quality: int = DEFAULT_QUALITY
    size: CanvasSize | None = None
    shadow: str | None = None
    keep: str | None = None
    keep_metadata: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise WigsegError(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        if str(self.file_type).lower() not in FILE_TYPES:
            raise WigsegError(
                f"The file type must be one of png, webp, jpeg and tiff, not {self.file_type!r}"
            )
        if not isinstance(self.quality, int) or not 1 <= self.quality <= 100:
            raise WigsegError(f"quality must be an integer from 1 to 100, not {self.quality!r}")
        object.__setattr__(self, "file_type", FILE_TYPES[self.file_type.lower()])
        object.__setattr__(self, "background", _parse_background(self.background))
        object.__setattr__(self, "size", _parse_canvas_size(self.size))
        has_default_margin = self.size and (self.crop is None or isinstance(self.crop, bool))
        margin = DEFAULT_CANVAS_MARGIN if has_default_margin else _parse_crop_margin(self.crop)
        object.__setattr__(self, "crop", margin)
        if self.canvas_shape and 2 * (pixel_count := self.compute_margin_pixels(0)) >= min(self.canvas_shape):
            height, width = self.canvas_shape
            raise WigsegError(f"A margin of {pixel_count} pixels leaves no room in size={width}x{height}")
        for name, choices in (("shadow", SHADOWS), ("keep", KEEP_MODES)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise WigsegError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        for name in ("background", "shadow"):
            if getattr(self, name) is not None and self.format != "cutout":
                raise WigsegError(f"{name} requires the format 'cutout', not {self.format!r}")
        if self.file_type == "jpeg" and self.is_transparent:
            raise WigsegError(
                "JPEG has no alpha channel, so a cut-out needs a background, such as white. "
                "Or use PNG, WebP or TIFF."
            )

    def describe_background(self) -> str | Color | None:
        """The background as a value with a stable `repr`. An image becomes its hash."""
        if isinstance(self.background, DecodedImage):
            image = self.background.to_full_depth()
            return compute_hash(join_alpha(image.rgb, image.alpha).tobytes() + (image.profile or b""))
        return self.background

    def compute_hash(self) -> str:
        values = {
            key: value for key, value in vars(self).items() if value or key not in _OPTIONAL_HASH_FIELDS
        }
        return compute_hash(repr(values | {"background": self.describe_background()}).encode())

    def describe_variant(self) -> tuple[Any, ...]:
        """The values that make a different result of one image, and not a new version of the same one."""
        values = self.size, self.shadow, self.keep
        return self.describe_background(), *(values if any(values) else ())

    @property
    def margin(self) -> int | float | None:
        """Pixels as an int, a fraction as a float, or None if the output is the full image."""
        return cast("int | float | None", self.crop)

    @property
    def canvas_shape(self) -> tuple[int, int] | None:
        """`size` as (H, W)."""
        return self.size[::-1] if isinstance(self.size, tuple) else None

    def compute_margin_pixels(self, object_length: int) -> int:
        """The margin in the output, for an object whose long edge is `object_length`."""
        if isinstance(self.margin, float):
            return round(self.margin * min(self.canvas_shape or [object_length]))
        return self.margin or 0

    @property
    def shows_source_background(self) -> bool:
        return self.format == "overlay" or (isinstance(self.background, str) and self.background == BLUR)

    @property
    def is_transparent(self) -> bool:
        """Whether this is a cut-out with no opaque background."""
        if isinstance(self.background, DecodedImage):
            return self.background.alpha is not None
        if isinstance(self.background, tuple):
            return self.background[3] != 255
        return self.format == "cutout" and self.background is None


def _parse_background(value: Background | None) -> Background | None:
    """A color becomes (R, G, B, A), and a fully transparent one None."""
    if value is None or isinstance(value, DecodedImage):
        return value
    if isinstance(value, str) and value.lower() == BLUR:
        return BLUR
    try:
        color = ImageColor.getrgb(value) if isinstance(value, str) else tuple(value)
    except ValueError, TypeError:
        color = ()
    if len(color) not in (3, 4) or not all(channel in range(256) for channel in color):
        raise WigsegError(
            f"background must be a color such as white or '#00ff00', 'blur', or an image, not {value!r}"
        )
    rgba = (*map(int, color), 255)[:4]
    return rgba if rgba[3] else None


def _parse_crop_margin(value: CropMargin | None) -> int | float | None:
    """Pixels as an int, a fraction as a float, or None for no crop."""
    if value is None or isinstance(value, bool):
        return 0 if value else None
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?|\.[0-9]+) ?(%|px)?", str(value).strip())
    if match and (match[2] == "%" or isinstance(value, float) or (not match[2] and 0 < float(match[1]) < 1)):
        return float(match[1]) / (100 if match[2] else 1)
    if match and match[1].isdigit():
        return int(match[1])
    raise WigsegError(
        f"crop must be a margin in pixels, such as 20, or a fraction, such as 5%, not {value!r}"
    )


def _parse_canvas_size(value: CanvasSize | None) -> tuple[int, int] | None:
    """(width, height), or None for no canvas."""
    if value is None:
        return None
    lengths: Any = value if isinstance(value, tuple | list) else (value, value)
    if isinstance(value, str) and (
        match := re.fullmatch(r"([0-9]{1,9})(?: ?[xX×] ?([0-9]{1,9}))?", value.strip())
    ):
        lengths = int(match[1]), int(match[2] or match[1])
    if len(lengths) != 2 or not all(
        isinstance(x, Integral) and x is not True and int(x) > 0 for x in lengths
    ):
        raise WigsegError(f"size must be a width and a height in pixels, such as 2000x2000, not {value!r}")
    width, height = map(int, lengths)
    validate_output_shape((height, width))
    return width, height


def validate_output_shape(shape: tuple[int, int], max_pixels: int = MAX_PIXELS) -> None:
    height, width = shape
    if height * width > max_pixels:
        raise ImageTooLargeError(
            f"The result would be {width}×{height}, above the limit of {max_pixels / 10**6:g} megapixels. "
            "Reduce size, or the margin in crop."
        )


def read_background(value: Background | ImageSource | None) -> Background | None:
    """Read a background image for `RenderOptions`. A color name takes precedence over a file name."""
    if value is None or isinstance(value, tuple | list):  # A `DecodedImage` is a tuple too.
        return value
    if isinstance(value, str):
        try:
            return _parse_background(value)
        except WigsegError:
            if not os.path.isfile(value) and not Path(value).suffix:
                raise
    return read_image(value)
