"""The prior: the logits that the detail branch takes as input and corrects."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wigseg.geometry.pyramid import clamp_logits
from wigseg.ops.sampling import resize_images, sample_boxes, upsample_bilinear

CONFIDENT_ERROR_LOGIT = 3.0
# (crops (B·n, 3, H, W), priors (B·n, 1, H, W), boxes (B, n, 4)) -> refined logits (B·n, 1, H, W)
RefineCrops = Callable[[Tensor, Tensor, Tensor], Tensor]


class CropBatch(NamedTuple):
    """The n training crops of each of B images."""

    boxes: Tensor  # (B, n, 4), as `sample_boxes` takes them
    images: Tensor  # (B·n, 3, H, W)
    masks: Tensor  # (B·n, 1, H, W), from 0 to 1
    valid: Tensor  # (B·n, 1, H, W), 0 on padding
    simulated_priors: Tensor  # (B·n, 1, H, W): from the pipeline; NaN selects the coarse mask
    prior_bounds: Tensor  # (B·n, 2, H, W): the prior's minimum and maximum

    @classmethod
    def from_batch(cls, batch: dict[str, Tensor], sizes: Sequence[int] | None = None) -> CropBatch:
        """With `sizes`, resize all crops to a random one of them."""
        keys = ("crops", "crop_masks", "valid", "priors", "limits")
        images, masks, valid, priors, bounds = (batch[key].flatten(0, 1) for key in keys)
        tensors = [images, masks / 255, valid.float(), priors, clamp_logits(bounds)]
        if sizes:
            size = [random.choice(sizes)] * 2
            tensors = [resize_images(x, size) for x in tensors]
        return cls(batch["boxes"], *tensors)


def compute_training_prior(
    crops: CropBatch, coarse_logits: Tensor, self_conditioning_ratio: float, refine: RefineCrops
) -> Tensor:
    """Return each crop's prior, (B·n, 1, H, W).

    Args:
        coarse_logits: Of the full images, (B, 1, h, w).
        self_conditioning_ratio: This fraction of each image's crops first goes through `refine` at half
            resolution, so that their priors have the errors that a later pass receives in inference.
    """
    size = crops.images.shape[2:]
    # Detached: crops oversample boundaries, and would miscalibrate the coarse mask.
    prior = sample_boxes(clamp_logits(coarse_logits.detach()), crops.boxes, size)
    prior = torch.where(crops.simulated_priors.isnan(), prior, clamp_logits(crops.simulated_priors))
    if crop_count := round(self_conditioning_ratio * crops.boxes.shape[1]):
        images, priors = (
            x.unflatten(0, crops.boxes.shape[:2])[:, :crop_count] for x in (crops.images, prior)
        )
        half_size = [length // 2 for length in size]
        small_images, small_priors = (resize_images(x.flatten(0, 1), half_size) for x in (images, priors))
        refined = refine(small_images, small_priors, crops.boxes[:, :crop_count])
        priors.copy_(upsample_bilinear(clamp_logits(refined), size).reshape(priors.shape))
    return prior.clamp(*crops.prior_bounds.split(1, dim=1))


def _dilate_mask(mask: Tensor, radius: int) -> Tensor:
    rows = F.max_pool2d(mask, (1, 2 * radius + 1), 1, (0, radius))
    return F.max_pool2d(rows, (2 * radius + 1, 1), 1, (radius, 0))


def compute_ignore_mask(prior: Tensor, masks: Tensor, min_width: int) -> Tensor:
    """Return 1 where `prior` is confidently wrong in a region `min_width` or more pixels wide, else 0.

    There the context branch selected another object, which a crop cannot reveal. A loss on it teaches the
    detail branch to discount every confident prior, and to add spurious components and holes along edges.
    All tensors are (N, 1, H, W).
    """
    stride = max(min_width // 4, 1)
    is_correctable = (torch.where(masks > 0.5, prior, -prior) > -CONFIDENT_ERROR_LOGIT).float()
    pooled = F.max_pool2d(is_correctable, stride, ceil_mode=True)
    wide_errors = _dilate_mask(1 - _dilate_mask(pooled, 1), 3)
    return F.interpolate(wide_errors, prior.shape[2:]) * (1 - is_correctable)
