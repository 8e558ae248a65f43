"""The input of a loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch.nn.functional as F
from torch import Tensor

from wigseg.models.heads.context_head import Context
from wigseg.models.heads.decoder import Decoded


@dataclass
class CropStep:
    """The inputs and outputs of the detail branch for N crops. Masks range from 0 to 1."""

    photos: Tensor  # (N, 3, H, W), RGB from 0 to 255
    masks: Tensor  # (N, 1, H, W)
    valid: Tensor  # (N, 1, H, W): 0 where a crop is padding, otherwise 1
    prior: Tensor  # (N, 1, H, W): the prior logits
    decoded: Decoded
    confidence_threshold: float  # Inference skips tiles in which every |logit| reaches this.

    @cached_property
    def logits(self) -> Tensor:
        """The refined logits, (N, 1, H, W) in float32 or better."""
        return self.prior + self.decoded.correction

    def downsample_masks(self, stride: int) -> tuple[Tensor, Tensor]:
        """Return the masks averaged over the valid pixels at `stride`, and 1 where there are any."""
        foreground_fraction, valid_fraction = (
            F.avg_pool2d(x, stride, ceil_mode=True) for x in (self.masks * self.valid, self.valid)
        )
        return foreground_fraction / valid_fraction.clamp(min=1e-6), (valid_fraction > 0).float()


@dataclass
class Step:
    """One training step on B images."""

    batch: dict[str, Tensor]  # The pipeline's outputs, stacked along the batch axis.
    context: Context
    crops: CropStep | None  # None for a model without a detail branch.
    maps: Sequence[Tensor] = ()  # The context branch's feature maps, each (B, Cᵢ, hᵢ, wᵢ).
