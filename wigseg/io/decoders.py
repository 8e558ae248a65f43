"""From an image file to its samples and tags, before orientation and color management.

libvips decodes PNG and TIFF: it is faster than Pillow, and supports their 16-bit and planar forms. `jpeg` and
`heif` decode JPEG, HEIC and AVIF. Pillow decodes the other types.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyvips
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import PREFIXES as TIFF_SIGNATURES
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from wigseg.errors import WigsegError, is_out_of_memory, require_package
from wigseg.io.color import convert_cmyk_to_srgb
from wigseg.io.credits import PNG_KEYWORDS, select_credit_tags
from wigseg.io.files import StrPath
from wigseg.io.heif_container import parse_items
from wigseg.io.jpeg import decode_jpeg
from wigseg.io.metadata import read_exif_info, read_png_info
from wigseg.io.vips_arrays import copy_to_array

ImageFile = StrPath | bytes | bytearray | memoryview | BinaryIO | Image.Image

MAX_PIXELS = 500_000_000
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".jpf", ".jpx"),
}
# Most of these are TIFF files whose first image is only a preview.
RAW_SUFFIXES = {
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".raf", ".orf", ".rw2", ".pef"),
    *(".srw", ".3fr", ".fff", ".iiq", ".x3f", ".rwl"),
}
_RAW_FILE_MESSAGE = "it is a camera's raw file. Export it as JPEG or TIFF first."
_PILLOW_FORMATS = ("WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "TIFF")
_JPEG_SIGNATURE, _PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG"
_HEIF_BRANDS = {
    *(b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"),
    *(b"mif1", b"mif2", b"msf1", b"miaf", b"avif", b"avis"),
}
_JPEG2000_SIZE_MARKER = b"\xff\x4f\xff\x51"
_PILLOW_TIFF_PHOTOMETRICS = (6, 8)  # YCbCr and Lab, which libvips decodes incorrectly.
_PNG_CREDIT_FIELD = re.compile(rf"png-comment-\d+-({'|'.join(PNG_KEYWORDS)})")
_VIPS_FIELDS = {
    "icc-profile-data": "icc_profile",
    "exif-data": "exif",
    "xmp-data": "xmp",
    "iptc-data": "iptc",
}


class ImageTooLargeError(WigsegError):
    """An image has more pixels than the limit."""


class ImageHandle(NamedTuple):
    """An image whose header has been read, and whose pixels are not yet decoded."""

    shape: tuple[int, int]  # (H, W) as stored.
    orientation: int  # As in EXIF.
    info: dict[Any, Any]  # Under Pillow's names, such as 'icc_profile' and 'dpi', and 'cicp'.
    # Returns (H, W, C) as gray, gray and alpha, RGB or RGBA, in the file's sample type.
    decode: Callable[[], np.ndarray]
    is_lossy: bool = False
    coded_shape: tuple[int, int] | None = None  # The decoded shape, if `shape` is a crop of it.


def _decode_with_pillow(image: Image.Image) -> np.ndarray:
    if image.mode == "CMYK":
        return convert_cmyk_to_srgb(image, image.info.get("icc_profile"))
    if not image.mode.startswith(("I", "F")):  # High bit depth gray, which `convert` would clip.
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    samples = np.atleast_3d(np.array(image))
    return samples.astype(samples.dtype.newbyteorder("="), copy=False)


def _wrap_pillow_image(image: Image.Image) -> ImageHandle:
    info = read_exif_info(image) | image.info
    is_lossy = image.format in ("JPEG", "MPO", "AVIF", "HEIF")
    orientation = 1 if image.format == "TIFF" else info["exif_orientation"]  # Pillow rotates a TIFF itself.
    return ImageHandle(image.size[::-1], orientation, info, lambda: _decode_with_pillow(image), is_lossy)


def _open_with_pillow(file: BinaryIO, content: bytes) -> ImageHandle:
    """Pillow reduces 16-bit color to 8 bits, so FFmpeg decodes such a PPM or JPEG 2000 file."""
    image: Any = Image.open(file, formats=_PILLOW_FORMATS)
    handle = _wrap_pillow_image(image)
    if not content or image.mode not in ("RGB", "RGBA"):
        return handle
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] > 255:
        codec_name = "ppm"
    elif image.format == "JPEG2000" and content[content.find(_JPEG2000_SIZE_MARKER) + 42] & 127 >= 8:
        codec_name = "jpeg2000"
    else:
        return handle
    require_package("av", "A 16-bit image of this format")
    from wigseg.io.heif import decode_frame  # Importing PyAV would slow every command's start.

    pixel_format = "rgb48le" if image.mode == "RGB" else "rgba64le"
    return handle._replace(
        decode=lambda: decode_frame(codec_name, content, handle.shape).to_ndarray(format=pixel_format)
    )


def _decode_with_vips(image: pyvips.Image, profile: bytes | None, alpha_index: int | None) -> np.ndarray:
    """`alpha_index` is the index of alpha among the channels that follow the colors."""
    samples, is_cmyk = copy_to_array(image), image.interpretation == "cmyk"
    color_count = 4 if is_cmyk else 3 if image.bands >= 3 else 1
    alpha_channels = [] if alpha_index is None else range(image.bands)[color_count + alpha_index :][:1]
    channels = [*range(color_count), *alpha_channels]
    samples = samples if len(channels) == image.bands else samples.take(channels, axis=2)
    if not is_cmyk:
        return samples
    cmyk, alpha = np.split((samples >> 8 * (samples.itemsize - 1)).astype(np.uint8), [4], axis=2)
    cmyk_image = Image.frombytes("CMYK", (image.width, image.height), cmyk.tobytes())
    return np.dstack([convert_cmyk_to_srgb(cmyk_image, profile), alpha])


def _read_tiff_tags(file: BinaryIO) -> ImageFileDirectory_v2:
    header = file.read(16)
    tags = ImageFileDirectory_v2(header if b"+" in header[:4] else header[:8])  # "+" marks BigTIFF.
    file.seek(tags.next)
    tags.load(file)
    if Tag.DNGVersion in tags:
        raise ValueError(_RAW_FILE_MESSAGE)
    return tags


def _open_with_vips(
    loader: str,
    source: pyvips.Source,
    extra_info: dict[str, Any],
    alpha_index: int | None = 0,
    **options: Any,
) -> tuple[ImageHandle, pyvips.Image]:
    """`extra_info` has the tags that libvips does not expose. The loader is named, never guessed."""
    image = pyvips.Operation.call(loader, source, access="sequential", fail_on="error", **options)
    fields = image.get_fields()
    info = {key: image.get(field) for field, key in _VIPS_FIELDS.items() if field in fields} | extra_info
    info |= {
        field.split("-", 3)[3]: image.get(field) for field in fields if _PNG_CREDIT_FIELD.fullmatch(field)
    }
    if "resolution-unit" in fields and loader != "pngload_source":
        info["dpi"] = [round(25.4 * per_mm, 2) for per_mm in (image.xres, image.yres)]
    info = read_exif_info(info) | info
    orientation = info["exif_orientation"]
    if "exif-ifd0-Orientation" in fields or loader == "tiffload_source":
        orientation = image.get("orientation")

    def decode(_source: pyvips.Source = source) -> np.ndarray:  # Keeps the file's bytes alive for libvips.
        return _decode_with_vips(image, info.get("icc_profile"), alpha_index)

    return ImageHandle((image.height, image.width), orientation, info, decode), image


def _open_jpeg(source: pyvips.Source, content: bytes) -> ImageHandle:
    handle, image = _open_with_vips("jpegload_source", source, {})

    def decode() -> np.ndarray:
        samples = decode_jpeg(content, image.bands)
        return handle.decode() if samples is None else samples

    return handle._replace(decode=decode, is_lossy=True)


def _open_heif(content: bytes) -> ImageHandle | None:
    if (parsed := parse_items(content)) is None:
        return None
    require_package("av", "HEIC or AVIF")
    from wigseg.io.heif import HeifImage  # Importing PyAV would slow every command's start.

    image = HeifImage(*parsed)
    image.info |= read_exif_info(image.info)
    return ImageHandle(image.shape, image.orientation, image.info, image.decode, True, image.coded_shape)


def _open_by_signature(file: BinaryIO, source: pyvips.Source, content: bytes = b"") -> ImageHandle:
    """The arguments refer to one file. `content` is empty if only the header is needed."""
    signature = file.read(12)
    file.seek(0)
    if signature.startswith(_JPEG_SIGNATURE):
        return _open_jpeg(source, content)
    if signature.startswith(_PNG_SIGNATURE):
        return _open_with_vips("pngload_source", source, read_png_info(file))[0]
    if signature[:4] in TIFF_SIGNATURES:
        tags = _read_tiff_tags(file)
        if tags.get(Tag.PhotometricInterpretation) not in _PILLOW_TIFF_PHOTOMETRICS:
            # Photoshop saves a selection as an extra sample of type 0, which libvips would treat as alpha.
            sample_types = tags.get(Tag.ExtraSamples, [2])
            alpha_index = next((index for index, sample_type in enumerate(sample_types) if sample_type), None)
            info = {"credit_tags": select_credit_tags(tags)}
            # Without `unlimited`, a strip may have only 20 MB.
            return _open_with_vips("tiffload_source", source, info, alpha_index, unlimited=True)[0]
    is_heif = signature[4:8] == b"ftyp" and signature[8:] in _HEIF_BRANDS
    if is_heif and (handle := _open_heif(content or file.read())):
        return handle
    return _open_with_pillow(file, content)


def _open_source(source: ImageFile, header_only: bool) -> ImageHandle:
    if isinstance(source, Image.Image):
        source.load()  # Also reads the chunks that follow a PNG's pixel data.
        return _wrap_pillow_image(source)
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            if header_only:
                return _open_by_signature(file, pyvips.Source.new_from_file(os.fsencode(source)))
            source = file.read()
    if not isinstance(source, bytes | bytearray | memoryview):
        with suppress(AttributeError, OSError):  # Like Pillow, read a seekable file from its start.
            source.seek(0)
        if isinstance(source.read(0), str):
            raise ValueError("it is open in text mode. Open it with mode='rb'.")
        source = source.read()
    content = bytes(source)
    return _open_by_signature(BytesIO(content), pyvips.Source.new_from_memory(content), content)


def get_source_name(source: object) -> str:
    """The name of an image in error messages."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else "The image"


