"""The global and zoom passes, and the refiner's arguments."""

from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import build_tiny_segmentor
from wigseg import WigsegError
from wigseg.geometry.zoom import find_rois
from wigseg.models import Context, Refiner
from wigseg.models.refinement.tiling import refine_foreground_box
from wigseg.ops.sampling import resize_images, sample_boxes, upsample_bilinear


def build_brightness_model():
    """Its context is the brightness of a 24×24 input, so its only error is the resolution."""
    model, calls = build_tiny_segmentor(detail=None).eval(), []

    def extract_feat(images):
        calls.append(images.shape[2:])
        logits = resize_images(images[:, :1].float(), (24, 24)) / 16 - 8
        return Context(logits, logits)

    model.extract_feat = extract_feat
    return model, calls


def draw_discs(*discs):
    y, x = np.indices((300, 500))
    mask = np.any([np.hypot(y - row, x - column) < radius for row, column, radius in discs], axis=0)
    return torch.from_numpy(np.dstack([255 * mask.astype(np.uint8)] * 3)), mask


def test_zoom_pass_distant_objects_reduces_error():
    (model, calls), (image, truth) = build_brightness_model(), draw_discs((70, 90, 45), (240, 470, 50))
    global_mask, zoomed_mask = (
        Refiner(model, precision="float32")(image, second_look=is_enabled) for is_enabled in (False, True)
    )
    assert len(calls) == 1 + 3
    errors = [np.abs(mask.numpy() / 255 - truth).mean() for mask in (global_mask, zoomed_mask)]
    assert errors[1] < 0.6 * errors[0]


@pytest.mark.parametrize(("radius", "count"), [(0, 1), (230, 2)])
def test_zoom_pass_runs_only_with_foreground(radius, count):
    model, calls = build_brightness_model()
    Refiner(model, second_look=True)(draw_discs((150, 250, radius))[0])
    assert len(calls) == count


@pytest.mark.parametrize("is_vertical", [False, True])
@pytest.mark.parametrize("column", [300, 1505, 5900])  # The second lies where two strips meet.
def test_global_pass_panorama_localizes_object(column, is_vertical):
    y, x = np.indices((100, 6011))
    truth = np.hypot(y - 45, x - column) < 40
    truth = truth.T if is_vertical else truth
    image, (model, _) = (
        torch.from_numpy(np.dstack([255 * truth.astype(np.uint8)] * 3)),
        build_brightness_model(),
    )
    global_mask, zoomed_mask = (
        Refiner(model, second_look=is_enabled)(image).numpy() > 128 for is_enabled in (False, True)
    )
    assert not global_mask.any() and (zoomed_mask & truth).sum() / (zoomed_mask | truth).sum() > 0.85


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 40), st.integers(1, 9000))
def test_find_rois_returns_disjoint_boxes_inside_image(seed, rows, columns, width):
    logits = torch.rand(rows, columns, generator=torch.Generator().manual_seed(seed)).gt(0.99) * 16.0 - 8
    boxes = find_rois(logits.numpy(), (500, width))
    assert all(0 <= b.left < b.right <= 1 and 0 <= b.top < b.bottom <= 1 for b in boxes)
    assert (len(boxes) > 0) == (logits.max() > 0) and len(boxes) <= 3
    for first, second in combinations(boxes, 2):
        overlap = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
        assert overlap.min() <= 0


def test_refiner_reused_context_and_call_settings_have_no_side_effects():
    refiner, image = (
        Refiner(build_tiny_segmentor().eval(), precision="float32"),
        draw_discs((150, 250, 80))[0],
    )
    before, calls = refiner(image), []
    context = refiner.look(image)
    refiner.model.context.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(refiner(image, context), before)
    assert not torch.equal(refiner(image, context, coarse_only=True), before) and not calls
    assert torch.equal(refiner(image), before)


def test_refiner_prior_replaces_coarse_mask():
    image, truth = draw_discs((150, 250, 80))
    prior = torch.from_numpy(16 * truth - 8).float()
    for settings in ({}, {"flip": True}, {"passes": (300,)}):
        mask = Refiner(build_tiny_segmentor().eval())(image, prior=prior, **settings).numpy()
        assert np.abs(mask / 255 - truth).mean() < 0.005


@pytest.mark.parametrize(
    "settings",
    [
        {"dence": True},
        {"tile": 0},
        {"cnn_side": -1},
        {"halo": -1},
        {"passes": 1280},
        {"resize": (1, 2, 3)},
        {"precision": "half"},
    ],
)
def test_refiner_invalid_setting_raises_error_with_name(settings):
    with pytest.raises(WigsegError, match=next(iter(settings))):
        Refiner(build_tiny_segmentor(), **settings)


@pytest.mark.parametrize("foreground_slice", [np.s_[12:16, 20:25], np.s_[25:, 36:], np.s_[:0]])
def test_refine_foreground_box_covers_object_and_skips_distant_background(foreground_slice):
    logits, image = torch.full((1, 1, 30, 40), -8.0), torch.rand(1, 3, 300, 400)
    logits[0, 0][foreground_slice] = 8
    prior = upsample_bilinear(logits, (300, 400))

    def refine(crops, priors, boxes):
        torch.testing.assert_close(sample_boxes(logits, boxes, crops.shape[2:]), priors, rtol=0, atol=1e-3)
        return 100 + crops[:, :1]

    result = refine_foreground_box(image, logits, refine, confidence_threshold=4)
    torch.testing.assert_close(result[prior > -8], 100 + image[:, :1][prior > -8])
    assert (result == prior).float().mean() > 0.75
