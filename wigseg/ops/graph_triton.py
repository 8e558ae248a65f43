# mypy: allow-untyped-defs
"""The graph operator as Triton kernels. `graph.max_relative_plain` is the reference implementation.

Each program computes one window. Triton parses annotations as its own types, so only constants have them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wigseg.ops.windows import WindowGrid

CHUNK = 32  # Channels per iteration.
# Specialized on these arguments, a kernel would be compiled again for most new image sizes.
GEOMETRY_ARGUMENTS = ("height", "width", "rows", "columns", "top", "left")


@triton.jit
def _locate_nodes(position, height, width, rows, columns, top, left, SIZE: tl.constexpr):
    """The node indices of `position` in this program's window, and whether they are within bounds."""
    window = tl.program_id(0)
    y = window // columns % rows * SIZE - top + position // SIZE
    x = window % columns * SIZE - left + position % SIZE
    is_valid = (position < SIZE * SIZE) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return ((window // (rows * columns)).to(tl.int64) * height + y) * width + x, is_valid


@triton.jit(do_not_specialize=GEOMETRY_ARGUMENTS)
def find_neighbors_kernel(
    features, bias, counts, neighbors, height, width, rows, columns, top, left,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    position = tl.arange(0, 64)
    node, is_valid = _locate_nodes(position, height, width, rows, columns, top, left, SIZE)
    products, squares = tl.zeros((64, 64), tl.float32), tl.zeros((64,), tl.float32)
    for start in range(0, CHANNELS, CHUNK):
        channel = start + tl.arange(0, CHUNK)[None, :]
        is_active = is_valid[:, None] & (channel < CHANNELS)
        values = tl.load(features + node[:, None] * CHANNELS + channel, is_active, 0.0).to(tl.float32)
        products += tl.dot(values, tl.trans(values), input_precision="ieee")
        squares += tl.sum(values * values, 1)
    scale = 1.0 / tl.maximum(tl.sqrt(squares), 1e-12)
    distance = (squares * scale * scale)[None, :] - 2 * products * scale[:, None] * scale[None, :]
    distance += tl.load(bias + position[:, None] * 64 + position[None, :])
    distance = tl.where(is_valid[None, :], distance, float("inf"))

    count = tl.load(counts + tl.sum(is_valid.to(tl.int32), 0))
    for rank in range(K):
        nearest = tl.argmin(distance, 1, tie_break_left=True)
        tl.store(neighbors + node * K + rank, tl.where(rank < count, nearest, position).to(tl.int8), is_valid)
        distance = tl.where(position[None, :] == nearest[:, None], float("inf"), distance)


@triton.jit(do_not_specialize=GEOMETRY_ARGUMENTS)
def aggregate_max_kernel(
    features, neighbors, pairs, result, height, width, rows, columns, top, left,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """The forward pass writes its output to `pairs`. The backward pass reads that gradient into `result`."""
    step: tl.constexpr = 2 if BACKWARD else 1  # The saved features are the output's even channels.
    node, is_valid = _locate_nodes(tl.arange(0, 64), height, width, rows, columns, top, left, SIZE)
    channel = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :]
    is_active = is_valid[:, None] & (channel < CHANNELS)
    offset = node[:, None] * CHANNELS + channel
    maximum, argmax_offset = tl.full((64, CHUNK), float("-inf"), tl.float32), offset
    for rank in range(K):
        position = tl.load(neighbors + node * K + rank, is_valid, 0).to(tl.int32)
        neighbor, is_neighbor_valid = _locate_nodes(position, height, width, rows, columns, top, left, SIZE)
        neighbor_offset = neighbor[:, None] * CHANNELS + channel
        value = tl.load(
            features + step * neighbor_offset, is_active & is_neighbor_valid[:, None], float("-inf")
        ).to(tl.float32)
        argmax_offset = tl.where(
            ((value > maximum) | ((value == maximum) & (neighbor_offset < argmax_offset)))
            & is_neighbor_valid[:, None],
            neighbor_offset,
            argmax_offset,
        )
        maximum = tl.maximum(maximum, value)
    if BACKWARD:
        relative_gradient = tl.load(pairs + 2 * offset + 1, is_active, 0.0).to(tl.float32)
        tl.atomic_add(
            result + offset,
            tl.load(pairs + 2 * offset, is_active, 0.0).to(tl.float32) - relative_gradient,
            is_active,
        )
        tl.atomic_add(result + argmax_offset, relative_gradient, is_active)
    else:
        value = tl.load(features + offset, is_active, 0.0).to(tl.float32)
        tl.store(pairs + 2 * offset, value, is_active)
        tl.store(pairs + 2 * offset + 1, maximum - value, is_active)


def _compute_launch_arguments(
    shape: torch.Size, grid: WindowGrid, k: int
) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The launch grid (windows, channel chunks), and the arguments that both kernels end with."""
    batch_size, height, width, channels = shape
    rows, columns = grid.count_windows(height, width)
    arguments = (height, width, rows, columns, grid.top, grid.left, grid.size, channels, k, CHUNK)
    return (batch_size * rows * columns, triton.cdiv(channels, CHUNK)), arguments


def forward(
    features: Tensor, grid: WindowGrid, bias: Tensor, counts: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """(B, H, W, C) -> the output (B, H, W, 2C), and the neighbors (B, H, W, k) for `backward`."""
    output = features.new_empty(*features.shape[:3], 2 * features.shape[3])
    neighbors = features.new_empty(*features.shape[:3], k, dtype=torch.int8)
    programs, arguments = _compute_launch_arguments(features.shape, grid, k)
    with torch.cuda.device_of(features):
        find_neighbors_kernel[programs[:1]](features, bias, counts, neighbors, *arguments)
        aggregate_max_kernel[programs](features, neighbors, output, output, *arguments, False)
    return output, neighbors


def backward(gradient: Tensor, output: Tensor, neighbors: Tensor, grid: WindowGrid) -> Tensor:
    """The gradient of the output (B, H, W, 2C) -> that of the features (B, H, W, C)."""
    result = output.new_zeros(*output.shape[:3], output.shape[3] // 2, dtype=torch.float32)
    programs, arguments = _compute_launch_arguments(result.shape, grid, neighbors.shape[-1])
    with torch.cuda.device_of(output):
        aggregate_max_kernel[programs](output, neighbors, gradient, result, *arguments, True)
    return result.to(output.dtype)
