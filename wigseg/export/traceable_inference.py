"""Inference without value-dependent control flow, so that torch can trace it for ONNX.

It shares the pyramid, the zoom pass and the geometry with `Refiner`. Unlike there, all objects share one
ROI, panoramas are not split into strips, and tiles lie on a fixed grid. Pairs are (row, column).
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wigseg.export.tracing import emit_placeholder
from wigseg.geometry import tiles, zoom
from wigseg.models.heads.context_head import Context
from wigseg.models.refinement.batching import encode_full_image
from wigseg.models.refinement.protocol import Segmentor
from wigseg.models.refinement.pyramid import refine_pyramids
from wigseg.models.refinement.zoom import encode_rois, merge_contexts
from wigseg.ops.sampling import sample_boxes, upsample_bilinear
from wigseg.settings import InferenceSettings

MAX_DENSE_PIXELS = 2**20  # A pass up to this size is not tiled.


class PlaceholderSegmentor:
    """A `Segmentor` whose context passes are nodes that the exporter replaces with the context networks.

    Args:
        examples: An output of the context branch for each input size.
    """

    def __init__(self, model: Segmentor, examples: dict[int, Context]) -> None:
        self._model, self._examples = model, examples

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def extract_feat(self, images: Tensor, size: int | None = None) -> Context:
        size = size or self._model.view_size
        return Context(*emit_placeholder(f"Context{size}", self._examples[size], images))


def predict_mask(model: Any, image: Tensor) -> Tensor:
    """uint8 RGB (1, H, W, 3) -> probabilities (1, H, W)."""
    return compute_logits(model, image.permute(0, 3, 1, 2))[:, 0].sigmoid()


def compute_logits(model: Segmentor, image: Tensor) -> Tensor:
    """uint8 RGB (1, 3, H, W) -> logits (1, 1, H, W), with the settings in `model.test_cfg`."""
    settings = model.test_cfg
    context = _encode_context(model, image) if settings.second_look else model.extract_feat(image)
    if model.detail is None or settings.coarse_only:
        return upsample_bilinear(context.logits, image.shape[2:])
    refine_level = partial(_refine_level, settings, context.features)
    logits = model.coarse_gain * context.logits
    return refine_pyramids([image], [logits], settings, lambda levels: [refine_level(*levels[0])])[0]


def _encode_context(model: Segmentor, image: Tensor) -> Context:
    context, size = encode_full_image(model, image, model.test_cfg.global_size), _get_size(image)
    foreground = zoom.find_foreground(context.logits[0, 0])
    starts, ends = (corner / _get_size(context.logits) for corner in _find_bounding_box(foreground))
    starts, ends = ((x * size).round().long() for x in zoom.add_roi_margin(starts, ends, size.float()))
    crop = _gather_crops(image, *_compute_crop_indices(starts[None], (ends - starts).clamp(min=1)))
    merge = partial(_merge_roi_output, starts / size, ends / size, foreground.any())
    return merge_contexts(model, context, encode_rois(model, [crop]), merge)


def _merge_roi_output(
    starts: Tensor, ends: Tensor, is_enabled: Tensor, global_output: Tensor, roi_outputs: list[Tensor]
) -> Tensor:
    """As `zoom.merge_roi_outputs`, for one ROI whose corners are fractions of the image."""
    size, extents = [zoom.MAX_ZOOM_FACTOR * length for length in global_output.shape[2:]], ends - starts
    margin_weights = []
    for axis, length in enumerate(size):
        positions = ((torch.arange(length) + 0.5) / length - starts[axis]) / extents[axis]  # In the ROI.
        rising, falling = ((2 / zoom.ROI_MARGIN * x).clamp(0.0, 1.0) for x in (positions, 1 - positions))
        margin_weights.append(rising.where(starts[axis] > 0, 1) * falling.where(ends[axis] < 1, 1))
    weights = zoom.compute_roi_weight(extents.prod()) * is_enabled * torch.outer(*margin_weights)
    image_box = tiles.normalize_boxes(torch.cat([-starts, 1 - starts])[None], extents)  # In the ROI.
    roi_output = sample_boxes(roi_outputs[0], image_box[None], size)
    return upsample_bilinear(global_output, size) * (1 - weights) + roi_output * weights


def _refine_level(
    settings: InferenceSettings, features: Tensor, image: Tensor, prior: Tensor, next_level: Tensor | None
) -> Tensor:
    """Upsample `prior` to the size of `image`, and add the weighted corrections of its crops."""
    prior, size = upsample_bilinear(prior, image.shape[2:]), _get_size(image)
    if next_level is None:
        rows, columns, weights = _select_tiles(settings, prior)
    else:
        rows, columns, weights = _select_foreground_box(settings, prior, next_level)
    crops, priors = (_gather_crops(x, rows, columns) for x in (image, prior))
    starts, last_pixels = (torch.stack([rows[:, index], columns[:, index]], dim=1) for index in (0, -1))
    boxes = tiles.normalize_boxes(torch.cat([starts, last_pixels + 1], dim=1), size)
    corrections = (_emit_refine_placeholder(features, crops, priors, boxes, size.max()) - priors)[:, 0]
    indices = (rows[:, :, None] * prior.shape[3] + columns[:, None]).flatten()
    correction_sums, weight_sums = (
        torch.zeros_like(prior).flatten().scatter_add(0, indices, values.flatten())
        for values in (weights * corrections, weights * torch.ones_like(corrections))
    )
    return prior + (correction_sums / weight_sums.clamp(min=1)).view_as(prior)


def _select_foreground_box(
    settings: InferenceSettings, prior: Tensor, next_level: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows (1, h), the columns (1, w) and the scalar weight of an intermediate pass's crop."""
    size = _get_size(prior)
    starts, ends = torch.zeros_like(size), size
    if settings.second_look and not settings.dense:
        starts, ends = tiles.expand_foreground_box(*_find_bounding_box(prior[0, 0] > -settings.sure), size)
    # A graph cannot skip a pass of the next level's size, so it refines one pixel with weight 0.
    is_enabled = size.sum() < _get_size(next_level).sum()
    rows, columns = _compute_crop_indices(starts[None], (ends - starts).where(is_enabled, 1))
    return rows, columns, is_enabled.float()


