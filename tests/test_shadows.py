import cv2
import numpy as np
import pytest

from tests.image_helpers import render_pixels
from wigseg.io.images import DecodedImage
from wigseg.rendering.options import RenderOptions
from wigseg.rendering.render import NO_BACKDROP_WARNING, render_image
from wigseg.rendering.shadows import create_drop_shadow
from wigseg.runtime.matting import run_matting_network

SHAPE = 240, 320
MASK = cv2.rectangle(np.zeros(SHAPE, np.uint8), (110, 60), (209, 179), 255, -1)
SHADOW = 0.5 * cv2.GaussianBlur(
    cv2.ellipse(np.zeros(SHAPE, np.float32), (175, 180), (60, 14), 0, 0, 360, 1, -1), (0, 0), 4
)


def make_product_image(backdrop, shadow=SHADOW):
    noise = np.random.default_rng(0).normal(0, 1.5, (*SHAPE, 3))
    rgb = np.where(MASK[..., None], (200, 30, 30), backdrop * (1 - shadow[..., None])) + noise
    return DecodedImage(rgb.round().clip(0, 255).astype(np.uint8))


def test_drop_shadow_is_black_below_the_object_and_leaves_it_unchanged():
    image = make_product_image(240)
    plain, result = (render_pixels(image, MASK, RenderOptions(shadow=name)) for name in (None, "drop"))
    assert np.array_equal(result[MASK > 0], plain[MASK > 0]) and not result[MASK == 0, :3].any()
    below = result[180:, 160, 3].astype(int)
    assert below[0] > 100 and below[2] > 10 and (np.diff(below) <= 0).all() and below[20] == 0
    assert not result[:150, :, 3][MASK[:150] == 0].any()


@pytest.mark.parametrize("shadow", ["drop", "original"])
@pytest.mark.parametrize("layout", [{"size": 200}, {"crop": 4}])
def test_shadow_keeps_object_position_and_fades_before_the_edge(shadow, layout):
    image = make_product_image(240)
    plain, result = (
        render_pixels(image, MASK, RenderOptions(shadow=x, **layout))[..., 3] for x in (None, shadow)
    )
    assert (result >= plain).all() and (result > plain).sum() > 100
    assert not result[[0, -1]].any() and not result[:, [0, -1]].any()


def test_drop_shadow_lies_below_each_object():
    mask = np.zeros(SHAPE, np.uint8)
    mask[30:90, 20:80], mask[120:200, 180:260] = 255, 255
    shadow = create_drop_shadow(mask) / 65535
    assert min(shadow[90, 50], shadow[200, 220]) > 0.3 and not shadow[110:, :150].any()


def test_drop_shadow_of_object_truncated_at_bottom_is_absent():
    mask = np.roll(MASK, 60, 0)
    plain, result = (
        render_pixels(make_product_image(240), mask, RenderOptions(shadow=x)) for x in (None, "drop")
    )
    assert np.array_equal(plain, result)


@pytest.mark.parametrize("color", [(245, 245, 245), (120, 170, 220)])
def test_original_shadow_on_gradient_recovers_true_opacity_without_dust(color):
    dust = cv2.circle(np.zeros(SHAPE, np.float32), (90, 70), 4, 0.5, -1)
    image = make_product_image(np.linspace(0.8, 1, SHAPE[1])[:, None] * color, SHADOW + dust)
    result = render_pixels(image, MASK, RenderOptions(shadow="original"))
    error = np.abs(result[..., 3] / 255 - SHADOW)
    # The pixels beside the object are extrapolated, since they can have some of its color.
    assert error[cv2.dilate(MASK, np.ones((5, 5))) == 0].max() < 0.035 and error[MASK == 0].max() < 0.07
    assert not result[(MASK == 0) & (SHADOW < 0.002)].any() and not result[MASK == 0, :3].any()


def test_original_shadow_excludes_lettering_behind_and_colored_object_beside():
    backdrop = np.full((*SHAPE, 3), 240.0)
    backdrop[30:70, 150:165], backdrop[120:140, 60:110] = 60, (30, 160, 60)
    alpha = render_pixels(make_product_image(backdrop), MASK, RenderOptions(shadow="original"))[..., 3]
    assert not alpha[:145][MASK[:145] == 0].any() and alpha[184, 175] == pytest.approx(127, abs=8)


def test_original_shadow_that_covers_half_of_the_backdrop_is_kept():
    shadow = cv2.GaussianBlur(cv2.circle(np.zeros(SHAPE, np.float32), (190, 150), 110, 0.4, -1), (0, 0), 8)
    alpha = render_pixels(make_product_image(240, shadow), MASK, RenderOptions(shadow="original"))[..., 3]
    assert alpha[150, 220] == pytest.approx(102, abs=8)


def test_original_shadow_ends_smoothly_where_the_canvas_exceeds_the_image():
    image = make_product_image(240)
    options = RenderOptions(shadow="original", crop=60)
    alpha = render_pixels(DecodedImage(image.rgb[:190]), MASK[:190], options)[180:, 125, 3].astype(int)
    assert alpha[0] > 100 and not alpha[10:].any() and np.abs(np.diff(alpha)).max() < 30


def test_original_shadow_on_textured_background_becomes_drop_shadow_with_warning():
    texture = cv2.resize(np.random.default_rng(1).uniform(60, 250, (24, 32, 3)), SHAPE[::-1])
    original, drop = (
        render_image(make_product_image(texture), MASK, RenderOptions(shadow=name), run_matting_network)
        for name in ("original", "drop")
    )
    assert np.array_equal(original.pixels, drop.pixels)
    assert (original.warning, drop.warning) == (NO_BACKDROP_WARNING, None)
