"""The matting network's losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

FRACTIONAL_ALPHA_RANGE = (0.06, 0.94)
MIN_FRACTIONAL_DENSITY = 0.3  # Of fractional pixels in a 14×14 window. A hard edge across it gives about 0.2.
MIN_ISOLATED_DENSITY = 0.1  # The same, for fractional pixels with no opaque pixel nearby.
TRANSITION_WEIGHT = 3  # The weight of a pixel in the transition region; other pixels have 1.


def compute_transition_mask(alpha: Tensor) -> Tensor:
    """The true alpha (N, 1, H, W) -> 1 in and around hair, fur and blur, else 0, at stride 2."""
    low, high = FRACTIONAL_ALPHA_RANGE
    fractional = F.avg_pool2d(((alpha > low) & (alpha < high)).float(), 2, ceil_mode=True)
    is_dense = F.avg_pool2d(fractional, 7, 1, 3, count_include_pad=False) > MIN_FRACTIONAL_DENSITY
    is_isolated = (fractional > 0) & (F.max_pool2d(F.avg_pool2d(alpha, 2, ceil_mode=True), 5, 1, 2) < 0.7)
    has_isolated = F.avg_pool2d(is_isolated.float(), 7, 1, 3) > MIN_ISOLATED_DENSITY
    return F.max_pool2d((is_dense | has_isolated).float(), 11, 1, 5)


def matting_losses(
    alpha: Tensor, transition_logits: Tensor, target: Tensor, valid: Tensor
) -> dict[str, Tensor]:
    """Return the losses of the alpha, of its gradient and of the transition region.

    Args:
        alpha: The unclamped prediction, (N, 1, H, W) like `target` and `valid`.
        transition_logits: The prediction of `compute_transition_mask(target)`.
    """
    transition = compute_transition_mask(target)
    # Overshooting a target of 0 or 1 has no loss, which leaves a margin for noise.
    alpha = torch.where(target >= 1, alpha.clamp(max=1), torch.where(target <= 0, alpha.clamp(min=0), alpha))
    error = (alpha - target) * valid
    weight = 1 + (TRANSITION_WEIGHT - 1) * F.interpolate(transition, target.shape[2:])
    return {
        "loss_alpha": 10 * (weight * (error.abs() / 2 + error.square())).mean(),
        "loss_gradient": 10 * (error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()),
        "loss_softness": 3 * F.binary_cross_entropy_with_logits(transition_logits, transition),
    }
