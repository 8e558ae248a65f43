"""EXIF tags and PNG chunks, for `ImageHandle.info`. Malformed metadata is ignored, as viewers do."""

import struct
import warnings
from contextlib import suppress
from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import IFD, Interop
from PIL.ExifTags import Base as Tag
from PIL.PngImagePlugin import ChunkStream

from wigseg.io.color import Cicp
from wigseg.io.credits import select_credit_tags

_PARSE_ERRORS = (SyntaxError, struct.error, OSError, KeyError, TypeError, ValueError, OverflowError)
_PNG_CHUNK_TYPES = (b"cICP", b"sRGB", b"gAMA", b"cHRM", b"pHYs", b"eXIf")
_EXIF_SRGB, _EXIF_ADOBE_RGB = 1, 2  # Values of ColorSpace. The second is not standard, but cameras write it.


def read_exif_info(source: Image.Image | dict[str, Any]) -> dict[str, Any]:
    """'exif_orientation', and 'credit_tags', 'dpi' and 'is_adobe_rgb' where known.

    Args:
        source: An image, or the raw 'exif' and 'xmp'. XMP gives the orientation if EXIF has none.
    """
    if isinstance(source, dict):
        image = Image.Image()
        image.info.update(source.items())
        source = image
    info: dict[str, Any] = {"exif_orientation": 1}
    with warnings.catch_warnings(), suppress(*_PARSE_ERRORS):
        warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")
        exif = source.getexif()
        if exif.get(Tag.Orientation) in range(1, 9):
            info["exif_orientation"] = int(exif[Tag.Orientation])
        with suppress(*_PARSE_ERRORS):
            info["credit_tags"] = select_credit_tags(exif)
        with suppress(*_PARSE_ERRORS):
            scale = {2: 1, 3: 2.54}[exif.get(Tag.ResolutionUnit, 2)]
            info["dpi"] = [float(exif[tag]) * scale for tag in (Tag.XResolution, Tag.YResolution)]
        # An editor that converts to sRGB sets ColorSpace, and may leave the interoperability index.
        color_space = exif.get_ifd(IFD.Exif).get(Tag.ColorSpace)
        info["is_adobe_rgb"] = color_space == _EXIF_ADOBE_RGB or (
            color_space != _EXIF_SRGB and exif.get_ifd(IFD.Interop).get(Interop.InteropIndex) == "R03"
        )
    return info


def _read_png_chunks(file: BinaryIO) -> dict[bytes, bytes]:
    """`Image.open` is no substitute: it skips cICP, rejects long text, and decodes to reach a late eXIf."""
    chunks: dict[bytes, bytes] = {}
    stream = ChunkStream(file)
    file.seek(8)
    with suppress(SyntaxError, struct.error):  # The decoder reports a truncated file.
        while (header := stream.read())[0] != b"IEND":
            chunk_type, offset, length = header
            if chunk_type in _PNG_CHUNK_TYPES:
                with suppress(SyntaxError):
                    stream.crc(chunk_type, content := file.read(length))
                    chunks.setdefault(chunk_type, content)
            file.seek(offset + length + 4)
    return chunks


def read_png_info(file: BinaryIO) -> dict[str, Any]:
    """The chunks that libvips does not expose."""
    chunks = _read_png_chunks(file)
    info: dict[str, Any] = {}
    if len(cicp := chunks.get(b"cICP", b"")) == 4:  # It overrides iCCP.
        info |= {"cicp": Cicp(*cicp[:2]), "is_limited_range": not cicp[3], "icc_profile": None}
    if b"sRGB" in chunks:
        info["srgb"] = True
    if len(gamma := chunks.get(b"gAMA", b"")) == 4:
        info["gamma"] = int.from_bytes(gamma) / 100_000
    if len(chromaticity := chunks.get(b"cHRM", b"")) == 32:
        info["chromaticity"] = [value / 100_000 for value in struct.unpack(">8I", chromaticity)]
    if len(density := chunks.get(b"pHYs", b"")) == 9 and density[8] == 1:
        info["dpi"] = [round(0.0254 * per_meter, 2) for per_meter in struct.unpack(">IIx", density)]
    if b"eXIf" in chunks:  # ImageMagick writes it after the pixels.
        info["exif"] = chunks[b"eXIf"]
    return info
