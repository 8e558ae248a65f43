import multiprocessing
import struct
import zlib
from io import BytesIO, StringIO

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from tests.helpers import make_scene, run_python, save_image
from wigseg import WigsegError
from wigseg.evaluation import score_image
from wigseg.io.images import read_header, read_image, to_model_input
from wigseg.io.masks import read_image_and_mask, read_mask, read_prediction

RGB, MASK = make_scene((60, 90))
GRAY = RGB[..., 1].copy()
ONES = MASK // 255


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def make_palette_image(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(colors)
    return image


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp", "JPG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_exif_orientation_applies_to_image_and_stored_mask(tmp_path, orientation, suffix):
    def transpose_with_pillow(pixels):
        return np.asarray(
            ImageOps.exif_transpose(
                Image.open(save_image(tmp_path / "x.png", pixels, exif=make_exif(orientation)))
            )
        )

    path = save_image(
        tmp_path / f"a.b #ü.{suffix}",
        RGB,
        exif=make_exif(orientation),
        lossless=True,
        **{"quality": 100} if suffix == "JPG" else {},
    )
    assert np.abs(read_image(path).rgb.astype(int) - transpose_with_pillow(RGB)).mean() <= (
        3 if suffix == "JPG" else 0
    )
    header = read_header(path)
    assert header == (transpose_with_pillow(MASK).shape, orientation)
    for mask in (transpose_with_pillow(MASK), MASK) if orientation >= 5 else (transpose_with_pillow(MASK),):
        assert np.array_equal(
            read_mask(save_image(tmp_path / "mask.png", mask), header), transpose_with_pillow(MASK)
        )


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("rgb.bmp", RGB, RGB),
        ("gray.png", GRAY, GRAY),
        ("gray-alpha.png", np.dstack([GRAY, MASK]), GRAY * ONES),
        ("rgba.png", np.dstack([RGB, MASK]), RGB * ONES[..., None]),
        ("16bit.png", GRAY.astype(np.uint16) * 257, GRAY),
        ("16bit.tif", GRAY.astype(np.uint16) * 257, GRAY),
        ("float.tif", GRAY / np.float32(255), GRAY),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("palette.png", make_palette_image(ONES, [9, 8, 7, 1, 2, 3]), np.array([[9, 8, 7], [1, 2, 3]])[ONES]),
        ("pixel.png", RGB[:1, :1], RGB[:1, :1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_image_any_pixel_format_equals_rgb(tmp_path, name, image, expected):
    rgb = read_image(save_image(tmp_path / name, image)).rgb
    assert rgb.dtype == np.uint8 and rgb.shape[2] == 3 and (rgb == np.atleast_3d(expected)).all()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_read_image_and_read_mask_16_bit_color_is_scaled(tmp_path, suffix):
    path = tmp_path / f"16bit.{suffix}"
    cv2.imwrite(path, RGB[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(read_image(path).rgb, RGB)
    for max_value in (1, 255, 65535):
        cv2.imwrite(path, np.dstack([ONES.astype(np.uint16) * max_value] * 3))
        assert np.array_equal(read_mask(path), MASK)


RGB16 = RGB.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (RGB16.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (65535 - RGB16[..., 1], {"photometric": "miniswhite"}, GRAY),
        (255 - GRAY, {"photometric": "miniswhite"}, GRAY),
        (RGB / np.float32(255), {"photometric": "rgb"}, RGB),
        ((RGB / 255).astype(np.float16), {"photometric": "rgb"}, RGB),
        (RGB16, {"byteorder": ">", "compression": "zlib", "predictor": True}, RGB),
        (RGB16, {"bigtiff": True, "tile": (32, 32)}, RGB),
        (np.dstack([RGB, MASK]), {"extrasamples": [0]}, RGB),  # A saved selection, not alpha.
        (
            np.dstack([RGB, 255 - MASK, MASK]),
            {"photometric": "rgb", "extrasamples": [0, 2]},
            RGB * ONES[..., None],
        ),
        (np.dstack([65535 - RGB16, 0 * RGB16[..., 0]]), {"photometric": "separated"}, RGB),
    ],
)
def test_read_image_tiff_layouts_equal_rgb(tmp_path, samples, options, expected):
    tifffile.imwrite(tmp_path / "x.tif", samples, **options)
    assert (read_image(tmp_path / "x.tif").rgb == np.atleast_3d(expected)).all()


@pytest.mark.parametrize("mode", ["YCbCr", "LAB"])
def test_read_image_ycbcr_and_lab_tiff_equal_rgb(tmp_path, mode):
    path = save_image(tmp_path / "x.tif", Image.fromarray(RGB).convert(mode), compression="tiff_lzw")
    assert np.abs(read_image(path).rgb.astype(int) - RGB).mean() < 2 and read_header(path).shape == (60, 90)


@pytest.mark.parametrize("suffix", ["avif", "jp2", "ppm", "webp"])
def test_read_image_other_file_types_equal_rgb(tmp_path, suffix):
    path = save_image(tmp_path / f"x.{suffix}", RGB, quality=100)
    assert np.abs(read_image(path).rgb.astype(int) - RGB).mean() < 3


def test_read_image_reference_encodings_equal_png(reference_data_root):
    rgb = read_image(reference_data_root / "faults/cat.png").rgb
    for path in reference_data_root.glob("faults/cat[-.]*"):
        expected = np.atleast_3d(Image.fromarray(rgb).convert("L")) if "white-is-zero" in path.name else rgb
        assert np.abs(read_image(path).rgb.astype(int) - expected).mean() < 2.5, path.name
        assert read_header(path).shape == rgb.shape[:2]


@given(
    st.sampled_from(
        [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), *(("PNG", m) for m in ("RGB", "L", "P", "1"))]
    ),
    st.integers(1, 90),
    st.integers(0, 2),
    st.booleans(),
)
def test_read_image_jpeg_and_png_match_pillow(encoding, width, subsampling, progressive):
    file = BytesIO()
    image = Image.fromarray(RGB[:, :width]).convert(encoding[1])
    image.save(file, encoding[0], subsampling=subsampling, progressive=progressive)
    assert np.array_equal(read_image(file).rgb, Image.open(file).convert("RGB"))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_read_image_large_jpeg_matches_pillow_and_raises_if_truncated(tmp_path, mode):
    path = save_image(tmp_path / "x.jpg", Image.fromarray(RGB).resize((1301, 900)).convert(mode))
    assert np.array_equal(read_image(path).rgb, Image.open(path).convert("RGB"))
    with pytest.raises(WigsegError, match="truncated"):
        read_image(path.read_bytes()[:-2000])


def make_png_info(**chunks):
    info = PngImagePlugin.PngInfo()
    for chunk_type, content in chunks.items():
        info.add(chunk_type.encode(), content)
    return info


def test_read_image_png_gamma_applies_unless_srgb(tmp_path):
    linear = np.rint((RGB / 255) ** 2.2 * 255).astype(np.uint8)
    path = save_image(tmp_path / "x.png", linear, pnginfo=make_png_info(gAMA=struct.pack(">I", 100_000)))
    assert np.abs(read_image(path).rgb.astype(int) - RGB).mean() < 1
    assert np.array_equal(read_image(Image.open(path)).rgb, read_image(path).rgb)
    save_image(path, RGB, pnginfo=make_png_info(gAMA=struct.pack(">I", 45_455)))
    assert np.array_equal(read_image(path).rgb, RGB)


def test_read_image_png_with_large_text_and_late_exif_keeps_tags(tmp_path):
    info = make_png_info(zTXt=b"workflow\0\0" + zlib.compress(b"x" * 20_000_000))
    for index in range(80):
        info.add_text(f"note {index}", "text")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2**21)
    profile = len(profile).to_bytes(4) + profile[4:]
    png = save_image(tmp_path / "x.png", RGB, pnginfo=info, icc_profile=profile).read_bytes()
    chunk = b"eXIf" + make_exif(3).tobytes()[6:]
    late_chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    image = read_image(png[:-12] + late_chunk + png[-12:])
    assert np.array_equal(image.rgb, RGB[::-1, ::-1]) and image.profile == profile


def test_read_image_xmp_orientation_applies_only_without_exif(tmp_path):
    xmp = b'<x tiff:Orientation="6"/>'
    assert read_image(save_image(tmp_path / "x.jpg", RGB, xmp=xmp)).rgb.shape == (90, 60, 3)
    assert read_image(save_image(tmp_path / "x.jpg", RGB, xmp=xmp, exif=make_exif(1))).rgb.shape == (
        60,
        90,
        3,
    )


def test_read_image_raw_file_raises(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", RGB, extratags=[(50706, "B", 4, (1, 4, 0, 0))])
    for source in ((tmp_path / "x.tif").read_bytes(), save_image(tmp_path / "x.NEF", RGB, format="TIFF")):
        with pytest.raises(WigsegError, match="raw file"):
            read_image(source)


def test_read_image_every_source_type_gives_same_pixels(tmp_path):
    pixels = np.dstack([RGB, cv2.blur(MASK, (5, 5))])
    path = save_image(tmp_path / "x.png", pixels)
    with path.open("rb") as file:
        for source in (path, str(path), path.read_bytes(), file, Image.open(path), pixels, pixels / 255):
            image = read_image(source)
            assert np.array_equal(image.alpha, pixels[..., 3])
            assert np.array_equal(image.rgb, RGB * (pixels[..., 3:] > 0))
    assert np.array_equal(pixels[..., :3], RGB)
    for source in (Image.open(BytesIO(path.read_bytes()[:500])), b"", b"%PDF-1.7", StringIO("x"), 3):
        with pytest.raises(WigsegError):
            read_image(source)


@pytest.mark.parametrize("gray", [0, 128, 255])
def test_to_model_input_transparent_pixels_become_contrasting_gray(tmp_path, gray):
    uniform = np.full_like(RGB, gray)
    inputs = [
        to_model_input(read_image(np.dstack([np.where(ONES[..., None], uniform, transparent_colors), MASK])))
        for transparent_colors in (uniform, RGB)
    ]
    assert np.array_equal(*inputs) and (inputs[0][MASK > 0] == gray).all()
    assert np.abs(inputs[0][MASK == 0].astype(int) - gray).min() >= 127
    paths = (
        save_image(tmp_path / "x.png", np.dstack([RGB, MASK])),
        save_image(tmp_path / "m.png", MASK | 255),
    )
    assert np.array_equal(read_image_and_mask(*paths)[1], MASK)


def test_read_image_forked_worker_gives_same_pixels(tmp_path):
    paths = [save_image(tmp_path / f"x.{suffix}", RGB) for suffix in ("jpg", "png", "tif")]
    expected = [read_image(path).rgb for path in paths]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal([image.rgb for image in pool.map_async(read_image, paths).get(60)], expected)


def test_read_image_pillow_globals_are_unchanged(tmp_path):
    script = """
import sys, warnings
from PIL import Image, ImageFile, PngImagePlugin
def get_settings():
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    return limits, ImageFile.LOAD_TRUNCATED_IMAGES, set(Image.OPEN)
Image.init()
before = get_settings()
from wigseg.io.images import read_image
read_image(sys.argv[1])
print(get_settings() == before, any(rule[2] is Image.DecompressionBombWarning for rule in warnings.filters))
"""
    assert run_python("-c", script, save_image(tmp_path / "x.png", RGB)).split() == ["True", "False"]


MASK_ENCODINGS = {
    "gray.png": MASK,
    "ones.png": ONES,
    "half.png": ONES * 128,
    "bits.png": MASK > 0,
    "bits.tif": MASK > 0,
    "gray.gif": MASK,
    "rgb.bmp": np.dstack([MASK] * 3),
    "rgb-ones.png": np.dstack([ONES] * 3),
    "red.png": np.dstack([MASK, 0 * MASK, 0 * MASK]),
    "voc.png": make_palette_image(ONES, [0, 0, 0, 128, 0, 0]),
    "white-first.png": make_palette_image(1 - ONES, [255, 255, 255, 0, 0, 0]),
    "16bit.png": MASK.astype(np.uint16) * 257,
    "16bit-255.png": MASK.astype(np.uint16),
    "16bit-ones.png": ONES.astype(np.uint16),
    "float.tif": ONES.astype(np.float32),
    "opaque.png": np.dstack([MASK] * 3 + [np.full_like(MASK, 255)]),
    "alpha.png": np.dstack([0 * RGB, MASK]),
    "white-alpha.png": np.dstack([MASK, MASK]),
    "cutout.png": np.dstack([RGB, MASK]),
}


@pytest.mark.parametrize("name", MASK_ENCODINGS)
def test_read_mask_lossless_encodings_are_identical(tmp_path, name):
    assert np.array_equal(read_mask(save_image(tmp_path / name, MASK_ENCODINGS[name])), MASK)


@pytest.mark.parametrize("encoding", ["gray.png", "rgb.bmp"])
def test_read_mask_jpeg_scores_match_lossless(tmp_path, encoding):
    mask, prediction = (
        read_mask(save_image(tmp_path / "m.jpg", MASK_ENCODINGS[encoding])),
        cv2.blur(MASK, (9, 9)),
    )
    assert score_image(prediction, mask).values == pytest.approx(
        score_image(prediction, MASK).values, abs=1e-3
    )


@pytest.mark.parametrize(
    "mask", [cv2.GaussianBlur(MASK, (0, 0), 3), cv2.blur(MASK, (2, 2)), 0 * MASK, MASK | 255]
)
def test_read_mask_soft_empty_and_full_masks_are_unchanged(tmp_path, mask):
    assert np.array_equal(read_mask(save_image(tmp_path / "m.png", mask)), mask)


def test_read_prediction_low_values_are_not_rescaled(tmp_path):
    assert read_prediction(save_image(tmp_path / "p.png", ONES)).max() == 1


CLASSES = ONES + ONES * (np.arange(90) > np.nonzero(ONES)[1].mean()).astype(np.uint8)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (CLASSES, "several classes"),
        (np.array([0, 128, 255], np.uint8)[CLASSES], "several classes"),
        (make_palette_image(CLASSES, [0, 0, 0, 128, 0, 0, 0, 128, 0]), "several colors"),
        (RGB, "several colors"),
        (np.dstack([MASK, np.pad(MASK[3:] | 255, ((3, 0), (0, 0)))]), "alpha"),
        (np.dstack([MASK, 0 * MASK, 0 * MASK, np.pad(MASK[1:] | 255, ((1, 0), (0, 0)))]), "alpha"),
        (np.dstack([ONES, np.pad(MASK[9:] | 255, ((9, 0), (0, 0)))]), "alpha"),
        (np.dstack([cv2.blur(MASK, (25, 25)), np.pad(MASK[1:] | 255, ((1, 0), (0, 0)))]), "alpha"),
        (MASK[:50], "is 90×50, but its image is 90×60"),
        (MASK.T, "is 60×90, but its image is 90×60"),
    ],
)
def test_read_mask_ambiguous_file_raises_with_name_and_cause(tmp_path, image, cause):
    with pytest.raises(WigsegError, match=f"ambiguous.png: .*{cause}"):
        read_mask(
            save_image(tmp_path / "ambiguous.png", image),
            read_header(save_image(tmp_path / "image.jpg", RGB)),
        )


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "avif", "jp2"])
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.7])
def test_read_image_truncated_file_raises(tmp_path, suffix, kept_fraction):
    path = save_image(tmp_path / f"truncated.{suffix}", RGB)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(WigsegError, match=f"truncated.{suffix}: "):
        read_image(path)


@pytest.mark.parametrize("size", [14_200, 25_000, 100_000])
def test_read_image_pixel_limit_is_checked_from_header(tmp_path, size):
    path = save_image(tmp_path / "large.png", GRAY)
    png = path.read_bytes()
    chunk = b"IHDR" + struct.pack(">II", size, size) + png[24:29]
    path.write_bytes(png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:])
    if size**2 < 500e6:
        assert read_header(path).shape == (size, size)
    else:
        with pytest.raises(WigsegError, match="limit of 500 megapixels"):
            read_image(path)


def test_read_mask_reference_masks_follow_exif_orientation(reference_data_root):
    for name in ("IMG_1876", "IMG_1897"):
        image_path, mask_path = (
            reference_data_root / f"data/museum-8/images/{name}.JPG",
            reference_data_root / f"data/museum-8/masks/{name}_mask.png",
        )
        quarter_turns = {6: -1, 8: 1}[read_header(image_path).orientation]
        assert np.array_equal(
            read_mask(mask_path, read_header(image_path)), np.rot90(read_mask(mask_path), quarter_turns)
        )