def _select_tiles(settings: InferenceSettings, prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows (N, h), the columns (N, w) and the weights (N, h, w) of the last pass's crops."""
    size, tile, halo, threshold = _get_size(prior), settings.tile, settings.halo, settings.sure
    is_dense = torch.ones((), dtype=torch.bool) if settings.dense else size.prod() <= MAX_DENSE_PIXELS
    padded = F.pad(prior, (0, tile - 1, 0, tile - 1), "replicate")
    max_logits, min_logits = (sign * F.max_pool2d(sign * padded, tile)[0, 0] for sign in (1, -1))
    uncertain_tiles = ((max_logits > -threshold) & (min_logits < threshold) & ~is_dense).nonzero()
    origins = F.pad(uncertain_tiles, (0, 0, 1, 0)) * tile  # Tile (0, 0) always runs: a loop cannot be empty.
    crop_size = size.where(is_dense, size.clamp(max=tile + 2 * halo))
    crop_origins = tiles.compute_crop_origins(origins, crop_size, size, halo)
    rows, columns = _compute_crop_indices(crop_origins, crop_size)
    row_weights, column_weights = (
        tiles.compute_halo_weights(indices - origins[:, axis, None], tile, halo).maximum(is_dense.float())
        for axis, indices in enumerate((rows, columns))
    )
    return rows, columns, row_weights[:, :, None] * column_weights[:, None]


def _emit_refine_placeholder(
    features: Tensor, crops: Tensor, priors: Tensor, boxes: Tensor, long_edge: Tensor
) -> Tensor:
    """Emit a node that the exporter replaces with the detail branch. `long_edge` is that of the pass."""
    return emit_placeholder("Refine", [priors], crops, priors, boxes, features, long_edge)[0]


def _get_size(x: Tensor) -> Tensor:
    """(B, C, H, W) -> the int64 tensor (H, W)."""
    return torch._shape_as_tensor(x)[2:]


def _find_bounding_box(mask: Tensor) -> tuple[Tensor, Tensor]:
    """bool (h, w) -> the start and the exclusive end of its true values; the full extent if it has none."""
    projections = [mask.float().amax(axis) for axis in (1, 0)]
    starts = torch.stack([x.argmax() for x in projections])
    return starts, _get_size(mask[None, None]) - torch.stack([x.flip(0).argmax() for x in projections])


def _compute_crop_indices(origins: Tensor, crop_size: Tensor) -> list[Tensor]:
    """Return the rows (N, h) and the columns (N, w) of the crops of `crop_size` (2,) at `origins` (N, 2)."""
    lengths: Any = crop_size
    return [origins[:, axis, None] + torch.arange(lengths[axis]) for axis in range(2)]


def _gather_crops(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(1, C, H, W) -> (N, C, h, w), at `rows` (N, h) and `columns` (N, w)."""
    return x[0].flatten(1)[:, rows[:, :, None] * x.shape[3] + columns[:, None]].transpose(0, 1)
