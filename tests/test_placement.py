import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from tests.image_helpers import render_pixels
from wigseg import WigsegError
from wigseg.io.images import DecodedImage, read_image
from wigseg.regions import find_bounding_box
from wigseg.rendering.largest_object import keep_largest_object
from wigseg.rendering.options import RenderOptions
from wigseg.rendering.placement import compute_placement
from wigseg.rendering.render import render_image

RED = (200, 30, 30)


def make_box_mask(left, top, right, bottom, shape=(120, 160)):
    mask = np.zeros(shape, np.uint8)
    mask[top:bottom, left:right] = 255
    return mask


def make_image(mask):
    return DecodedImage(np.where(mask[..., None] > 127, RED, (20, 220, 20)).astype(np.uint8))


def measure_margins(alpha):
    """(left, top, right, bottom)."""
    left, top, right, bottom = find_bounding_box(alpha > 127)
    return left, top, alpha.shape[1] - right, alpha.shape[0] - bottom


def render_margins(mask, **options):
    return measure_margins(render_pixels(make_image(mask), mask, RenderOptions(**options))[..., 3])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"size": "200x200"}, (10, 55, 10, 55)),
        ({"size": 200, "crop": True}, (10, 55, 10, 55)),
        ({"size": (200, 200), "crop": 0}, (0, 50, 0, 50)),
        ({"size": "400X100", "crop": "10%"}, (120, 10, 120, 10)),
        ({"size": "40×60", "crop": "4"}, (4, 22, 4, 22)),
        ({"crop": 50}, (50, 50, 50, 50)),
        ({"crop": "25%"}, (20, 20, 20, 20)),
    ],
)
def test_render_object_near_border_gets_even_margins(options, expected):
    assert render_margins(make_box_mask(5, 70, 85, 110), **options) == expected


@pytest.mark.parametrize("rotation_count", range(4))
def test_render_truncated_object_stays_at_that_edge(rotation_count):
    mask = np.ascontiguousarray(np.rot90(make_box_mask(5, 80, 85, 120), rotation_count))
    for options, expected in (({"size": 200}, [10, 110, 10, 0]), ({"crop": 30}, [30, 30, 30, 0])):
        assert render_margins(mask, **options) == tuple(np.roll(expected, -rotation_count))


def test_render_object_truncated_on_opposite_sides_is_never_cropped():
    mask = make_box_mask(0, 40, 160, 80)
    assert render_margins(mask, size=80) == (0, 30, 0, 30)
    assert render_margins(mask, size="400x30", crop=5) == (160, 5, 160, 5)


def test_render_round_object_tangent_to_border_gets_margins():
    mask = cv2.circle(np.zeros((401, 401), np.uint8), (200, 200), 200, 255, -1)
    assert render_margins(mask, crop=9) == (9, 9, 9, 9)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(1, 55)] * 4), st.integers(12, 300), st.integers(12, 300), st.integers(0, 5))
def test_compute_placement_any_box_is_centered_and_fills_canvas(gaps, width, height, margin):
    mask = make_box_mask(gaps[0], gaps[1], 160 - gaps[2], 120 - gaps[3])
    placed = compute_placement(mask, RenderOptions(size=(width, height), crop=margin)).place_array(mask)
    left, top, right, bottom = measure_margins(placed)
    assert placed.shape == (height, width) and abs(left - right) <= 1 and abs(top - bottom) <= 1
    assert min(left, top, right, bottom) == margin


