"""The detail branch's coarse-to-fine passes."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, cast

from torch import Tensor

from wigseg.geometry.pyramid import build_pyramid, clamp_logits
from wigseg.ops.sampling import resize_images, upsample_bilinear
from wigseg.settings import InferenceSettings


class Level(NamedTuple):
    """The inputs of one pass."""

    images: Tensor  # (B, 3, H, W)
    prior: Tensor  # Logits (B, 1, h, w), of any size.
    next_images: Tensor | None  # Those of the next larger level.


def refine_pyramids(
    images: Sequence[Tensor],
    logits: Sequence[Tensor],
    settings: InferenceSettings,
    refine_levels: Callable[[list[Level]], list[Tensor]],
) -> list[Tensor]:
    """Refine each of `logits` (B, 1, h, w) on the levels of its `images` (B, 3, H, W), to (B, 1, H, W)."""
    pyramids = [pairwise([*build_pyramid(x, settings, resize_images), None]) for x in images]
    for pairs in zip(*pyramids, strict=True):
        priors = zip(pairs, map(clamp_logits, logits), strict=True)
        logits = refine_levels([Level(cast(Tensor, x), prior, next_x) for (x, next_x), prior in priors])
    if settings.resize:
        return [upsample_bilinear(x, image.shape[2:]) for x, image in zip(logits, images, strict=True)]
    return list(logits)
