"""Cut-outs of synthetic scenes, whose true alpha and colors are known."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import save_image
from wigseg import WigsegError
from wigseg.datasets.synthetic.hair import generate_fur
from wigseg.io.images import DecodedImage
from wigseg.io.masks import read_mask
from wigseg.regions import compute_signed_distance
from wigseg.rendering import matting
from wigseg.rendering.cutout import create_cutout
from wigseg.rendering.learned_matting import OUTPUT_STRIDE
from wigseg.rendering.matting import estimate_alpha_matte
from wigseg.runtime.mask_constraint import MaskConstraint
from wigseg.runtime.matting import run_matting_network

SIZE = 800
Y, X = np.indices((SIZE, SIZE))
RED, GREEN, GRAY, WHITE = (220, 20, 20), (10, 200, 30), (120, 120, 120), (245, 245, 245)


def draw_disc(x, y, radius):
    return np.hypot(X - x, Y - y) < radius


def composite(alpha, foreground, background):
    alpha = alpha.astype(float)[..., None]
    return (alpha * foreground + (1 - alpha) * background).round().astype(np.uint8)


def compute_matte(image, mask):
    return estimate_alpha_matte(image, mask, run_matting_network)


def to_uint8_mask(coverage):
    return np.rint(255 * coverage.astype(float)).astype(np.uint8)


def test_matte_uncertain_regions_are_binarized_and_confident_components_kept():
    second, hole, thin_line = (
        draw_disc(700, 100, 20),
        draw_disc(400, 400, 12),
        (Y == 400) & (X > 590) & (X < 780),
    )
    truth = (draw_disc(400, 400, 200) & ~hole) | second | thin_line
    mask = to_uint8_mask(truth)
    mask[draw_disc(100, 100, 15)], mask[draw_disc(100, 700, 1)] = (
        150,
        255,
    )  # An uncertain and a tiny component.
    mask[draw_disc(330, 330, 15)], mask[draw_disc(480, 480, 30)] = 100, 190  # An uncertain hole and interior.
    mask[600:650, 330:470] = np.maximum(mask[600:650, 330:470], 70)  # A low-probability artifact.
    alpha = compute_matte(DecodedImage(composite(truth, GRAY, WHITE)), mask)
    assert np.array_equal(alpha > 127, truth)
    near_edge = cv2.morphologyEx(to_uint8_mask(truth), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    assert np.array_equal(alpha[~near_edge], to_uint8_mask(truth)[~near_edge])


@pytest.mark.parametrize(("width", "size"), [(800, 3), (7680, 3), (7680, 28)])
def test_matte_confident_small_holes_and_components_are_kept(width, size):
    truth = np.zeros((400, width), bool)
    truth[50:350, 50:450] = True
    for left in range(100, 400, 60):
        truth[150 : 150 + size, left : left + size] = False
    truth[200 : 200 + size, 600 : 600 + size] = True
    assert np.array_equal(
        compute_matte(DecodedImage(composite(truth, GRAY, WHITE)), to_uint8_mask(truth)) > 127,
        truth,
    )


def test_matte_uncertain_pinholes_of_background_color_are_filled():
    body, pinholes = (
        draw_disc(400, 400, 200),
        (X % 20 < 2) & (Y % 20 < 2) & draw_disc(400, 400, 195) & (Y > 560),
    )
    rgb = np.pad(composite(body & ~pinholes, GRAY, WHITE), ((0, 0), (0, SIZE), (0, 0)), "edge")
    mask = np.pad(np.where(pinholes, np.uint8(100), to_uint8_mask(body)), ((0, 0), (0, SIZE)))
    assert (compute_matte(DecodedImage(rgb), mask)[:, :SIZE][pinholes] == 255).all()


def test_matte_uncertain_eye_of_background_color_is_filled():
    body, eye = draw_disc(400, 400, 200), draw_disc(400, 240, 12)
    mask = np.where(eye, np.uint8(130), to_uint8_mask(body))
    assert (compute_matte(DecodedImage(composite(body & ~eye, RED, WHITE)), mask)[eye] == 255).all()


def test_matte_detached_specks_beside_blurred_edge_are_removed():
    truth = ((250 - np.hypot(X - 400, Y - 400)) / 8 + 0.5).clip(0, 1)
    specks = draw_disc(400, 138, 2) | draw_disc(662, 400, 2)
    image = DecodedImage(composite(np.maximum(truth, specks), RED, GREEN))
    alpha = compute_matte(image, to_uint8_mask(truth > 0.5))
    assert not alpha[specks].any() and np.abs(alpha / 255 - truth).max() < 0.1


def test_cutout_blurred_edge_has_true_alpha_and_no_background_color():
    truth = ((250 - np.hypot(X - 400, Y - 400)) / 16 + 0.5).clip(0, 1)
    image = DecodedImage(composite(truth, RED, GREEN))
    result = create_cutout(image, compute_matte(image, to_uint8_mask(truth > 0.5)))
    assert np.abs(result.alpha / 255 - truth).max() < 0.08
    assert np.abs(result.rgb[result.alpha > 16].astype(int) - RED).max() <= 12


def test_matte_hair_outside_mask_is_recovered():
    rng, hair = np.random.default_rng(0), np.zeros((SIZE, SIZE), np.uint8)
    for angle in rng.uniform(0, 2 * np.pi, 400):
        ends = [400 + r * np.array([np.cos(a), np.sin(a)]) for r, a in ((195, angle), (212, angle + 0.02))]
        cv2.line(hair, *np.rint(ends).astype(int).tolist(), 200, 1, cv2.LINE_AA)
    body = draw_disc(400, 400, 200)
    truth = np.maximum(hair / 255, body)
    alpha = compute_matte(DecodedImage(composite(truth, (40, 25, 20), WHITE)), to_uint8_mask(body))
    fringe = draw_disc(400, 400, 214) & ~body
    assert np.abs(alpha / 255 - truth)[fringe].mean() < 0.25 * truth[fringe].mean()


def test_matte_shadow_stays_transparent():
    body = draw_disc(400, 400, 200)
    shade = 1 - 0.8 * ((230 - np.hypot(X - 400, Y - 410)) / 30).clip(0, 1)
    alpha = compute_matte(
        DecodedImage(composite(body, (20, 20, 20), shade[..., None] * WHITE)), to_uint8_mask(body)
    )
    assert not alpha[~draw_disc(400, 400, 202)].any() and (alpha[draw_disc(400, 400, 198)] == 255).all()


@pytest.mark.parametrize("probability", [100, 160])
def test_cutout_uncertain_gray_region_keeps_its_color(probability):
    bag, fringe = draw_disc(400, 350, 200), (abs(X - 400) < 80) & (Y > 500) & (Y < 620)
    image = DecodedImage(composite(bag, RED, composite(fringe, GRAY, WHITE)))
    result = create_cutout(
        image,
        compute_matte(image, np.maximum(to_uint8_mask(bag), fringe * np.uint8(probability))),
    )
    visible = result.rgb[(result.alpha > 16) & ~draw_disc(400, 350, 204)].astype(int)
    assert (len(visible) > 0) == (probability > 128) and (visible[:, 0] - visible[:, 1] < 25).all()


@given(
    st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 2, 256]), st.booleans(), st.integers(0, 99)
)
def test_cutout_any_input_has_black_transparent_pixels(height, width, level_count, has_alpha, seed):
    rng = np.random.default_rng(seed)
    rgb, source_alpha, mask = (rng.integers(256, size=(height, width, n), dtype=np.uint8) for n in (3, 1, 1))
    mask = {1: np.full_like(mask, 255), 2: to_uint8_mask(mask > 127), 256: mask}[level_count][..., 0]
    image = DecodedImage(rgb, source_alpha[..., 0] if has_alpha else None)
    alpha = compute_matte(image, mask)
    result = create_cutout(image, alpha)
    assert not result.rgb[result.alpha == 0].any() and (level_count > 1 or (alpha == 255).all())
    assert np.array_equal(result.rgb[result.alpha == 255], rgb[result.alpha == 255])


def test_matte_low_probability_gives_zero_alpha():
    image = DecodedImage(composite(draw_disc(400, 400, 200), RED, GREEN))
    assert not compute_matte(image, np.full((SIZE, SIZE), 60, np.uint8)).any()


def test_constraint_coarse_mask_gets_predicted_boundary_and_keeps_its_objects():
    truth, kept, extra = draw_disc(300, 400, 200), draw_disc(700, 100, 50), draw_disc(700, 700, 50)
    constraint = MaskConstraint(draw_disc(305, 403, 200) | kept, (SIZE, SIZE))
    clamped = constraint.clamp_to_boundary_band(to_uint8_mask(truth | extra))
    assert np.array_equal(clamped[:, :600], to_uint8_mask(truth)[:, :600])
    assert (clamped[draw_disc(700, 100, 30)] == 255).all() and not clamped[extra].any()
    assert np.array_equal(constraint.compute_prior_logits() > 0, draw_disc(305, 403, 200) | kept)


def test_constraint_edited_prediction_is_unchanged():
    predicted = cv2.GaussianBlur(to_uint8_mask(draw_disc(400, 400, 200)), (0, 0), 2)
    corrected = np.where(
        draw_disc(400, 600, 40), 0, np.maximum(predicted, to_uint8_mask(draw_disc(400, 190, 30)))
    ).astype(np.uint8)
    assert np.array_equal(
        MaskConstraint(corrected, predicted.shape).clamp_to_boundary_band(predicted) > 128, corrected > 128
    )


def draw_gear():
    return np.hypot(X - 400, Y - 400) < 250 + 25 * np.sign(np.sin(9 * np.arctan2(Y - 400, X - 400)))


@pytest.mark.parametrize("is_thresholded", [False, True])
@pytest.mark.parametrize("interpolation", [cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_NEAREST_EXACT])
@pytest.mark.parametrize("resolution", [37, 64])
def test_constraint_upsampled_mask_is_refined(resolution, interpolation, is_thresholded):
    truth = to_uint8_mask(draw_gear())
    small = cv2.resize(truth, (resolution, resolution), interpolation=cv2.INTER_AREA)
    upsampled = cv2.resize(small, truth.shape, interpolation=interpolation)
    upsampled = to_uint8_mask(upsampled > 127) if is_thresholded else upsampled
    error_before, error_after = (
        np.count_nonzero((mask > 128) != (truth > 128))
        for mask in (upsampled, MaskConstraint(upsampled, truth.shape).clamp_to_boundary_band(truth))
    )
    assert error_after < 0.3 * error_before


@pytest.mark.parametrize("truth", [draw_gear(), draw_disc(400, 400, 200)], ids=["gear", "disc"])
@pytest.mark.parametrize("seed", range(3))
def test_constraint_exact_mask_is_unchanged(truth, seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=truth.shape), (0, 0), 2 + 4 * seed)
    refined = to_uint8_mask(compute_signed_distance(truth) + noise / noise.std() > 0)
    assert np.array_equal(MaskConstraint(truth, truth.shape).clamp_to_boundary_band(refined) > 128, truth)


@pytest.mark.parametrize(
    "samples",
    [
        *(draw_disc(400, 400, 200) * value for value in (np.uint8(100), np.uint16(1), np.uint16(65535))),
        composite(draw_disc(400, 400, 200), RED, (0, 0, 0)),
        np.dstack([composite(X > 0, GRAY, GRAY), to_uint8_mask(draw_disc(400, 400, 200))]),
    ],
    ids=["uint8_100", "uint16_1", "uint16_65535", "red_on_black", "alpha"],
)
def test_constraint_array_is_read_like_its_file(tmp_path, samples):
    expected = read_mask(save_image(tmp_path / "mask.png", samples))
    assert np.array_equal(expected > 128, draw_disc(400, 400, 200))
    for array in (samples, samples.astype(np.int64)):
        assert np.array_equal(MaskConstraint(array, expected.shape).mask, expected)


def test_constraint_multiclass_array_raises():
    with pytest.raises(WigsegError, match="several classes"):
        MaskConstraint((X // 300).astype(np.uint8), X.shape)


def test_constraint_any_dtype_gives_same_mask():
    small = draw_disc(400, 400, 200)[::8, ::8]
    expected = MaskConstraint(to_uint8_mask(small), (300, 450)).mask
    assert expected.shape == (300, 450) and expected[150, 225] == 255 and expected[0, 0] == 0
    for form in (small, small.astype(np.uint8), small.astype(np.float32)):
        assert np.array_equal(MaskConstraint(form, (300, 450)).mask, expected)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (np.zeros((450, 300), np.uint8), "aspect ratio"),
        (np.zeros((3, 300, 450), np.uint8), r"\(H, W\)"),
        (np.full((300, 450), -7.0), "0 to 1"),
    ],
)
def test_constraint_invalid_shape_or_range_raises(mask, cause):
    with pytest.raises(WigsegError, match=cause):
        MaskConstraint(mask, (300, 450))


def test_matte_hair_on_textured_background_is_improved_by_network(monkeypatch):
    rng, depth = np.random.default_rng(3), (220 - np.hypot(X - 400, Y - 400)).astype(np.float32)
    truth, _ = generate_fur(depth, 0.5, rng)
    bricks = 130 + 45 * np.sign(np.sin(X / 9) * np.sin(Y / 5))[..., None] * np.ones(3)
    image, uncertain = (
        DecodedImage(composite(truth, (25, 20, 18), bricks)),
        cv2.GaussianBlur(to_uint8_mask(truth), (0, 0), 6),
    )
    masks = uncertain, to_uint8_mask(uncertain > 127)
    with_network = [compute_matte(image, mask) for mask in masks]
    monkeypatch.setattr(matting, "apply_matting_network", lambda *_: None)
    without_network = [compute_matte(image, mask) for mask in masks]
    errors = [np.abs(x[0] / 255 - truth)[np.abs(depth) < 30].mean() for x in (with_network, without_network)]
    assert errors[0] < 0.95 * errors[1] and np.array_equal(with_network[1], without_network[1])


@given(st.integers(1, 40), st.integers(1, 40))
def test_run_matting_network_any_size_gives_output_at_stride(height, width):
    rgb = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    prediction = run_matting_network(rgb, rgb[..., 0] > 128)
    assert prediction.alpha_coefficients.shape == (-(-height // OUTPUT_STRIDE), -(-width // OUTPUT_STRIDE), 4)
    assert np.isfinite(prediction.alpha_coefficients).all() and np.isfinite(prediction.alpha).all()


@pytest.mark.parametrize(("value", "is_kept"), [(40, False), (0, True)])
def test_matte_thin_gap_is_kept_only_if_confident(value, is_kept):
    body, gap = draw_disc(400, 400, 200), (X == 400) & (Y < 400)
    alpha = compute_matte(
        DecodedImage(composite(body, GRAY, WHITE)), np.where(gap & body, np.uint8(value), to_uint8_mask(body))
    )
    assert (alpha[210:390, 400] == (0 if is_kept else 255)).all()
