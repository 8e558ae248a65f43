from io import BytesIO

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.video_helpers import convert_clip, decode_clip, draw_disc_mask, read_images, write_clip
from wigseg.io.color import ADOBE_RGB_PROFILE

SRGB_RED, SRGB_BACKGROUND = (220, 60, 40), (224, 32, 48)
# The linear matrices of CSS Color 4 and ITU-R BT.2087.
SRGB_TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
SRGB_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])


def linearize_srgb(color):
    return ((np.divide(color, 255) + 0.055) / 1.055) ** 2.4


def convert_to_p3(color):
    return 255 * (1.055 * (SRGB_TO_P3 @ linearize_srgb(color)) ** (1 / 2.4) - 0.055)


def write_tagged_clip(path, disc_color, background_color, primaries, transfer):
    """The colors are full-range signals from 0 to 1."""

    def configure_stream(stream):
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.color_primaries, encoder.color_trc = "gbrp16le", primaries, transfer

    frame = np.where(draw_disc_mask(64)[..., None], disc_color, background_color)
    frames = [np.rint(65535 * frame).astype(np.uint16)] * 2
    return write_clip(
        path, frames, [0, 40], "ffv1", None, configure_stream=configure_stream, pixel_format="rgb48le"
    )


@pytest.fixture
def p3_clip(tmp_path):
    return write_tagged_clip(tmp_path / "in.mkv", convert_to_p3(SRGB_RED) / 255, (0.1, 0.1, 0.1), 12, 1)


def test_convert_video_p3_frames_embed_profile(p3_clip, tmp_path):
    convert_clip(p3_clip, tmp_path / "%d.png", background=SRGB_BACKGROUND)
    with Image.open(tmp_path / "1.png") as image:
        srgb = ImageCms.profileToProfile(
            image, BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        )
    assert srgb.getpixel((64, 48)) == pytest.approx(SRGB_RED, abs=3)
    assert srgb.getpixel((5, 5)) == pytest.approx(SRGB_BACKGROUND, abs=3)


@pytest.mark.parametrize("name", ["out.webm", "out.mov", "out.mp4"])
def test_convert_video_p3_keeps_tags_and_converts_background(p3_clip, tmp_path, name):
    target = convert_clip(p3_clip, tmp_path / name, background="#e02030")
    with av.open(target) as container:
        frame = next(container.decode(video=0))
    assert (frame.color_primaries, frame.color_trc) == (12, 1)
    pixels = decode_clip(target)[0][0][..., :3]
    assert pixels[48, 64] == pytest.approx(convert_to_p3(SRGB_RED), abs=4)
    assert pixels[5, 5] == pytest.approx(convert_to_p3(SRGB_BACKGROUND), abs=4)


def test_convert_video_p3_to_webp_converts_to_srgb(p3_clip, tmp_path):
    with Image.open(convert_clip(p3_clip, tmp_path / "out.webp", quality=100)) as image:
        assert image.getpixel((64, 48)) == pytest.approx((*SRGB_RED, 255), abs=3)


def test_convert_video_animation_profile_converts_to_srgb(tmp_path):
    frames = [Image.new("RGB", (64, 48), (190 + index, 62, 45)) for index in range(2)]
    frames[0].save(
        tmp_path / "in.png", save_all=True, append_images=frames[1:], icc_profile=ADOBE_RGB_PROFILE
    )
    expected = ImageCms.profileToProfile(
        frames[0], BytesIO(ADOBE_RGB_PROFILE), ImageCms.createProfile("sRGB")
    )
    pixels = decode_clip(convert_clip(tmp_path / "in.png", tmp_path / "out.mov"))[0][0]
    assert pixels[24, 32, :3] == pytest.approx(expected.getpixel((32, 24)), abs=3)


def encode_pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(nits):
    scene = nits / 1000 * (nits @ (0.2627, 0.678, 0.0593) / 1000) ** (1 / 1.2 - 1)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


@pytest.mark.parametrize(("transfer", "encode"), [(16, encode_pq), (18, encode_hlg)])
def test_video_reader_hdr_maps_reference_white_near_white(tmp_path, transfer, encode):
    red, white = encode(203 * SRGB_TO_BT2020 @ linearize_srgb(SRGB_RED)), encode(np.full(3, 203.0))
    source = write_tagged_clip(tmp_path / "in.mkv", red, white, 9, transfer)
    image = read_images(source)[0]
    assert image.rgb[5, 5].min() >= 235 and image.profile is None
    assert image.rgb[48, 64] == pytest.approx(SRGB_RED, abs=3)
    with av.open(convert_clip(source, tmp_path / "out.mp4", background="white")) as container:
        frame = next(container.decode(video=0))
    assert (frame.color_primaries, frame.color_trc) == (1, 1)