@pytest.mark.parametrize("size", [37, 500])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_place_image_keeps_color_at_semi_transparent_edge(size, dtype):
    max_value = np.iinfo(dtype).max
    mask = cv2.circle(np.zeros((120, 160), np.uint8), (70, 60), 41, 255, -1)
    color = (np.array([0.9, 0.5, 0.1234]) * max_value).astype(dtype)
    cutout = DecodedImage((mask[..., None] > 0) * color, mask.astype(dtype) * (max_value // 255))
    placed = compute_placement(mask, RenderOptions(size=size)).place_image(cutout)
    assert placed.rgb.dtype == dtype and ((placed.alpha > 0) & (placed.alpha < max_value)).sum() > size
    assert (placed.rgb[placed.alpha > 0] == color).all() and not placed.rgb[placed.alpha == 0].any()


def test_place_image_equals_pillow_resize():
    rng = np.random.default_rng(0)
    rgba = rng.integers(40, 216, (90, 120, 4), np.uint8)
    placement = compute_placement(rgba[..., 3].copy(), RenderOptions(size="40x30"))
    placed = placement.place_image(DecodedImage(rgba[..., :3], rgba[..., 3]))
    expected = np.array(Image.fromarray(rgba).resize((40, 30), Image.Resampling.BICUBIC), int)
    assert np.abs(np.dstack([placed.rgb, placed.alpha]) - expected).max() <= 4


@pytest.mark.parametrize("options", [{"size": "90x70"}, {"crop": 40}])
def test_render_mask_and_alpha_align_with_cutout(options):
    mask = make_box_mask(5, 70, 85, 110)
    cutout, *grays = (
        render_pixels(make_image(mask), mask, RenderOptions(name, **options))
        for name in ("cutout", "alpha", "mask")
    )
    assert all(np.array_equal(gray, cutout[..., 3]) for gray in grays)


@pytest.mark.parametrize("options", [{"background": "blur"}, {"format": "overlay"}])
def test_render_with_source_background_ends_crop_at_border_and_fills_canvas(options):
    mask = make_box_mask(5, 70, 85, 110)
    assert render_pixels(make_image(mask), mask, RenderOptions(crop=30, **options)).shape == (80, 115, 3)
    result = render_pixels(make_image(mask), mask, RenderOptions(size="64x48", **options))
    assert result.shape == (48, 64, 3) and np.abs(result[0, -1] - np.array([20, 220, 20])).max() <= 1


def test_render_canvas_with_shadow_keeps_bit_depth_and_profile():
    mask, profile = make_box_mask(5, 70, 85, 110), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    image = read_image(np.full((120, 160, 3), (12345, 23456, 34567), np.uint16))._replace(
        profile=profile.tobytes()
    )
    rendered = render_image(image, mask, RenderOptions(background="white", size=99, shadow="drop"), None)
    assert rendered.profile == image.profile and (rendered.pixels[0] == 65535).all()
    assert rendered.pixels[50, 50].tolist() == [12345, 23456, 34567]


@pytest.mark.parametrize("shadow", [None, "drop", "original"])
def test_render_empty_mask_gives_blank_canvas(shadow):
    mask = np.zeros((30, 40), np.uint8)
    result = render_pixels(
        make_image(mask), mask, RenderOptions(background="white", size="50x20", shadow=shadow)
    )
    assert result.shape == (20, 50, 3) and (result == 255).all()


def test_render_huge_margin_raises_before_allocating():
    mask = make_box_mask(5, 70, 85, 110)
    with pytest.raises(WigsegError, match="megapixels"):
        render_pixels(make_image(mask), mask, RenderOptions(crop=999_999_999))


@pytest.mark.parametrize(
    "fields",
    [
        *({"size": size} for size in ("0x5", "5x", "-5x5", (5, 5, 5), 1.5, True, "99999x99999")),
        {"size": 100, "crop": 50},
        {"size": 100, "crop": "50%"},
        {"shadow": "soft"},
        {"shadow": "drop", "format": "mask"},
        {"keep": "all"},
    ],
)
def test_render_options_invalid_canvas_values_raise(fields):
    with pytest.raises(WigsegError, match=next(iter(fields))):
        RenderOptions(**fields)


def test_render_options_hash_covers_each_option_and_keeps_stored_values():
    variants = [{}, {"size": 9}, {"shadow": "drop"}, {"keep": "largest"}, {"keep_metadata": True}]
    options = [RenderOptions(**fields) for fields in variants]
    assert len({x.compute_hash() for x in options}) == 5 and len({x.describe_variant() for x in options}) == 4
    assert options[0].compute_hash() == "d6dcbe23169952a541a2966c"  # As in the stamps of format 2.


@pytest.mark.parametrize("name", ["mask", "alpha"])
def test_render_keep_largest_crops_to_one_object(name):
    largest = make_box_mask(60, 20, 150, 100)
    mask = largest | make_box_mask(5, 5, 40, 115)
    result = render_pixels(make_image(mask), mask, RenderOptions(name, crop=2, keep="largest"))
    assert np.array_equal(result, largest[18:102, 58:152])


def test_keep_largest_object_keeps_its_soft_edge_and_removes_a_faintly_connected_object():
    largest = cv2.blur(make_box_mask(70, 20, 150, 100), (9, 9))
    mask = np.maximum(np.maximum(largest, make_box_mask(5, 5, 30, 30)), 3)
    result = keep_largest_object(mask)
    assert np.array_equal(result[:, 62:][15:], mask[:, 62:][15:]) and not result[:35, :35].any()