@contextmanager
def open_image(
    source: ImageFile, name: str | None = None, max_pixels: int = MAX_PIXELS, header_only: bool = False
) -> Iterator[ImageHandle]:
    """Open an image. Errors, including those from decoding in the `with` block, become `WigsegError`.

    Args:
        header_only: Read only as much of the file as the size and the orientation require.
    """
    name = name or get_source_name(source)
    try:
        if os.path.splitext(name)[1].lower() in RAW_SUFFIXES:
            raise ValueError(_RAW_FILE_MESSAGE)
        handle = _open_source(source, header_only)
        height, width = handle.coded_shape or handle.shape
        if height * width > max_pixels:
            raise ImageTooLargeError(
                f"{name}: larger than the limit of {max_pixels / 10**6:g} megapixels ({width}×{height})"
            )
        if not all(handle.shape):
            raise ValueError("it has no pixels")
        yield handle
    except WigsegError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(
            f"{name}: exceeds Pillow's pixel limit for its file type. Save it as JPEG, PNG or TIFF."
        ) from error
    except UnidentifiedImageError as error:
        raise WigsegError(
            f"{name}: corrupt, or not a JPEG, PNG, WebP, TIFF, HEIC, AVIF, JPEG 2000, BMP, GIF or PPM image"
        ) from error
    except Exception as error:  # Decoders raise many exception types for corrupt data.
        if is_out_of_memory(error):
            raise
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, pyvips.Error):
            cause = "it is corrupt or truncated"
        raise WigsegError(f"{name}: cannot be read: {cause}") from error
