from io import BytesIO

import cv2
import numpy as np
import pytest
import pyvips
import requests
import tifffile
from PIL import Image

from tests.helpers import run_cli
from tests.image_helpers import render_bytes, render_pixels
from tests.serve_helpers import BOXES_IMAGE, RedPredictor, run_server
from wigseg import Predictor
from wigseg.io.color import ADOBE_RGB_PROFILE
from wigseg.io.encoders import RenderedImage
from wigseg.io.images import read_image
from wigseg.io.video.animation import AnimationReader
from wigseg.rendering.options import RenderOptions

RGB16 = np.random.default_rng(0).integers(0, 65536, (64, 96, 3), np.uint16)
MASK = np.pad(np.full((32, 64), 255, np.uint8), 16)
INTERIOR = np.s_[20:44, 20:76]


def decode_with_libvips(content):
    return pyvips.Image.new_from_buffer(content, "").numpy()


@pytest.mark.parametrize("file_type", ["png", "tiff"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
@pytest.mark.parametrize("shape", [(1, 1), (3, 4), (300, 500)])
def test_encode_16_bit_pixels_round_trip(file_type, channel_count, shape):
    pixels = np.random.default_rng(0).integers(0, 65536, (*shape, channel_count), np.uint16)
    content = RenderedImage(pixels[..., 0] if channel_count == 1 else pixels).encode(file_type)
    assert np.array_equal(decode_with_libvips(content).reshape(pixels.shape), pixels)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm", ".jp2"])
@pytest.mark.parametrize("file_type", ["png", "tiff"])
@pytest.mark.parametrize("background", [None, "teal", "#00808080", "blur"])
def test_render_16_bit_cutout_opaque_pixels_equal_input(suffix, file_type, background):
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    image = read_image(cv2.imencode(suffix, RGB16[..., ::-1], lossless)[1].tobytes())
    result = decode_with_libvips(
        render_bytes(image, MASK, RenderOptions(background=background, file_type=file_type))
    )
    assert result.dtype == np.uint16 and np.array_equal(result[INTERIOR][..., :3], RGB16[INTERIOR])
    assert (result[INTERIOR][..., 3:] == 65535).all()
    expected = {None: (0, 0, 0, 0), "teal": (0, 32896, 32896), "#00808080": (0, 32896, 32896, 32896)}
    assert background == "blur" or tuple(result[0, 0]) == expected[background]


def test_render_16_bit_tiff_keeps_orientation_profile_and_dpi():
    file = BytesIO()
    tags = {"iccprofile": ADOBE_RGB_PROFILE, "resolution": (300, 300), "extratags": [(274, "H", 1, 6)]}
    tifffile.imwrite(file, np.rot90(RGB16), **tags)
    content = render_bytes(read_image(file), MASK, RenderOptions(file_type="tiff"))
    assert np.array_equal(decode_with_libvips(content)[INTERIOR][..., :3], RGB16[INTERIOR])
    image = Image.open(BytesIO(content))
    assert (image.mode, image.info["icc_profile"], image.info["dpi"]) == (
        "RGBA",
        ADOBE_RGB_PROFILE,
        (300, 300),
    )


def test_render_16_bit_alpha_is_kept_and_transparent_pixels_are_zero():
    alpha = RGB16[..., 0] | 256
    alpha[30:34] = 0
    result = render_pixels(read_image(np.dstack([RGB16, alpha])), MASK, RenderOptions())
    assert np.array_equal(result[INTERIOR], np.dstack([RGB16 * (alpha > 0)[..., None], alpha])[INTERIOR])
    assert not result[result[..., 3] == 0].any()


def test_render_16_bit_overlay_keeps_background_pixels():
    assert np.array_equal(render_pixels(read_image(RGB16), MASK, RenderOptions("overlay"))[:16], RGB16[:16])


@pytest.mark.parametrize("background", [None, "teal", "#00808080", "blur"])
def test_render_16_bit_soft_edges_match_8_bit(background):
    rgb, mask = (RGB16 >> 8).astype(np.uint8), cv2.blur(MASK, (9, 9))
    expected, actual = (
        render_pixels(read_image(pixels), mask, RenderOptions(background=background))
        for pixels in (rgb, rgb * np.uint16(257))
    )
    assert expected.dtype == np.uint8 and np.abs(actual / 257 - expected).max() <= 1.5


def test_encode_16_bit_pixels_in_8_bit_types_are_rounded():
    rendered, expected = RenderedImage(RGB16), np.rint(RGB16 / 257)
    assert np.array_equal(rendered.to_pillow(), expected)
    assert np.array_equal(Image.open(BytesIO(rendered.encode("webp", 100))), expected)
    assert Image.open(BytesIO(rendered.encode("jpeg"))).mode == "RGB"


def test_command_python_and_server_keep_16_bits(tmp_path):
    source, target = tmp_path / "input.tif", tmp_path / "cutout.tif"
    noise = np.random.default_rng(0).integers(0, 256, BOXES_IMAGE.shape, np.uint16)
    tifffile.imwrite(source, pixels := BOXES_IMAGE.astype(np.uint16) << 8 | noise)
    assert run_cli("predict", source, "--model", "lite", "--format", "cutout", "-o", target) == 0
    with run_server(RedPredictor()) as url:
        response = requests.post(url.rstrip("/") + "/api/remove", files={"file": source.read_bytes()})
    from_python = Predictor(model="lite").render_cutout(source).encode("png")
    for result in map(decode_with_libvips, (target.read_bytes(), from_python, response.content)):
        is_opaque = result[..., 3] == 65535
        assert is_opaque.sum() > 1000 and np.array_equal(result[is_opaque][:, :3], pixels[is_opaque])


def test_render_16_bit_animation_frame_has_8_bits(tmp_path):
    first, second = (Image.fromarray(RGB16[..., channel]) for channel in range(2))
    first.save(tmp_path / "input.png", save_all=True, append_images=[second], duration=100)
    frame, _ = next(AnimationReader(tmp_path / "input.png").read_frames())
    assert render_pixels(frame, MASK, RenderOptions()).dtype == np.uint8
