import struct
from contextlib import suppress
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.image_helpers import (
    encode_heic,
    encode_hevc_item,
    encode_image,
    pack_box,
    pack_heic,
    pack_nclx,
    pack_size,
)
from wigseg import WigsegError
from wigseg.io.color import ADOBE_RGB_PROFILE
from wigseg.io.decoders import ImageTooLargeError
from wigseg.io.images import read_header, read_image

RGB = np.random.default_rng(0).integers(0, 256, (128, 192, 3), np.uint8)
TILE = RGB[:64, :96]
ALPHA_TYPE = pack_box(b"auxC", bytes(4), b"urn:mpeg:hevc:2015:auxid:1\0")


def compute_max_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).max()


def pack_crop(width, height, x, y):
    return pack_box(b"clap", struct.pack(">8i", width, 1, height, 1, x, 1, y, 1))


@pytest.fixture(scope="module")
def tile_items():
    return [encode_hevc_item(RGB[top:, left:][:64, :64]) for top in (0, 64) for left in (0, 64, 128)]


def pack_grid(tile_items, *properties):
    grid = (b"grid", struct.pack(">2xBBHH", 1, 2, 180, 120), [pack_size(120, 180), *properties])
    return pack_heic([grid, *tile_items], [(b"dimg", 1, *range(2, 2 + len(tile_items)))])


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("mirror_axis", [None, 0, 1])
def test_read_image_heic_grid_is_rotated_then_mirrored(tile_items, quarter_turns, mirror_axis):
    properties, expected = (
        [pack_box(b"irot", bytes([quarter_turns]))],
        np.rot90(RGB[:120, :180], quarter_turns),
    )
    if mirror_axis is not None:
        properties.append(pack_box(b"imir", bytes([mirror_axis])))
        expected = np.flip(expected, mirror_axis)
    content = pack_grid(tile_items, *properties)
    assert compute_max_error(read_image(content).rgb, expected) <= 2
    assert read_header(content).shape == expected.shape[:2]


def test_read_image_heic_crop_applies_in_property_order(tile_items):
    crop, rotation = pack_crop(40, 60, 10, -20), pack_box(b"irot", b"\1")
    cropped_first = read_image(pack_grid(tile_items, crop, rotation)).rgb
    assert compute_max_error(cropped_first, np.rot90(RGB[10:70, 80:120])) <= 2
    rotated_first = read_image(pack_grid(tile_items, rotation, crop)).rgb
    assert compute_max_error(rotated_first, np.rot90(RGB[:120, :180])[40:100, 50:90]) <= 2
    with pytest.raises(ImageTooLargeError):
        read_image(pack_grid(tile_items, crop), max_pixels=10_000)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_avif_with_alpha_matches_libavif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(
        np.dstack([TILE, TILE[..., 0] | 1]), "AVIF", exif=exif, subsampling="4:4:4", speed=10
    )
    image, expected = read_image(content), np.asarray(ImageOps.exif_transpose(Image.open(BytesIO(content))))
    assert np.array_equal(image.alpha, expected[..., 3])
    assert compute_max_error(image.rgb, expected[..., :3] * (expected[..., 3:] > 0)) <= 1


def test_read_image_premultiplied_avif_has_straight_colors():
    rgba = np.full((64, 64, 4), (200, 100, 40, 128), np.uint8)
    image = read_image(encode_image(rgba, "AVIF", alpha_premultiplied=True, quality=100, speed=10))
    assert compute_max_error(np.dstack([image.rgb, image.alpha]), rgba) <= 3


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le", "yuv422p10le", "yuv444p10le"])
@pytest.mark.parametrize("is_full_range", [True, False])
@pytest.mark.parametrize("color", [(220, 60, 40), (255, 255, 255), (0, 0, 0)])
def test_read_image_heic_pixel_formats_keep_color(pixel_format, is_full_range, color):
    rgb = np.full((64, 64, 3), color, np.uint8)
    # A limited-range flag in the container is wrong in Sony's files, so the bitstream's flag counts.
    nclx = pack_nclx(1, 13, is_full_range=False)
    image = read_image(encode_heic(rgb, nclx, pixel_format=pixel_format, is_full_range=is_full_range))
    assert compute_max_error(image.rgb, rgb) <= 2
    assert (image.rgb16 is not None) == ("10" in pixel_format)


def test_read_image_heic_reads_alpha_profile_and_dpi_but_not_exif_orientation():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x011A: 300, 0x011B: 300})
    color, alpha = encode_hevc_item(TILE), encode_hevc_item(TILE[..., 0] | 1, "gray")
    color[2].append(pack_box(b"colr", b"prof", ADOBE_RGB_PROFILE))
    alpha[2].append(ALPHA_TYPE)
    items = [color, alpha, (b"Exif", b"\0\0\0\6" + exif.tobytes(), [])]
    image = read_image(pack_heic(items, [(b"auxl", 2, 1), (b"cdsc", 3, 1)]))
    assert np.array_equal(image.alpha, TILE[..., 0] | 1) and compute_max_error(image.rgb, TILE) <= 2
    assert (image.profile, image.dpi) == (ADOBE_RGB_PROFILE, (300, 300))


@pytest.mark.parametrize("item_type", [b"\xff\xfe\xfd\xfc", b"uri ", b"mime", b"Exif", b"hvc1"])
def test_read_image_heic_ignores_unknown_metadata_and_auxiliary_items(tile_items, item_type):
    item = (item_type, b"\x80 invalid", [pack_box(b"auxC", bytes(4), b"urn:mpeg:hevc:2015:auxid:2\0")])
    image = read_image(pack_heic([tile_items[0], item], [(b"cdsc", 2, 1), (b"auxl", 2, 1)]))
    assert image.alpha is None and compute_max_error(image.rgb, RGB[:64, :64]) <= 2


def test_read_image_incomplete_heic_raises(tile_items):
    item_type, data, properties = tile_items[5]
    truncated_tile = (item_type, data[: len(data) // 2], properties)
    for content in (
        pack_grid(tile_items)[:-50],
        pack_grid(tile_items[:5]),
        pack_grid([*tile_items[:5], truncated_tile]),
    ):
        with pytest.raises(WigsegError, match="cannot be read"):
            read_image(content)


def test_read_image_corrupt_heic_boxes_raise_only_wigseg_errors(tile_items):
    content, rng = pack_grid(tile_items, pack_crop(40, 60, 0, 0)), np.random.default_rng(0)
    for position in rng.integers(content.rindex(b"meta"), len(content), 100):
        with suppress(WigsegError):
            read_image(content[:position] + rng.bytes(1) + content[position + 1 :])
