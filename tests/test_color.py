"""The oracles are the standards' formulas and matrices, and the profiles that libvips includes."""

import struct
from io import BytesIO

import numpy as np
import pytest
import pyvips
from PIL import Image, ImageCms

from tests.image_helpers import (
    encode_heic,
    encode_image,
    insert_png_chunk,
    pack_nclx,
    render_bytes,
    render_pixels,
)
from wigseg.io.color import (
    ADOBE_RGB_PROFILE,
    HLG,
    PQ,
    SRGB_PROFILE,
    Cicp,
    build_cicp_profile,
    convert_color_profile,
    tone_map_to_srgb,
)
from wigseg.io.encoders import encode_png
from wigseg.io.images import DecodedImage, read_image, to_model_input
from wigseg.rendering.options import RenderOptions

RED = (220, 60, 40)
MASK = np.pad(np.full((32, 32), 255, np.uint8), 16)
P3_PROFILE = pyvips.Image.profile_load("p3")
GRAY_PROFILE = pyvips.Image.profile_load("sgrey")
LINEAR_PROFILE = build_cicp_profile(Cicp(1, 8))
SRGB_TO_P3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]
SRGB_TO_ADOBE_RGB = [[0.7151, 0.2849, 0], [0, 1, 0], [0, 0.0412, 0.9588]]
SRGB_TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]


def decode_srgb(color):
    signal = np.divide(color, 255)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def encode_srgb(light):
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def encode_hdr(color, transfer):
    """The BT.2100 signal from 0 to 1 that displays an sRGB color, with white at 203 nits."""
    nits = 203 * decode_srgb(color) @ np.transpose(SRGB_TO_BT2020)
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[..., None] ** (-1 / 6)
    logarithm = np.log(np.maximum(12 * scene - 0.28466892, 1e-9))
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * logarithm + 0.55991073)


def fill_image(signal, dtype=np.uint8):
    return np.full((64, 64, 3), np.rint(signal * np.iinfo(dtype).max), dtype)


