from io import BytesIO

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from tests.helpers import make_scene, save_image
from tests.image_helpers import render_bytes, render_pixels
from wigseg import WigsegError
from wigseg.io.encoders import RenderedImage
from wigseg.io.images import DecodedImage, read_image
from wigseg.rendering.options import RenderOptions

RGB = make_scene((200, 300))[0]
BOX_MASK = np.pad(np.full((60, 100), 255, np.uint8), ((40, 100), (150, 50)))
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@given(st.integers(1, 300), st.sampled_from([1, 7, 2500]), st.integers(1, 4))
def test_encode_png_any_shape_round_trips_through_pillow(height, width, channel_count):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, channel_count), np.uint8)
    png = RenderedImage(pixels[..., 0] if channel_count == 1 else pixels).encode()
    Image.open(BytesIO(png)).verify()
    assert np.array_equal(np.atleast_3d(Image.open(BytesIO(png))), pixels)


@pytest.mark.parametrize("file_type", ["png", "webp", "jpeg", "tiff"])
def test_render_keeps_dpi_and_profile_and_drops_other_metadata(tmp_path, file_type):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x013B: "secret artist", 0x8825: {1: "N", 18: "secret location"}})
    path = save_image(
        tmp_path / "x.jpg",
        np.rot90(RGB),
        exif=exif,
        icc_profile=SRGB_PROFILE,
        dpi=(240, 300),
        xmp=b"secret",
        comment="secret",
    )
    assert path.read_bytes().count(b"secret") == 4
    for options in (
        RenderOptions("cutout", "white", file_type=file_type),
        RenderOptions("mask", file_type=file_type),
    ):
        content = render_bytes(read_image(path), BOX_MASK, options)
        image = Image.open(BytesIO(content))
        assert image.format == file_type.upper() and image.size == (300, 200) and b"secret" not in content
        assert image.info.get("icc_profile") == (SRGB_PROFILE if options.format == "cutout" else None)
        tags = image.getexif()
        assert (image.info.get("dpi") or (tags[282], tags[283])) == pytest.approx((300, 240), abs=0.02)
        assert read_image(content).dpi == pytest.approx((300, 240), abs=0.02) and not {0x0112, 0x8825} & {
            *tags
        }


@pytest.mark.parametrize("file_type", ["png", "webp", "tiff"])
def test_render_alpha_format_equals_cutout_alpha(file_type):
    image, mask = read_image(np.dstack([RGB, RGB[..., 0]])), cv2.blur(BOX_MASK, (5, 5))
    cutout, alpha = (
        Image.open(BytesIO(render_bytes(image, mask, RenderOptions(name, crop=3, file_type=file_type))))
        for name in ("cutout", "alpha")
    )
    assert np.array_equal(cutout.getchannel("A"), alpha.convert("L"))


@pytest.mark.parametrize(
    ("crop", "rows", "columns"),
    [
        (True, (40, 100), (150, 250)),
        (0, (40, 100), (150, 250)),
        ("7", (33, 107), (143, 257)),
        ("10%", (30, 110), (140, 260)),
        ("0.1", (30, 110), (140, 260)),
        (False, (0, 200), (0, 300)),
    ],
)
def test_render_crop_is_bounding_box_plus_margin(crop, rows, columns):
    image = DecodedImage(np.where(BOX_MASK[..., None], RGB // 4, 255).astype(np.uint8))
    for name in ("mask", "cutout", "overlay"):
        uncropped, cropped = (
            render_pixels(image, BOX_MASK, RenderOptions(name, crop=margin)) for margin in (None, crop)
        )
        assert np.array_equal(cropped, uncropped[slice(*rows), slice(*columns)])
    assert render_pixels(image, 0 * BOX_MASK, RenderOptions(crop=crop)).shape == (200, 300, 4)


@pytest.mark.parametrize("scale", [1, 8])
def test_render_blurred_background_has_no_halo_or_detail(scale):
    mask = cv2.resize(BOX_MASK, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
    stripes = (np.arange(300 * scale) // scale % 2 * 100 + 100)[:, None] * np.array([0, 1, 0])
    image = np.where(mask[..., None], (255, 0, 0), stripes).astype(np.uint8)
    result = render_pixels(DecodedImage(image), mask, RenderOptions(background="blur")).astype(int)
    outside = cv2.dilate(mask, np.ones((3, 3), np.uint8)) == 0
    assert result[outside][:, 0].max() <= 1 and np.abs(result[outside][:, 1] - 150).mean() < 3
    assert (result[cv2.erode(mask, np.ones((3, 3), np.uint8)) > 0] == (255, 0, 0)).all()


def test_render_background_image_keeps_aspect_ratio_and_color():
    background = np.full((100, 450, 3), (0, 0, 255), np.uint8)
    background[:, 150:300] = (200, 30, 30)
    result = render_pixels(
        DecodedImage(RGB), 0 * BOX_MASK, RenderOptions(background=DecodedImage(background))
    )
    assert result.shape == RGB.shape and (result == (200, 30, 30)).all()
    swapped = SRGB_PROFILE.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    result = render_pixels(
        DecodedImage(RGB, profile=swapped), 0 * BOX_MASK, RenderOptions(background=DecodedImage(background))
    )
    assert np.abs(result.astype(int) - (30, 200, 30)).max() <= 1


def test_render_semi_transparent_background_keeps_its_alpha():
    result = render_pixels(DecodedImage(RGB), BOX_MASK, RenderOptions(background=(0, 0, 255, 100)))
    assert (result[0, 0] == (0, 0, 255, 100)).all() and (result[70, 200] == (*RGB[70, 200], 255)).all()


@pytest.mark.parametrize(
    "fields",
    [
        {"format": "matte"},
        {"file_type": "gif"},
        {"file_type": "jpg"},
        {"file_type": "jpg", "background": (0, 0, 0, 9)},
        {"background": __file__},
        {"background": (0, 0, 256)},
        {"background": "red", "format": "mask"},
        {"crop": float("nan")},
        {"crop": "1.5"},
        {"quality": 0},
    ],
)
def test_render_options_invalid_values_raise(fields):
    with pytest.raises(WigsegError):
        RenderOptions(**fields)


def test_encode_webp_above_max_width_raises():
    with pytest.raises(WigsegError, match="16383"):
        RenderedImage(np.zeros((1, 20000), np.uint8)).encode("webp")
