from io import BytesIO

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.image_helpers import encode_image, insert_png_chunk
from wigseg import WigsegError
from wigseg.io.images import read_header, read_image

RGB = cv2.resize(np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8), (800, 600))
JPEG_OPTIONS = [
    {"quality": 60},
    {"quality": 98, "subsampling": 0},
    {"quality": 90, "optimize": True},
    {"quality": 90, "progressive": True},
    {"quality": 90, "restart_marker_rows": 1},
]


def zero_fill(content, position):
    return content[:position] + bytes(2048) + content[position + 2048 :]


def insert_before(content, marker, extra_bytes):
    position = content.rindex(marker)
    return content[:position] + extra_bytes + content[position:]


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_read_image_jpeg_with_overwritten_scan_data_raises(options):
    content, rng = encode_image(RGB, "JPEG", **options), np.random.default_rng(0)
    # The refinement scans of a progressive file come last. Zeros there can form a valid stream.
    for fraction in np.linspace(0.2, 0.5 if "progressive" in options else 0.8, 13):
        corrupt = zero_fill(content, int(fraction * len(content)))
        randomized = corrupt.replace(bytes(2048), rng.bytes(2048))
        for variant in (corrupt, insert_before(corrupt, b"\xff\xdb", b"extra"), randomized):
            with pytest.raises(WigsegError, match="corrupt"):
                read_image(variant)


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@pytest.mark.parametrize("marker", [b"\xff\xdb", b"\xff\xda", b"\xff\xd9"])
@pytest.mark.parametrize("extra_bytes", [b"\1\2\3", bytes(range(100)), bytes(5000)], ids=len)
def test_read_image_jpeg_with_extra_bytes_before_marker_is_unchanged(options, marker, extra_bytes):
    content = encode_image(RGB[:200, :200], "JPEG", **options)
    assert np.array_equal(
        read_image(insert_before(content, marker, extra_bytes)).rgb, read_image(content).rgb
    )


def test_read_image_jpeg_with_harmless_header_defects_is_unchanged(capfd):
    content = encode_image(RGB, "JPEG")
    variants = [
        content.replace(b"JFIF\0\1", b"JFIF\0\7"),
        content.replace(b"\x11\x00\x3f\x00", b"\x11\x00\x00\x00", 1),  # The spectral selection.
        content + b"trailer" + content,
    ]
    for variant in variants:
        assert variant != content and np.array_equal(read_image(variant).rgb, read_image(content).rgb)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("sampling_factor", [0x411111, 0x121111, 0x421111])
def test_read_image_jpeg_with_rare_subsampling_matches_pillow(sampling_factor):
    content = cv2.imencode(".jpg", RGB, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling_factor])[1].tobytes()
    assert np.array_equal(read_image(content).rgb, Image.open(BytesIO(content)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "exif", [b"", b"II", b"not a TIFF header", b"MM\0*\xff\xff\xff\xff", b"II*\0\x08\0\0\0\xff\xff\x12\x01"]
)
def test_read_image_malformed_exif_is_ignored(tmp_path, exif):
    rgb, path = RGB[:20, :30], tmp_path / "image"
    png = encode_image(rgb, "PNG")
    webp = encode_image(rgb, "WEBP", lossless=True, exif=exif)
    for content in (insert_png_chunk(png, b"eXIf", exif), insert_png_chunk(png, b"eXIf", exif, -12), webp):
        path.write_bytes(content)
        assert np.array_equal(read_image(path).rgb, rgb) and read_header(path).shape == (20, 30)
        assert np.array_equal(read_image(Image.open(path)).rgb, rgb)
    assert read_image(encode_image(rgb, "JPEG", exif=b"Exif\0\0" + exif)).rgb.shape == rgb.shape


def test_read_header_png_with_exif_after_pixels_is_oriented(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / "image.png"
    path.write_bytes(insert_png_chunk(encode_image(RGB[:20, :30], "PNG"), b"eXIf", exif.tobytes()[6:], -12))
    assert read_header(path) == ((30, 20), 6)