def display_file(content):
    """The sRGB pixels that a color-managed viewer shows."""
    image = Image.open(BytesIO(content))
    if profile := image.info.get("icc_profile"):
        image = image.convert("L" if image.mode in ("L", "LA") else "RGB")
        image = ImageCms.profileToProfile(
            image, BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    return np.asarray(image.convert("RGB"), int)


def encode_adobe_rgb_jpeg(rgb, color_space=0xFFFF):
    exif = Image.Exif()
    exif.get_ifd(0x8769).update({0xA001: color_space, 0xA005: {1: "R03"}})
    return encode_image(rgb, "JPEG", exif=exif, quality=100, subsampling=0)


def encode_cicp_png(pixels, *code_points, profile=None):
    return insert_png_chunk(encode_png(pixels, profile), b"cICP", bytes(code_points))


def encode_avif(rgb, primaries, transfer):
    content = encode_image(rgb, "AVIF", quality=100, subsampling="4:4:4", speed=10)
    offset = content.index(b"nclx") + 4
    return content[:offset] + struct.pack(">HH", primaries, transfer) + content[offset + 4 :]


def append_cicp_tag(profile, *code_points):
    """Reuses the table entry of the copyright tag."""
    offset, tag = profile.index(b"cprt"), b"cicp\0\0\0\0" + bytes(code_points)
    entry = struct.pack(">4sII", b"cicp", len(profile), len(tag))
    return (len(profile) + len(tag)).to_bytes(4) + profile[4:offset] + entry + profile[offset + 12 :] + tag


P3_RED = fill_image(encode_srgb(SRGB_TO_P3 @ decode_srgb(RED)))
PQ_RED, HLG_RED = (fill_image(encode_hdr(RED, transfer), np.uint16) for transfer in (PQ, HLG))
P3_CHROMATICITIES = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
LINEAR_RED = fill_image(decode_srgb(RED), np.uint16)
RED_FILES = {
    "icc": lambda: encode_png(P3_RED, P3_PROFILE),
    "icc-linear": lambda: encode_png(LINEAR_RED, LINEAR_PROFILE),
    "icc-pq": lambda: encode_png(PQ_RED, append_cicp_tag(SRGB_PROFILE, 9, PQ, 0, 1)),
    "icc-invalid": lambda: encode_image(
        fill_image(np.divide(RED, 255)), "TIFF", icc_profile=P3_PROFILE[:200]
    ),
    "png-cicp": lambda: encode_cicp_png(P3_RED, 12, 13, 0, 1),
    "png-cicp-overrides-icc": lambda: encode_cicp_png(P3_RED, 12, 13, 0, 1, profile=ADOBE_RGB_PROFILE),
    "png-limited-range": lambda: encode_cicp_png(
        fill_image((16 + np.divide(RED, 255) * 219) / 255), 1, 13, 0, 0
    ),
    "png-chrm": lambda: insert_png_chunk(encode_png(P3_RED), b"cHRM", P3_CHROMATICITIES),
    "png-gama": lambda: insert_png_chunk(encode_png(LINEAR_RED), b"gAMA", (100_000).to_bytes(4)),
    "png-pq": lambda: encode_cicp_png(PQ_RED, 9, PQ, 0, 1),
    "png-hlg": lambda: encode_cicp_png(HLG_RED, 9, HLG, 0, 1),
    "avif-p3": lambda: encode_avif(P3_RED, 12, 13),
    "avif-hlg": lambda: encode_avif(fill_image(encode_hdr(RED, HLG)), 9, HLG),
    "heic-p3": lambda: encode_heic(P3_RED, pack_nclx(12, 13)),
    "heic-bitstream-p3": lambda: encode_heic(P3_RED, vui=":colorprim=12:transfer=13"),
    "heic-pq": lambda: encode_heic(PQ_RED, pack_nclx(9, PQ), pixel_format="yuv420p10le"),
    "exif-adobe-rgb": lambda: encode_adobe_rgb_jpeg(
        fill_image((SRGB_TO_ADOBE_RGB @ decode_srgb(RED)) ** (1 / 2.2))
    ),
    "exif-converted-to-srgb": lambda: encode_adobe_rgb_jpeg(fill_image(np.divide(RED, 255)), color_space=1),
}


@pytest.mark.parametrize("name", RED_FILES)
def test_render_tagged_image_displays_object_and_css_background_as_srgb(name):
    image = read_image(RED_FILES[name]())
    displayed = display_file(render_bytes(image, MASK, RenderOptions(background="#e05070")))
    assert displayed[32, 32] == pytest.approx(RED, abs=3)
    assert displayed[0, 0] == pytest.approx((0xE0, 0x50, 0x70), abs=2)
    assert to_model_input(image)[32, 32].tolist() == pytest.approx(RED, abs=3)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_tone_map_reproduces_colors_below_knee(transfer):
    colors = np.random.default_rng(0).integers(1, 224, (40, 50, 3))
    signal = np.rint(65535 * encode_hdr(colors, transfer)).astype(np.uint16)
    assert np.abs(tone_map_to_srgb(signal, Cicp(9, transfer)) - colors).max() <= 1


@pytest.mark.parametrize(("transfer", "reference_white"), [(PQ, 0.58), (HLG, 0.75)])
def test_tone_map_gray_ramp_is_monotonic_with_reference_white_near_white(transfer, reference_white):
    ramp = np.linspace(0, 65535, 1001).astype(np.uint16).repeat(3).reshape(1, -1, 3)
    levels = tone_map_to_srgb(ramp, Cicp(9, transfer))[0, :, 1].astype(int)
    assert levels[0] == 0 and (np.diff(levels) >= 0).all() and levels[-1] >= 253
    assert 235 <= levels[round(1000 * reference_white)] <= 245


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_convert_color_profile_srgb_to_display_p3_matches_matrix(dtype):
    colors, scale = np.random.default_rng(0).integers(0, 256, (40, 50, 3)), np.iinfo(dtype).max // 255
    converted = convert_color_profile((colors * scale).astype(dtype), None, build_cicp_profile(Cicp(12, 13)))
    expected = 255 * encode_srgb(decode_srgb(colors) @ np.transpose(SRGB_TO_P3))
    assert np.abs(converted / scale - expected).max() <= (1 if dtype == np.uint8 else 0.5)


def test_to_model_input_srgb_profile_is_not_converted():
    assert to_model_input(DecodedImage(P3_RED, profile=pyvips.Image.profile_load("srgb"))) is P3_RED


@pytest.mark.parametrize("profile", [None, P3_PROFILE, ADOBE_RGB_PROFILE], ids=["srgb", "p3", "adobe"])
@pytest.mark.parametrize("name", ["icc", "icc-linear", "png-pq"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_render_background_image_with_other_profile_keeps_its_color(profile, name, dtype):
    image = read_image(encode_png(fill_image(0.5, dtype), profile))
    content = render_bytes(image, MASK, RenderOptions(background=read_image(RED_FILES[name]())))
    assert display_file(content)[0, 0] == pytest.approx(RED, abs=3)


def test_render_overlay_and_blur_do_not_depend_on_profile():
    srgb, p3 = DecodedImage(fill_image(np.divide(RED, 255))), DecodedImage(P3_RED, profile=P3_PROFILE)
    for options in (RenderOptions("overlay"), RenderOptions(background="blur")):
        first, second = (display_file(render_bytes(image, MASK, options)) for image in (srgb, p3))
        assert np.abs(first - second).max() <= 3


@pytest.mark.parametrize("file_type", ["png", "webp"])
@pytest.mark.parametrize("background", ["white", "#e05070"])
def test_render_linear_gray_profile_keeps_displayed_gray(file_type, background):
    (offset,) = struct.unpack_from(">I", GRAY_PROFILE, GRAY_PROFILE.index(b"kTRC") + 4)
    profile = GRAY_PROFILE[:offset] + b"curv" + bytes(8) + GRAY_PROFILE[offset + 12 :]  # The identity curve.
    image = read_image(encode_png(np.full((64, 64), 55, np.uint8), profile))
    displayed = display_file(
        render_bytes(image, MASK, RenderOptions(background=background, file_type=file_type, quality=100))
    )
    assert displayed[32, 32] == pytest.approx([128] * 3, abs=1)
    assert displayed[0, 0] == pytest.approx(RenderOptions(background=background).background[:3], abs=2)


def test_render_white_background_is_maximum_in_16_bits():
    image = read_image(encode_png(LINEAR_RED, P3_PROFILE))
    assert (render_pixels(image, MASK, RenderOptions(background="white"))[0, 0] == 65535).all()
