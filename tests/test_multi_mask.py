"""Several masks with a predicted IoU, and the losses of the context branch."""

import numpy as np
import pytest
import torch
from mmengine.dataset import default_collate, pseudo_collate
from scipy import ndimage

from tests.helpers import build_tiny_segmentor, make_scene
from wigseg import WigsegError
from wigseg.datasets.transforms import PackCrops, SplitPhoto
from wigseg.models import MultiMaskHead, Refiner
from wigseg.models.losses.definitions import bce_iou_loss, compute_boundary_weights, multi_mask_losses


def pack_scenes(collate):
    samples = [dict(zip(("img", "mask"), make_scene(seed=seed), strict=True)) for seed in range(2)]
    return collate([PackCrops()(SplitPhoto(32, crops=0)(sample)) for sample in samples])


def test_multi_mask_head_ambiguous_part_is_all_or_none():
    """The same input is labelled with its second part in 70% of the samples."""
    head = MultiMaskHead((3, 8), (1, 16), channels=(16, 16, 8), attention_layers=1)
    maps, masks = [torch.randn(1, 3, 32, 32), torch.randn(1, 8, 2, 2)], torch.zeros(10, 1, 16, 16)
    masks[..., :8, :8] = masks[:7, :, 8:, :8] = 1
    optimizer = torch.optim.Adam(head.parameters(), 5e-3)
    for _ in range(150):
        context = head(maps)
        candidates, ious = context.candidates.expand(10, -1, -1, -1), context.predicted_ious.expand(10, -1)
        mean_loss = torch.nn.functional.binary_cross_entropy_with_logits(candidates[:, :1], masks)
        optimizer.zero_grad()
        (mean_loss + sum(multi_mask_losses(candidates, ious, masks, 0.05).values())).backward()
        optimizer.step()
    context = head.eval()(maps)
    mean_mask, *others = context.candidates[0, :, 9:, :7].sigmoid().mean((1, 2)).tolist()
    assert mean_mask == pytest.approx(0.7, abs=0.1) and min(others) < 0.1 and max(others) > 0.9
    assert (context.logits > 0).eq(masks[0]).float().mean() > 0.98


def test_multi_mask_losses_match_numpy():
    logits, predicted_ious = 3 * torch.randn(2, 3, 6, 5), torch.rand(2, 3)
    masks = (torch.rand(2, 1, 6, 5) > 0.5).float()
    truth, probabilities = masks.numpy(), 1 / (1 + np.exp(-logits.numpy()))

    def compute_iou(x):
        return ((x * truth).sum((2, 3)) + 1) / ((x + truth - x * truth).sum((2, 3)) + 1)

    bce = -np.log(np.where(truth, probabilities, 1 - probabilities)).mean((2, 3))
    candidate_losses = (bce + 1 - compute_iou(probabilities))[:, 1:]
    errors = np.abs(compute_iou(probabilities > 0.5) - predicted_ious.numpy())
    losses = multi_mask_losses(logits, predicted_ious, masks, 0.25)
    assert losses["best_mask"].item() == pytest.approx(
        (0.75 * candidate_losses.min(1) + 0.25 * candidate_losses.mean(1)).mean(), 1e-4
    )
    expected = np.where(errors < 0.2, errors**2 / 0.4, errors - 0.1).mean()
    assert losses["predicted_iou"].item() == pytest.approx(expected, 1e-4)


def test_multi_mask_head_without_pixels_names_setting():
    with pytest.raises(WigsegError, match="with_pixels=True"):
        build_tiny_segmentor(context_head={"type": "MultiMaskHead"})


def test_boundary_weights_match_scipy_and_raise_cost_of_thin_part():
    masks = torch.zeros(1, 1, 72, 72)
    masks[..., 10:40, 10:40] = masks[..., 25, 40:60] = 1
    weights, truth = compute_boundary_weights(masks, 5), masks[0, 0].numpy()
    np.testing.assert_allclose(
        weights[0, 0], 1 + 5 * abs(ndimage.uniform_filter(truth, 7) - truth), atol=1e-5
    )
    logits = torch.full_like(masks, -8)
    logits[..., 10:40, 10:40] = 8
    assert bce_iou_loss(logits, masks, weights) > 2 * bce_iou_loss(logits, masks)


def test_loss_is_equal_for_stacked_and_listed_samples():
    model = build_tiny_segmentor(detail=None).eval()
    stacked, listed = (model.loss(**pack_scenes(collate)) for collate in (default_collate, pseudo_collate))
    torch.testing.assert_close(stacked, listed)


def test_view_sizes_and_global_size_set_context_input_size():
    model, sizes = build_tiny_segmentor(detail=None, train_cfg={"view_sizes": (16, 48)}), []
    model.context.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2]))
    for _ in range(24):
        model.loss(**pack_scenes(pseudo_collate))
    assert set(sizes) == {16, 48}
    sizes.clear()
    model.context_head.to_logits.conv.bias.data += 20
    Refiner(model.eval(), second_look=True, global_size=24)(torch.from_numpy(make_scene()[0]))
    assert sizes == [24, 32]
