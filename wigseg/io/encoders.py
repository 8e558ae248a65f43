"""Image encoding. The only metadata that is written is the ICC profile, the DPI and any `Credits`."""

import struct
import zlib
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from PIL import Image
from PIL.ExifTags import Base as Tag

from wigseg.errors import WigsegError
from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.color import to_rgb_profile
from wigseg.io.credits import Credits

Dpi = tuple[float, float]  # Horizontal and vertical.

DEFAULT_QUALITY = 95
_MAX_EDGE_LENGTH = {"webp": 16383, "jpeg": 65500}
_STRIP_BYTES = 2**19
_MAX_JPEG_XMP_BYTES = 65000  # It must fit in one segment. EXIF is always shorter.
_NO_CREDITS = Credits()


def _pack_png_chunk(chunk_type: bytes, content: bytes) -> bytes:
    return (
        struct.pack(">I", len(content))
        + chunk_type
        + content
        + struct.pack(">I", isal_zlib.crc32(chunk_type + content))
    )


def encode_png(
    pixels: np.ndarray, profile: bytes | None = None, dpi: Dpi | None = None, credits: Credits = _NO_CREDITS
) -> bytes:
    """uint8 or uint16 (H, W), or (H, W, C) as gray and alpha, RGB or RGBA.

    Pillow would take as long for a large cut-out as the model does. ISA-L's deflate, on the differences
    between rows, is ten times as fast as Pillow's fastest setting, and gives files of about that size.
    """
    height, width, channel_count = np.atleast_3d(pixels).shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    header = struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, color_type)
    chunks = [b"\x89PNG\r\n\x1a\n", _pack_png_chunk(b"IHDR", header)]
    if profile:
        chunks.append(_pack_png_chunk(b"iCCP", b"ICC Profile\0\0" + zlib.compress(profile)))
    if dpi:
        chunks.append(
            _pack_png_chunk(b"pHYs", struct.pack(">IIB", *(round(dots / 0.0254) for dots in dpi), 1))
        )
    if any(credits):
        chunks.append(_pack_png_chunk(b"eXIf", credits.to_exif().tobytes().removeprefix(b"Exif\0\0")))
        chunks.append(_pack_png_chunk(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + credits.to_xmp()))
    rows = pixels.reshape(height, -1)
    if pixels.dtype == np.uint16:
        rows = rows.astype(">u2", order="C").view(np.uint8)
    strip_height = max(_STRIP_BYTES // rows.shape[1], 1)
    deflate = isal_zlib.compressobj(1)
    for top in range(0, height, strip_height):
        strip = rows[top : top + strip_height]
        scanlines = np.empty((len(strip), 1 + rows.shape[1]), np.uint8)
        scanlines[:, 0] = 2  # PNG's filter "up".
        scanlines[0, 1:] = strip[0] - rows[top - 1] if top else strip[0]
        np.subtract(strip[1:], strip[:-1], out=scanlines[1:, 1:])
        if compressed := deflate.compress(scanlines.data):
            chunks.append(_pack_png_chunk(b"IDAT", compressed))
    return b"".join([*chunks, _pack_png_chunk(b"IDAT", deflate.flush()), _pack_png_chunk(b"IEND", b"")])


def _encode_tiff16(
    pixels: np.ndarray, profile: bytes | None, dpi: Dpi | None, tags: dict[int, bytes]
) -> bytes:
    """uint16 (H, W), or (H, W, C). Pillow has no 16-bit color, and libvips' writer hangs after a fork."""
    import tifffile  # Only 16-bit images need it, and it would slow every command's start.

    channel_count, encoded = np.atleast_3d(pixels).shape[2], BytesIO()
    tifffile.imwrite(
        encoded,
        pixels,
        photometric="rgb" if channel_count >= 3 else "minisblack",
        planarconfig="contig" if channel_count > 1 else None,
        extrasamples=["unassalpha"] if channel_count in (2, 4) else None,
        compression="zlib",
        compressionargs={"level": 1},
        predictor=True,
        iccprofile=profile,
        resolution=dpi,
        metadata=None,
        description=tags.get(Tag.ImageDescription),
        extratags=[
            (tag, "B" if tag == Tag.XMLPacket else "s", len(value), value, True)
            for tag, value in tags.items()
            if tag != Tag.ImageDescription
        ],
        software=False,
    )
    return encoded.getvalue()


class RenderedImage(NamedTuple):
    """An output image, ready to be encoded."""

    pixels: np.ndarray  # uint8 or uint16 (H, W), or (H, W, C) as gray and alpha, RGB or RGBA.
    profile: bytes | None = None
    dpi: Dpi | None = None
    credits: Credits = _NO_CREDITS
    # These are not written to the file.
    warning: str | None = None  # How the image differs from the request.
    confidence: float | None = None  # Of the mask, from 0 to 1.
    source_box: tuple[float, ...] | None = None  # The input's (left, top, right, bottom) in these pixels.

    def to_pillow(self) -> Image.Image:
        """With 8 bits per channel: Pillow has no 16-bit color."""
        image = Image.fromarray(convert_bit_depth(self.pixels, np.uint8))
        image.info = {
            key: value for key, value in (("icc_profile", self.profile), ("dpi", self.dpi)) if value
        }
        if self.confidence is not None:
            image.info["confidence"] = self.confidence
        if any(self.credits):
            image.info.update(exif=self.credits.to_exif().tobytes(), xmp=self.credits.to_xmp())
        return image

    def encode(self, file_type: str = "png", quality: int = DEFAULT_QUALITY) -> bytes:
        """As a file of the type 'png', 'webp', 'jpeg' or 'tiff'. PNG and TIFF keep 16 bits."""
        pixels, profile, dpi, credits = self.pixels, self.profile, self.dpi, self.credits
        if file_type == "png":
            return encode_png(pixels, profile, dpi, credits)
        exif, xmp = credits.to_exif(), credits.to_xmp()
        tiff_tags = {**exif, Tag.XMLPacket: xmp} if xmp else {}
        if file_type == "tiff" and pixels.dtype == np.uint16:
            return _encode_tiff16(pixels, profile, dpi, tiff_tags)
        image = Image.fromarray(convert_bit_depth(pixels, np.uint8))
        if max(image.size) > _MAX_EDGE_LENGTH.get(file_type, 2**31):
            raise WigsegError(
                f"The image is {image.width}×{image.height}, but the file type {file_type} allows at most "
                f"{_MAX_EDGE_LENGTH[file_type]} pixels per edge. Use PNG or TIFF."
            )
        options: dict[str, Any] = {"icc_profile": profile} | ({"dpi": dpi} if dpi else {})
        if file_type == "jpeg":
            if image.has_transparency_data:
                raise WigsegError("JPEG has no alpha channel. Set a background, or use PNG, WebP or TIFF.")
            if len(xmp) > _MAX_JPEG_XMP_BYTES:
                raise WigsegError(
                    f"The metadata has {len(xmp)} bytes, but JPEG allows at most {_MAX_JPEG_XMP_BYTES}. "
                    "Use PNG, WebP or TIFF."
                )
            options |= {"quality": quality, "subsampling": 0}
        elif file_type == "tiff":
            options |= {"compression": "tiff_lzw", "tiffinfo": {Tag.Predictor: 2} | tiff_tags}
        else:
            # Alpha is always lossless, and so is a mask.
            options |= {"quality": quality, "method": 1, "lossless": quality == 100 or pixels.ndim == 2}
            options["icc_profile"] = to_rgb_profile(profile)  # WebP is always RGB.
            if dpi:  # WebP stores the DPI only in EXIF.
                exif.update({Tag.XResolution: dpi[0], Tag.YResolution: dpi[1], Tag.ResolutionUnit: 2})
        if exif and file_type != "tiff":
            options |= {"exif": exif, "xmp": xmp}
        encoded = BytesIO()
        image.save(encoded, file_type, **options)
        return encoded.getvalue()
