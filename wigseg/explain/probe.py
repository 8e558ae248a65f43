"""Reads the graph neighbors and the attention at a point, by rerunning a pass with forward hooks."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from math import lcm
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wigseg.explain.trace import InferenceRecorder, PassInputs, register_forward_hooks
from wigseg.models import GraftingSegmentor
from wigseg.models.backbones.wignet import STEM_STRIDE, Block, WiGNet
from wigseg.models.heads.grafting import Grafting
from wigseg.ops.attention import attention_weights
from wigseg.ops.windows import WindowGrid

Pixel = tuple[int, int]  # x and y, at the resolution of the pass.
MAX_UNCROPPED_PIXELS = 2**22  # A layer with hooks is not run in row chunks, so a larger pass is cropped.
CROP_MARGIN = 512
MAX_WINDOW_POSITIONS = 64 * 64  # The attention matrix has the square of this many entries per head.


class ProbeWindow(NamedTuple):
    """A window clipped to a feature map of this `stride`, and one query position in it."""

    stride: int
    size: int
    rows: range
    columns: range
    position: tuple[int, int]  # Row and column in the feature map.

    @classmethod
    def from_point(cls, point: Pixel, stride: int, grid: WindowGrid, shape: Sequence[int]) -> ProbeWindow:
        row, column = point[1] // stride, point[0] // stride
        top, left = row - (row + grid.top) % grid.size, column - (column + grid.left) % grid.size
        rows = range(max(top, 0), min(top + grid.size, shape[0]))
        return cls(
            stride, grid.size, rows, range(max(left, 0), min(left + grid.size, shape[1])), (row, column)
        )

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom, in pixels."""
        rows, columns, stride = self.rows, self.columns, self.stride
        return columns.start * stride, rows.start * stride, columns.stop * stride, rows.stop * stride

    @property
    def local_position(self) -> tuple[int, int]:
        """The query's row and column, relative to the window."""
        return self.position[0] - self.rows.start, self.position[1] - self.columns.start

    def crop_tensor(self, feature_maps: Tensor) -> Tensor:
        return feature_maps[..., self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]

    def translate_by(self, origin: Pixel) -> ProbeWindow:
        """Convert from the coordinates of a crop at `origin` to those of the full pass."""
        column_offset, row_offset = (coordinate // self.stride for coordinate in origin)
        return self._replace(
            rows=range(self.rows.start + row_offset, self.rows.stop + row_offset),
            columns=range(self.columns.start + column_offset, self.columns.stop + column_offset),
            position=(self.position[0] + row_offset, self.position[1] + column_offset),
        )


class Neighborhood(NamedTuple):
    stage: int  # Starts at 1.
    is_shifted: bool
    window: ProbeWindow
    neighbors: np.ndarray  # (k, 2): rows and columns relative to the window, including the query.


class AttentionMap(NamedTuple):
    window: ProbeWindow
    weights: np.ndarray  # (rows, columns): the query's attention, averaged over the heads. It sums to 1.
    matrix: np.ndarray | None  # (n, n) in [0, 1], over the window in row-major order; None if untrained.


class ProbeResult(NamedTuple):
    neighborhoods: list[Neighborhood]
    attention: AttentionMap | None


def select_blocks(model: GraftingSegmentor) -> list[tuple[int, Block]]:
    """Return (stage number, block) for the last unshifted and the last shifted block of each stage."""
    modules = model.detail.modules() if model.detail else ()
    backbone = next((module for module in modules if isinstance(module, WiGNet)), None)
    selected = []
    for stage_number, stage in enumerate(backbone.stages if backbone else (), start=1):
        blocks = [block for block in stage.values() if isinstance(block, Block) and block.dilation == 1]
        last_blocks = {block.shifted: block for block in blocks}  # A dilated window cannot be drawn as a box.
        selected += [(stage_number, block) for block in last_blocks.values()]
    return selected


def get_grafting(model: GraftingSegmentor) -> Grafting | None:
    grafting = getattr(getattr(model, "decoder", None), "grafting", None)
    return grafting if isinstance(grafting, Grafting) else None


def has_trained_matrix(grafting: Grafting) -> bool:
    """Only the attention loss runs the matrix's layers, and their BatchNorm counts the batches."""
    batch_counts = [
        count for name, count in grafting.matrix_convs.named_buffers() if "num_batches_tracked" in name
    ]
    return all(count > 0 for count in batch_counts)


def _get_stage_stride(stage: int) -> int:
    return STEM_STRIDE * 2 ** (stage - 1)


def _compute_aligned_crop(
    point: Pixel, shape: Sequence[int], model: GraftingSegmentor
) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) of a crop around `point`, aligned to every window grid."""
    (height, width), grafting = shape, get_grafting(model)
    if height * width <= MAX_UNCROPPED_PIXELS or (grafting and not grafting.window_size):
        return 0, 0, width, height
    assert model.detail is not None
    window_sizes = [block.window_size * _get_stage_stride(stage) for stage, block in select_blocks(model)]
    if grafting and grafting.window_size:
        window_sizes.append(grafting.window_size * model.decoder.stride)
    period = lcm(*window_sizes, *model.detail.strides)
    margin = max(CROP_MARGIN, *window_sizes) if window_sizes else CROP_MARGIN
    left, top = (max(center - margin, 0) // period * period for center in point)
    right, bottom = (-(-(center + margin) // period) * period for center in point)
    return left, top, min(right, width), min(bottom, height)


def _find_neighborhood(
    stage: int, block: Block, nodes: Tensor, grid: WindowGrid, point: Pixel
) -> Neighborhood:
    window = ProbeWindow.from_point(point, _get_stage_stride(stage), grid, nodes.shape[2:])
    # The position bias depends only on relative offsets, so the window can be searched in isolation.
    indices = block.graph_conv.neighbours(window.crop_tensor(nodes), WindowGrid(grid.size))[0]
    positions = np.divmod(indices[window.local_position].unique().cpu().numpy(), len(window.columns))
    return Neighborhood(stage, grid.top > 0, window, np.stack(positions, axis=1))


def _compute_attention(
    grafting: Grafting, stride: int, detail: Tensor, context: Tensor, point: Pixel
) -> AttentionMap | None:
    grid = grafting.grid(detail)
    if grid.size**2 > MAX_WINDOW_POSITIONS:
        return None
    window = ProbeWindow.from_point(point, stride, grid, detail.shape[2:])
    detail, context = window.crop_tensor(detail), window.crop_tensor(context)
    valid_mask = grid.compute_valid_mask(detail.permute(0, 2, 3, 1))  # (1, n)
    projected: list[Tensor] = []
    with register_forward_hooks(
        {layer: lambda _, __, output: projected.append(output) for layer in (grafting.query, grafting.key)}
    ):
        logits = grafting.attention_matrix(
            detail, context, valid_mask.new_zeros(1, dtype=torch.long), valid_mask
        )[0]
    # (1, rows, columns, C) -> (1, heads, rows · columns, C / heads)
    query, key = (x.flatten(1, 2).unflatten(2, (grafting.heads, -1)).transpose(1, 2) for x in projected)
    weights = attention_weights(query, key, valid_mask[valid_mask][None])[0].float().mean(0)
    row = weights.reshape(*detail.shape[2:], *detail.shape[2:])[window.local_position]
    matrix = logits[valid_mask[0]][:, valid_mask[0]].float().sigmoid().cpu().numpy()
    return AttentionMap(window, row.cpu().numpy(), matrix if has_trained_matrix(grafting) else None)


def _probe_crop(
    recorder: InferenceRecorder, pass_inputs: PassInputs, crop: Sequence[int], points: Sequence[Pixel]
) -> list[ProbeResult]:
    model, origin = recorder.model, (crop[0], crop[1])
    crop_points = [(x - origin[0], y - origin[1]) for x, y in points]
    neighborhoods: list[list[Neighborhood]] = [[] for _ in points]
    attentions: list[AttentionMap | None] = [None] * len(points)

    def record_neighborhoods(stage: int, block: Block, _: Any, arguments: tuple, __: Tensor) -> None:
        for point_neighborhoods, point in zip(neighborhoods, crop_points, strict=True):
            neighborhood = _find_neighborhood(stage, block, arguments[0], arguments[1], point)
            point_neighborhoods.append(neighborhood._replace(window=neighborhood.window.translate_by(origin)))

    def record_attention(grafting: Grafting, arguments: tuple, _: Tensor) -> None:
        for index, point in enumerate(crop_points):
            attention = _compute_attention(grafting, model.decoder.stride, arguments[0], arguments[1], point)
            if attention:
                attentions[index] = attention._replace(window=attention.window.translate_by(origin))

    hooks: dict = {
        block.graph_conv: partial(record_neighborhoods, stage, block) for stage, block in select_blocks(model)
    }
    if grafting := get_grafting(model):
        hooks[grafting] = record_attention
    if hooks:
        with register_forward_hooks(hooks):
            recorder.rerun_pass(pass_inputs, crop)
    return list(map(ProbeResult, neighborhoods, attentions))


def probe_pass(
    recorder: InferenceRecorder, pass_inputs: PassInputs, points: Sequence[Pixel]
) -> list[ProbeResult]:
    """Return one result for each of `points`."""
    points_by_crop = groupby(
        points, lambda point: _compute_aligned_crop(point, pass_inputs.images.shape[2:], recorder.model)
    )
    return [
        result
        for crop, crop_points in points_by_crop
        for result in _probe_crop(recorder, pass_inputs, crop, list(crop_points))
    ]
