"""The segmentor: its losses, grafting, and dense and tiled inference."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import pseudo_collate

from tests.helpers import build_tiny_segmentor, make_scene, randomize_norms
from wigseg.accelerate import bands
from wigseg.datasets.transforms import PackCrops, SimulateDoubt, SplitPhoto
from wigseg.geometry.tiles import find_uncertain_tiles
from wigseg.models import Refiner
from wigseg.models.heads.context_head import Context
from wigseg.models.heads.grafting import Grafting
from wigseg.models.losses.definitions import attention_guided_loss, bce_iou_loss, edge_loss, gradient_loss
from wigseg.models.refinement.tiling import refine_tiles
from wigseg.ops.mode import plain_path
from wigseg.ops.sampling import sample_boxes, upsample_bilinear


def make_batch(fill=None, shape=(120, 160), count=2):
    np.random.seed(0)
    samples = []
    for seed in range(count):
        image, mask = make_scene(shape, seed)
        sample = {"img": image, "mask": mask if fill is None else np.full_like(mask, fill)}
        samples.append(PackCrops()(SplitPhoto(32, crop_size=64, on_edge=1, native=1)(sample)))
    return pseudo_collate(samples)


def amplify_correction(model):
    """Return the model in float64, with a correction large enough to expose a seam."""
    torch.nn.init.normal_(model.decoder.pixel_head.convs[1].conv.weight, std=0.1)
    return randomize_norms(model).double().eval()


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("loss_coarse", {"context"}),
        ("loss_mask", {"context", "detail", "attention", "pixels"}),
        ("loss_attention", {"context", "detail", "attention", "matrix"}),
        ("loss_detail_side", {"detail"}),
        ("loss_context_side", {"context"}),
    ],
)
def test_loss_term_backward_reaches_expected_modules(term, expected):
    model = build_tiny_segmentor()
    model(**make_batch(), mode="loss")[term].backward()
    grafting = model.decoder.grafting
    modules = {"context": model.context, "detail": model.detail, "attention": grafting.key}
    modules |= {"matrix": grafting.matrix_convs, "pixels": model.decoder.pixel_head}
    reached = {
        name
        for name, module in modules.items()
        if any(p.grad is not None and p.grad.any() for p in module.parameters())
    }
    assert reached == expected


@pytest.mark.parametrize("fill", [0, 255, None])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_loss_in_mixed_precision_has_finite_gradients(fill, dtype):
    model = build_tiny_segmentor(train_cfg={"edge_weight": 1, "gradient_weight": 1, "rehearse": 0.5})
    with torch.autocast("cpu", dtype):
        losses = model(**make_batch(fill, count=1), mode="loss")
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
    assert (losses["loss_attention"] == 0) == (fill is not None)
    sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_loss_ignores_labels_on_padding():
    model, data = build_tiny_segmentor(), make_batch(shape=(40, 52))
    before = model(**data, mode="loss")
    for masks, valid in zip(data["data_samples"]["crop_masks"], data["data_samples"]["valid"], strict=True):
        assert not valid.all()
        masks[~valid] = 255 - masks[~valid]
    torch.testing.assert_close(model(**data, mode="loss"), before)


def test_norm_momentum_scales_running_mean_updates():
    means = []
    for momentum in (None, 0.01):
        torch.manual_seed(0)
        model = build_tiny_segmentor(train_cfg={"norm_momentum": momentum})
        model(**make_batch(), mode="loss")
        means.append(torch.cat([value for name, value in model.named_buffers() if "running_mean" in name]))
    assert means[0].any()
    torch.testing.assert_close(means[1], means[0] / 10)


def test_freeze_context_disables_context_gradients_and_loss():
    model = build_tiny_segmentor(train_cfg={"freeze_context": True}).train()
    losses = model(**make_batch(), mode="loss")
    assert "loss_coarse" not in losses and not model.context_head.training
    assert all(
        weight.requires_grad != name.startswith("context") for name, weight in model.named_parameters()
    )


def test_loss_gradients_on_fast_path_match_reference():
    model, data, gradients = build_tiny_segmentor().double(), make_batch(), []
    for mode in (nullcontext, plain_path):
        with mode():
            loss = sum(model(**data, mode="loss").values())
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


def test_bce_iou_loss_matches_closed_form():
    masks = torch.tensor([1.0, 1, 0, 0]).reshape(1, 1, 2, 2)
    assert bce_iou_loss(torch.zeros_like(masks), masks).item() == pytest.approx(
        np.log(2) + 1 - (1 + 1) / (3 + 1)
    )


def test_edge_loss_has_gradient_within_radius():
    masks = (torch.arange(20) >= 10).float().expand(1, 1, 8, 20)
    logits = (12 * masks - 6).requires_grad_()
    loss = edge_loss(logits, masks, torch.ones_like(masks))
    loss.backward()
    assert loss.item() == pytest.approx(np.log1p(np.exp(-6)) + 1 / (1 + np.exp(6)), rel=1e-3)
    assert edge_loss(0 * logits, 0 * masks, torch.ones_like(masks)).item() == pytest.approx(np.log(2) + 0.5)
    assert logits.grad[0, 0].all(0).nonzero().flatten().tolist() == list(range(7, 13))


def test_gradient_loss_penalizes_speckle_but_not_constant_error():
    masks, valid = torch.zeros(1, 1, 6, 6), torch.ones(1, 1, 6, 6)
    checkerboard = 40.0 * ((torch.arange(6)[:, None] + torch.arange(6)) % 2 - 0.5).expand_as(masks)
    assert gradient_loss(0 * checkerboard, masks, valid) == 0
    assert gradient_loss(checkerboard, masks, valid).item() == pytest.approx(2)
    assert gradient_loss(checkerboard, (checkerboard > 0).float(), valid).item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("train_cfg", [{}, {"rehearse": 1}, {"crop_sizes": (64,)}])
def test_loss_passes_prior_bounds_to_detail_branch(train_cfg):
    image, mask = make_scene()
    sample = SimulateDoubt(p=1)(SplitPhoto(32, crop_size=64)({"img": image, "mask": mask}))
    sample["crops"][0].logit_bounds[:] = 1.5
    model, recorded = build_tiny_segmentor(train_cfg=train_cfg), []
    model.detail.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0][0, 3]))
    assert sum(model(**pseudo_collate([PackCrops()(sample)]), mode="loss").values()).isfinite()
    torch.testing.assert_close(recorded[-1], torch.full((64, 64), 0.75).tanh())


def test_coarse_gain_scales_prior_in_training_and_inference():
    image, mask = make_scene((64, 64))
    sample = PackCrops()(SplitPhoto(32, crops=1, crop_size=64, native=1)({"img": image, "mask": mask}))
    model, recorded = build_tiny_segmentor(coarse_gain=3).eval(), []
    model.detail.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0][:, 3:]))
    model(**pseudo_collate([sample]), mode="loss")
    model(sample["inputs"]["crops"])
    coarse = upsample_bilinear(model.extract_feat(sample["inputs"]["crops"]).logits, (64, 64))
    torch.testing.assert_close(recorded, 2 * [(3 * coarse / 2).tanh()], rtol=0, atol=1e-4)


def test_grafting_and_attention_loss_match_definitions():
    grafting = randomize_norms(Grafting(8, heads=2, window_size=None)).eval()
    detail, context, auxiliary_logits = (
        torch.randn(1, 8, 3, 3),
        torch.randn(1, 8, 3, 3),
        torch.randn(2, 1, 1, 3, 3),
    )
    masks = torch.rand(1, 1, 3, 3)
    d, c = (F.layer_norm(x[0].flatten(1).T, (8,)) for x in (detail, context))
    q, k, v = (x.reshape(9, 2, 4) for x in (grafting.query(d), grafting.key(c), grafting.value(d)))
    y = (torch.einsum("ihc,jhc->hij", q, k) / 2).softmax(-1)
    z = grafting.projection(torch.einsum("hij,jhc->ihc", y, v).flatten(1)).T.reshape(1, 8, 3, 3) + detail
    torch.testing.assert_close(grafting(detail, context), z + grafting.convs(z))

    g, a, b = (torch.outer(m.flatten(), m.flatten()) for m in (masks, *auxiliary_logits.sigmoid()))
    bce = F.binary_cross_entropy(grafting.matrix_convs((y + y.mT)[None])[0, 0].sigmoid(), g, reduction="none")
    expected = ((1 + ((g - a).abs() + (g - b).abs()) / 2) * bce).mean()
    actual = attention_guided_loss(
        grafting, (detail, context), tuple(auxiliary_logits), masks, torch.ones_like(masks)
    )
    torch.testing.assert_close(actual, expected)


def test_attention_loss_moves_matrix_toward_mask_affinity():
    grafting = Grafting(16, heads=2, window_size=4)
    masks = (torch.rand(4, 1, 4, 4) > 0.5).float()
    features = tuple(masks * torch.randn(16, 1, 1) + 0.3 * torch.randn(4, 16, 4, 4) for _ in range(2))
    truth = masks.flatten(1)[:, :, None] * masks.flatten(1)[:, None]

    def compute_distance():
        matrix = grafting.attention_matrix(*features, torch.arange(4), torch.ones(4, 16, dtype=torch.bool))
        return (matrix.sigmoid() - truth).abs().mean()

    before, optimizer = compute_distance(), torch.optim.Adam(grafting.parameters(), 0.03)
    for _ in range(80):
        optimizer.zero_grad()
        attention_guided_loss(
            grafting, features, (0 * masks, 0 * masks), masks, torch.ones_like(masks)
        ).backward()
        optimizer.step()
    assert compute_distance() < before / 3


def test_decode_depends_on_context_and_prior():
    model, crop = amplify_correction(build_tiny_segmentor()), torch.randint(256, (1, 3, 64, 64))
    prior, features = torch.randn(1, 1, 64, 64).double(), torch.randn(1, 16, 8, 8).double()

    def compute_correction(features, prior):
        return model.decode(Context(features, prior), crop, prior, torch.tensor([[[0, 0, 1, 1]]])).correction

    baseline, changed = compute_correction(features, prior), features.clone()
    changed[..., :4] *= -1
    by_context = (compute_correction(changed, prior) - baseline).abs()
    assert by_context[..., :16].mean() > 10 * by_context[..., -4:].mean() >= 0  # The effect is local.
    assert by_context.mean() > 1e-3 and (compute_correction(features, -prior) - baseline).abs().mean() > 1e-2


def test_refine_crops_aligned_crop_interior_matches_full_image():
    model = amplify_correction(build_tiny_segmentor())
    image = torch.randint(256, (1, 3, 50, 1000), dtype=torch.uint8)
    with torch.no_grad():
        context = model.extract_feat(image)
        box = torch.tensor([[[0.128, 0, 0.9, 1]]], dtype=torch.float64)
        crop = model.refine_crops(
            context, image[..., 128:900], sample_boxes(context.logits, box, (50, 772)), box
        )
        full_image_logits = model.encode_decode(image)[..., 128:900]
    torch.testing.assert_close(crop[..., 256:-256], full_image_logits[..., 256:-256], rtol=0, atol=1e-6)
    assert not torch.allclose(crop, full_image_logits)


@pytest.mark.parametrize("shape", [(301, 131), (1, 1), (7, 400)])
def test_forward_in_row_chunks_matches_reference(shape, monkeypatch):
    monkeypatch.setattr(bands, "CPU_CHUNK_ELEMENTS", 1024)
    model = amplify_correction(build_tiny_segmentor(test_cfg={"passes": (100,)}))
    images = torch.randint(256, (2, 3, *shape), dtype=torch.uint8)
    with torch.no_grad():
        fast = model(images)
        with plain_path():
            torch.testing.assert_close(fast, model(images), rtol=0, atol=1e-6)
    assert fast.shape == (2, 1, *shape)


@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 40), st.integers(1, 40), st.integers(4, 40))
def test_find_uncertain_tiles_covers_every_uncertain_pixel(height, width, rows, columns, tile):
    logits = torch.where(torch.rand(1, 1, rows, columns) < 0.03, 8.0, -8.0)
    is_uncertain = upsample_bilinear(logits, (height, width))[0, 0].abs() < 4
    for top, left in find_uncertain_tiles(logits[0, 0].numpy(), (height, width), tile, 4):
        is_uncertain[top : top + tile, left : left + tile] = False
    assert not is_uncertain.any()


@pytest.mark.parametrize("column", [100, 141, 207])
def test_tile_on_vertical_edge_is_aligned_and_centered(column):
    logits = torch.where(torch.arange(400) < column, 8.0, -8.0).expand(96, -1)
    ((_, left),) = find_uncertain_tiles(logits.numpy(), (96, 400), 96, 4)
    assert left % 16 == 0 and abs(left + 48 - column) <= 9


def test_refine_tiles_blends_halos_and_preserves_other_pixels():
    logits, image = torch.full((1, 1, 30, 40), -8.0), torch.rand(1, 3, 300, 400)
    logits[..., 25:, 30:] = 8
    prior = upsample_bilinear(logits, (300, 400))

    def refine(crops, priors, boxes):
        torch.testing.assert_close(sample_boxes(logits, boxes, crops.shape[2:]), priors, rtol=0, atol=1e-3)
        return 100 + crops[:, :1]

    origins = find_uncertain_tiles(logits[0, 0].numpy(), (300, 400), tile=32, confidence_threshold=4)
    result = refine_tiles(image, logits, refine, origins, tile=32, halo=8)
    is_uncertain = prior.abs() < 4
    torch.testing.assert_close(result[is_uncertain], 100 + image[:, :1][is_uncertain])
    assert (result == prior).float().mean() > 0.85
    assert max(result.diff(dim=axis).abs().max() for axis in (2, 3)) < 30  # A seam would jump by 100.


@pytest.mark.parametrize(("width", "expected"), [(50, [50]), (100, [64, 100]), (400, [100, 400])])
def test_pyramid_sizes_are_distinct_and_within_factor_four(width, expected):
    model, recorded = build_tiny_segmentor(test_cfg={"passes": (64,)}).eval(), []
    model.detail.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0].shape[3]))
    model(torch.zeros(1, 3, 20, width))
    assert recorded == expected


def test_refiner_skips_tiles_only_in_last_pass():
    model, recorded = build_tiny_segmentor(test_cfg={"passes": (64,)}).eval(), []
    torch.nn.init.constant_(model.context_head.to_logits.conv.bias, -50)
    model.detail.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0].shape[2:]))
    assert Refiner(model)(torch.zeros(100, 200, 3, dtype=torch.uint8)).max() == 0
    assert recorded == [(32, 64)]
