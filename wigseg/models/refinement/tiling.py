"""Runs the detail branch only where the prior is uncertain. `crop_plans` does the same on a GPU."""

from functools import cache

import torch
from torch import Tensor

from wigseg.geometry.tiles import (
    CPU_BATCH_PIXELS,
    compute_crop_origins,
    compute_halo_weights,
    find_foreground_box,
    normalize_boxes,
)
from wigseg.models.priors import RefineCrops
from wigseg.ops.sampling import upsample_bilinear


def refine_at_origins(
    image: Tensor, prior: Tensor, refine: RefineCrops, origins: Tensor, crop_size: Tensor
) -> Tensor:
    """Return the refined logits (N, 1, *crop_size) of the crops at `origins` (N, 2).

    Args:
        image, prior: RGB (1, 3, H, W) and logits (1, 1, H, W).
    """
    image_size, (height, width) = torch.tensor(image.shape[2:]).double(), crop_size.tolist()
    boxes = normalize_boxes(torch.cat([origins, origins + crop_size], dim=1), image_size).to(prior)
    crops, priors = (
        torch.cat([x[:, :, top : top + height, left : left + width] for top, left in origins.tolist()])
        for x in (image, prior)
    )
    return refine(crops, priors, boxes[None])


def refine_foreground_box(
    image: Tensor, logits: Tensor, refine: RefineCrops, confidence_threshold: float
) -> Tensor:
    """As `refine_tiles`, in one crop that contains every pixel that is not confident background."""
    result = upsample_bilinear(logits, image.shape[2:])
    if corners := find_foreground_box((result[0, 0] > -confidence_threshold).cpu().numpy()):
        starts, ends = map(torch.from_numpy, corners)
        (top, left), (bottom, right) = starts.tolist(), ends.tolist()
        refined = refine_at_origins(image, result, refine, starts[None], ends - starts)
        result[:, :, top:bottom, left:right] = refined
    return result


def refine_tiles(
    image: Tensor, logits: Tensor, refine: RefineCrops, origins: list[tuple[int, int]], tile: int, halo: int
) -> Tensor:
    """Upsample `logits` (1, 1, h, w) to the size of `image` (1, 3, H, W), and refine the tiles at `origins`.

    Each tile's crop has `halo` more pixels in every direction, across which it is blended in.
    """
    result, image_size = upsample_bilinear(logits, image.shape[2:]), torch.tensor(image.shape[2:])
    if not origins:
        return result
    crop_size = image_size.clamp(max=tile + 2 * halo)
    crop_origins = compute_crop_origins(torch.tensor(origins), crop_size, image_size, halo)
    height, width = crop_size.tolist()
    batch_size = max(CPU_BATCH_PIXELS // (height * width), 1)
    refined: list[Tensor] = []
    for batch_origins in crop_origins.split(batch_size):
        refined += refine_at_origins(image, result, refine, batch_origins, crop_size).unbind()

    @cache
    def compute_weights(length: int, tile_offset: int) -> Tensor:
        return compute_halo_weights(torch.arange(length).to(result) - tile_offset, tile, halo)

    # Blending comes last, since overlapping crops must read the unrefined logits.
    for crop, (y, x), (top, left) in zip(refined, origins, crop_origins.tolist(), strict=True):
        weights = torch.outer(compute_weights(height, y - top), compute_weights(width, x - left))
        result[0, :, top : top + height, left : left + width].lerp_(crop, weights)
    return result
