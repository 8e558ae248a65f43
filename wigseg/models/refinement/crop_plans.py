"""The crops of `tiling`, for a GPU: a fixed number of operators, few shapes, and no synchronization."""

import numpy as np
import torch
from torch import Tensor

from wigseg.accelerate.devices import copy_to_device
from wigseg.geometry.tiles import (
    compute_crop_origins,
    compute_halo_weights,
    expand_foreground_box,
    normalize_boxes,
)
from wigseg.models.refinement.batching import CropPlan
from wigseg.ops.sampling import upsample_bilinear

CROP_SIZE_MULTIPLE = 128
OVERLAP_CHUNK_SIZE = 8  # The overlapping tiles that one operator weighs. It bounds the memory.
# Multiples of this have exact float32 sums, so the order of a GPU's atomic additions does not matter.
CORRECTION_STEP = 2**-14


def _to_flat_indices(rows: Tensor, columns: Tensor, width: int) -> Tensor:
    """(N, h) and (N, w) -> (N, h, w)."""
    return rows[:, :, None] * width + columns[:, None]


def _gather_pixels(x: Tensor, flat_indices: Tensor) -> Tensor:
    """(1, C, H, W) and (N, h, w) -> (N, C, h, w)."""
    return x[0].flatten(1).T[flat_indices].permute(0, 3, 1, 2)


def plan_box(image: Tensor, logits: Tensor, confidence_threshold: float | None) -> CropPlan:
    """As `refine_foreground_box`, or without `confidence_threshold` for the full image.

    The crop starts where that function's does, so it has the same graph windows. Its size is the image's,
    rounded up. Beyond its border the image is reflected, as in training.
    """
    image_size, device = image.shape[2:], image.device
    prior = upsample_bilinear(logits, image_size)
    crop_size = [length + -length % CROP_SIZE_MULTIPLE for length in image_size]
    starts, size, extent = copy_to_device(np.array([(0, 0), image_size, crop_size]), device)
    ends = size
    if confidence_threshold is not None:
        foreground = prior[0, 0] > -confidence_threshold
        projections = [foreground.any(axis).byte() for axis in (1, 0)]
        starts = torch.stack([x.argmax() for x in projections])
        ends = size - torch.stack([x.flip(0).argmax() for x in projections])
        starts, ends = expand_foreground_box(starts, ends, size)
        ends = ends * foreground.any()

    source_indices, target_indices, is_inside = [], [], []
    for length, crop_length, start, end in zip(image_size, crop_size, starts, ends, strict=True):
        positions = torch.arange(crop_length, device=device)[None]
        shifted, positions = positions + start, positions[:, :length]
        source_indices.append(shifted.minimum(2 * length - 1 - shifted).clamp(min=0))
        target_indices.append((positions - start).clamp(min=0))
        is_inside.append((positions >= start) & (positions < end))

    def paste_crops(refined: Tensor) -> Tensor:
        rows, columns = target_indices
        shifted = _gather_pixels(refined, _to_flat_indices(rows, columns, crop_size[1]))
        return shifted.where(is_inside[0].T & is_inside[1], prior)

    rows, columns = source_indices
    indices = _to_flat_indices(rows, columns, image_size[1])
    box = (torch.stack([starts, starts + extent]).to(prior.dtype) / size).flip(1).reshape(1, 4)
    return CropPlan(_gather_pixels(image, indices), _gather_pixels(prior, indices), box, paste_crops)


def plan_tiles(
    image: Tensor, logits: Tensor, origins: list[tuple[int, int]], tile: int, halo: int
) -> CropPlan:
    """As `refine_tiles`, for one or more `origins`."""
    image_size, tile_origins, device = np.array(image.shape[2:]), np.array(origins), image.device
    prior, crop_size = upsample_bilinear(logits, image.shape[2:]), image_size.clip(max=tile + 2 * halo)
    crop_origins = compute_crop_origins(tile_origins, crop_size, image_size, halo)
    boxes = normalize_boxes(np.hstack([crop_origins, crop_origins + crop_size]), image_size)
    starts = copy_to_device(crop_origins, device)
    rows, columns = (starts[:, axis, None] + torch.arange(crop_size[axis], device=device) for axis in (0, 1))
    indices = _to_flat_indices(rows, columns, image.shape[3])
    priors = _gather_pixels(prior, indices)

    def paste_crops(refined: Tensor) -> Tensor:
        # Blended in order, a tile keeps its own weight times what each later tile leaves of it.
        neighbors = copy_to_device(_list_later_neighbors(tile_origins, tile + 2 * halo), device)  # (N, K, 2)
        row_weights, column_weights = (
            compute_halo_weights((x[:, None] - neighbors[:, :, axis, None]).to(prior.dtype), tile, halo)
            for axis, x in enumerate((rows, columns))
        )  # (N, K, h) and (N, K, w)
        corrections = (refined - priors)[:, 0] * row_weights[:, 0, :, None] * column_weights[:, 0, None]
        for start in range(1, neighbors.shape[1], OVERLAP_CHUNK_SIZE):
            chunk = slice(start, start + OVERLAP_CHUNK_SIZE)
            weights = row_weights[:, chunk, :, None] * column_weights[:, chunk, None]
            corrections *= weights.neg_().add_(1).prod(1)
        steps = corrections.div_(CORRECTION_STEP).round_().flatten()
        sums = prior.new_zeros(prior.numel()).index_add_(0, indices.flatten(), steps)
        return prior.add_(sums.view(prior.shape), alpha=CORRECTION_STEP)

    return CropPlan(
        _gather_pixels(image, indices), priors, copy_to_device(boxes, device, prior.dtype), paste_crops
    )


def _list_later_neighbors(origins: np.ndarray, crop_length: int) -> np.ndarray:
    """(N, 2) -> (N, K, 2): each tile's origin, those of the later tiles that overlap it, and padding."""
    tops, lefts = origins.T.astype(np.int32)
    overlaps = (abs(tops[:, None] - tops) < crop_length) & (abs(lefts[:, None] - lefts) < crop_length)
    tile_indices, neighbor_indices = np.triu(overlaps).nonzero()
    ranks = np.arange(len(tile_indices)) - np.searchsorted(tile_indices, tile_indices)
    neighbors = np.full((len(origins), ranks.max() + 1, 2), -2 * crop_length)  # Too far to have a weight.
    neighbors[tile_indices, ranks] = origins[neighbor_indices]
    return neighbors
