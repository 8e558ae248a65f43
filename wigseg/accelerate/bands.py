"""Row chunking: run a spatially local function on a few rows at a time, so that it fits in the cache.

In channels-last memory a row chunk is contiguous, so slicing it copies nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from wigseg.accelerate.folded import cache_folded_layers
from wigseg.accelerate.guards import is_fast_inference_allowed
from wigseg.accelerate.memory import release_freed_memory
from wigseg.accelerate.reach import Reach
from wigseg.ops.windows import WindowGrid

# The target size of a chunk's largest intermediate tensor. A GPU needs far more for full utilization.
CPU_CHUNK_ELEMENTS = 2**21
GPU_CHUNK_ELEMENTS = 2**27
LARGE_FEATURE_MAP_BYTES = 2**26


class _RowChunk(NamedTuple):
    """The rows from `top` to `bottom` of the images in `batch_slice`."""

    batch_slice: slice
    top: int
    bottom: int

    def slice_tensor(self, x: Tensor, stride: int = 1) -> Tensor:
        """Slice this chunk from `x` (B, C, H, W), whose rows each cover `stride` of the chunk's."""
        return x[self.batch_slice, :, self.top // stride : -(-self.bottom // stride)]


def _iterate_chunks(
    batch_size: int, height: int, row_count: int, align: int, offset: int
) -> Iterator[_RowChunk]:
    if row_count >= height:
        image_count = row_count // height
        yield from (
            _RowChunk(slice(start, start + image_count), 0, height)
            for start in range(0, batch_size, image_count)
        )
        return
    row_count -= row_count % align
    boundaries = [0, *range(row_count - offset, height, row_count), height]
    for image_index in range(batch_size):
        yield from (
            _RowChunk(slice(image_index, image_index + 1), top, bottom)
            for top, bottom in pairwise(boundaries)
        )


def _allocate_feature_map(shape: tuple[int, int, int, int], like: Tensor) -> Tensor:
    """An uninitialized feature map (B, C, H, W) whose memory layout is `shape` (B, H, W, C)."""
    if like.is_cpu and prod(shape) * like.element_size() >= LARGE_FEATURE_MAP_BYTES:
        release_freed_memory()  # Memory use peaks here, so the heap should hold no free blocks.
    return like.new_empty(shape).permute(0, 3, 1, 2)


def _plan_chunks(reach: Reach, finest_input: Tensor, grids: Sequence[WindowGrid]) -> list[_RowChunk]:
    batch_size, _, height, width = finest_input.shape
    align, offset = (grids[0].size, grids[0].top) if grids else (reach.align, 0)
    max_elements = CPU_CHUNK_ELEMENTS if finest_input.is_cpu else GPU_CHUNK_ELEMENTS
    row_count = max(max_elements // (width * reach.values), align, 8 * reach.halo)
    return list(_iterate_chunks(batch_size, height, row_count, align, offset))


def in_bands(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In inference, run a module's method in row chunks, while the module's `reach` attribute is valid.

    The method takes feature maps (B, C, H, W), then optionally a `WindowGrid`, and returns one feature map.
    """

    @wraps(method)
    def run_in_chunks(module: Any, *arguments: Any, **keywords: Any) -> Tensor:
        if keywords or not is_fast_inference_allowed():
            return method(module, *arguments, **keywords)
        reach: Reach = module.reach
        feature_maps, grids = arguments[: len(reach.in_strides)], arguments[len(reach.in_strides) :]
        finest_input = feature_maps[reach.in_strides.index(1)]
        chunks = _plan_chunks(reach, finest_input, grids)
        if len(chunks) <= 1 or not reach.is_valid_for(module):
            return method(module, *arguments)

        (batch_size, _, height, _), output = finest_input.shape, None
        with cache_folded_layers():
            for chunk in chunks:
                top, bottom = max(chunk.top - reach.halo, 0), min(chunk.bottom + reach.halo, height)
                padded_chunk = _RowChunk(chunk.batch_slice, top, bottom)
                inputs = map(padded_chunk.slice_tensor, feature_maps, reach.in_strides)
                result = method(module, *inputs, *(grid.shift_to_row(padded_chunk.top) for grid in grids))
                if output is None:
                    row_count = -(-height // reach.out_stride)
                    output = _allocate_feature_map(
                        (batch_size, row_count, result.shape[3], result.shape[1]), result
                    )
                interior = _RowChunk(
                    slice(None), chunk.top - padded_chunk.top, chunk.bottom - padded_chunk.top
                )
                chunk.slice_tensor(output, reach.out_stride).copy_(
                    interior.slice_tensor(result, reach.out_stride)
                )
        assert output is not None
        return output

    return run_in_chunks
