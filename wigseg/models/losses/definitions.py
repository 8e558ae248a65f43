"""The losses' formulas. All are accumulated in float32, and `valid` is 0 where a crop is padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wigseg.accelerate.devices import is_accelerator


def _compute_masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    return (values * valid).sum() / valid.sum().clamp(min=1)


def _apply_box_filter(x: Tensor, radius: int) -> Tensor:
    size = 2 * radius + 1
    rows = F.avg_pool2d(x, (1, size), 1, (0, radius), count_include_pad=False)
    return F.avg_pool2d(rows, (size, 1), 1, (radius, 0), count_include_pad=False)


def compute_soft_iou(probabilities: Tensor, masks: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """(B, K, H, W) against masks (B, 1, H, W) -> (intersection + 1) / (union + 1), (B, K)."""
    predicted = probabilities * weights
    intersection = (predicted * masks).sum((2, 3))
    union = (predicted + masks * weights).sum((2, 3)) - intersection
    return (intersection + 1) / (union + 1)


def bce_iou_loss(logits: Tensor, masks: Tensor, valid: Tensor | None = None) -> Tensor:
    """Binary cross-entropy plus each image's soft IoU loss. All three are (B, 1, H, W)."""
    logits = logits.float()
    valid = torch.ones_like(masks) if valid is None else valid
    bce = _compute_masked_mean(F.binary_cross_entropy_with_logits(logits, masks, reduction="none"), valid)
    return bce + (1 - compute_soft_iou(logits.sigmoid(), masks, valid)).mean()


def compute_boundary_weights(masks: Tensor, gain: float) -> Tensor:
    """1 + gain·|mask − its local mean| (Wei et al., AAAI 2020), which is highest on thin parts and gaps."""
    radius = max(masks.shape[2] // 24, 1)
    return 1 + gain * (_apply_box_filter(masks, radius) - masks).abs()


def multi_mask_losses(
    candidates: Tensor, predicted_ious: Tensor, masks: Tensor, relaxation: float
) -> dict[str, Tensor]:
    """The winner-takes-all loss of all candidates but the first, and the error of every predicted IoU.

    Args:
        candidates, predicted_ious: Logits (B, 1 + K, H, W), and (B, 1 + K).
        masks: (B, 1, H, W).
        relaxation: The weight of the candidates' mean loss, beside that of the best candidate.
    """
    logits = candidates[:, 1:]
    bce = F.binary_cross_entropy_with_logits(logits, masks.expand_as(logits), reduction="none").mean((2, 3))
    losses = bce + 1 - compute_soft_iou(logits.sigmoid(), masks)  # (B, K)
    ious = compute_soft_iou((candidates > 0).float(), masks)
    return {
        "best_mask": torch.lerp(losses.amin(1), losses.mean(1), relaxation).mean(),
        # Quadratic for small errors only, so that the rare failures do not dominate the ranking of the rest.
        "predicted_iou": F.smooth_l1_loss(predicted_ious, ious, beta=0.2),
    }


def edge_loss(logits: Tensor, masks: Tensor, valid: Tensor, radius: int = 3) -> Tensor:
    """BCE plus absolute error near the true edge and wherever the prediction is mixed or uncertain.

    A mean over all pixels underweights the edge. With only the true edge, uncertainty elsewhere would have
    almost no loss, and image texture would leak into the mask.
    """
    logits = logits.float()
    predicted, window_size = logits.sigmoid(), 2 * radius + 1
    local_means = _apply_box_filter(torch.cat([(masks > 0.5).float(), predicted.detach()], dim=1), radius)
    is_mixed = ((local_means - 0.5).abs() < 0.5 - 0.9 / window_size**2).any(1, keepdim=True)
    errors = F.binary_cross_entropy_with_logits(logits, masks, reduction="none") + (predicted - masks).abs()
    return _compute_masked_mean(errors, valid * is_mixed)


def gradient_loss(logits: Tensor, masks: Tensor, valid: Tensor) -> Tensor:
    """The total variation of the error: low for a smooth region, high for speckle."""
    error = (logits.float().sigmoid() - masks) * valid
    return error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()


def confident_correction_loss(
    correction: Tensor, prior: Tensor, masks: Tensor, valid: Tensor, threshold: float
) -> Tensor:
    """The correction's magnitude where the prior is confident and correct, so that skipping has no seam."""
    is_confident = torch.where(masks > 0.5, prior, -prior) >= threshold
    return _compute_masked_mean(correction.float().abs() * is_confident, valid)


def attention_guided_loss(
    grafting: Any,
    features: tuple[Tensor, Tensor],
    auxiliary_logits: tuple[Tensor, Tensor],
    masks: Tensor,
    valid: Tensor,
    include_uniform: bool = False,
) -> Tensor:
    """Pulls the cross-attention matrix toward the mask's, most where the two branches are wrong.

    Args:
        grafting: A module with `Grafting`'s methods `grid` and `attention_matrix`.
        features: The detail and context features that were grafted, (B, C, h, w).
        auxiliary_logits: Predicted from each of `features`, (B, 1, h, w).
        masks, valid: On the same grid.
        include_uniform: Also count windows that have one class only, as PGNet does.
    """
    grid = grafting.grid(masks)
    planes = torch.cat([valid, masks, *(x.detach().float().sigmoid() for x in auxiliary_logits)], dim=1)
    tokens = grid.partition(planes.permute(0, 2, 3, 1))  # (windows, n, 4)
    is_valid, is_foreground = tokens[..., 0] > 0, tokens[..., 1] > 0.5
    # Rows of a softmax cannot distinguish an all-foreground window from an all-background one.
    is_mixed = (is_valid & is_foreground).any(1) & (is_valid & ~is_foreground).any(1)
    windows, is_counted = _select_windows(is_mixed | include_uniform)
    if not len(windows):  # Zero, but in the autograd graph: distributed training expects every gradient.
        return 0 * torch.stack([weight.sum() for weight in grafting.parameters()]).sum()

    # If no window counts, the one that runs may be all padding, and its softmax would be NaN.
    logits = grafting.attention_matrix(*features, windows, is_valid[windows] | ~is_counted[0]).float()
    vectors = tokens[windows].permute(2, 0, 1)  # (4, m, n)
    is_valid_pair, target, detail_affinity, context_affinity = vectors[..., :, None] * vectors[..., None, :]
    weight = 1 + ((target - detail_affinity).abs() + (target - context_affinity).abs()) / 2
    errors = weight * F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return _compute_masked_mean(errors, is_valid_pair * is_counted[:, None, None])


def _select_windows(is_selected: Tensor) -> tuple[Tensor, Tensor]:
    """bool (windows,) -> indices (m,), and bool (m,) that is true once for each selected window.

    A GPU would have to wait for the count, so there m is that of all windows. The selected ones repeat, which
    keeps the others out of BatchNorm's statistics.
    """
    if not is_accelerator(is_selected.device):
        indices = is_selected.nonzero()[:, 0]
        return indices, is_selected[indices]
    ranks, count = torch.arange(len(is_selected), device=is_selected.device), is_selected.sum()
    return (~is_selected).byte().argsort(stable=True)[ranks % count.clamp(min=1)], ranks < count
