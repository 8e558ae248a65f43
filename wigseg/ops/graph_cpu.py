"""The graph operator as a Numba kernel. `graph.max_relative_plain` is the reference implementation.

It processes one window at a time, within the L1 cache. A node's neighbors are a 64-bit mask.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from wigseg.ops.simd import (
    LANES,
    count_trailing_zeros,
    load,
    load_pairs,
    reduce_sum,
    splat,
    store,
    store_pairs,
    where_equal,
    where_less,
)
from wigseg.ops.windows import WindowGrid

SLOT_COUNT = 64
Layout = tuple[int, ...]  # batch, height, width, channels, window rows and columns, then the WindowGrid


def _compile_kernel(function: Callable, **options: Any) -> Any:
    try:
        return numba.njit(function, cache=True, nogil=True, **options)
    except RuntimeError:  # No cache directory is writable, so each process compiles the kernel.
        return numba.njit(function, nogil=True, **options)


_compile_serial = partial(_compile_kernel, error_model="numpy")
_compile_parallel = partial(_compile_kernel, parallel=True)
_launch_lock = threading.Lock()  # Numba's fallback thread pool takes one caller at a time.
_import_pid = os.getpid()


@_compile_serial
def _allocate_aligned(size: int) -> Array:
    """Zeros that start on a cache line, so that no vector straddles two."""
    memory = np.zeros(size + LANES, np.float32)
    start = -(np.int64(memory.ctypes.data) // 4) % LANES
    return memory[start : start + size]


@_compile_serial
def _locate_nodes(window: int, layout: Layout, positions: Array, nodes: Array) -> int:
    """Fill in the `positions` and the indices `nodes` of `window`'s valid nodes, and return their count."""
    _, height, width, _, rows, columns, size, top, left = layout
    image = window // (rows * columns)
    first_y, first_x = window // columns % rows * size - top, window % columns * size - left
    valid_count = 0
    for y in range(max(first_y, 0), min(first_y + size, height)):
        for x in range(max(first_x, 0), min(first_x + size, width)):
            positions[valid_count] = (y - first_y) * size + x - first_x
            nodes[valid_count] = (image * height + y) * width + x
            valid_count += 1
    return valid_count


@_compile_serial
def _compute_dot_products(values: Array, columns: Array, channels: int, pitch: int, products: Array) -> None:
    """products[j, i] = values[j] · columns[:, i], eight rows at a time in registers."""
    for j in range(0, SLOT_COUNT, 8):
        for i in range(0, SLOT_COUNT, LANES):
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
            for c in range(channels):
                column, offset = load(columns, c * SLOT_COUNT + i, LANES), j * pitch + c
                s0 += column * splat(values[np.uint64(offset)])
                s1 += column * splat(values[np.uint64(offset + pitch)])
                s2 += column * splat(values[np.uint64(offset + 2 * pitch)])
                s3 += column * splat(values[np.uint64(offset + 3 * pitch)])
                s4 += column * splat(values[np.uint64(offset + 4 * pitch)])
                s5 += column * splat(values[np.uint64(offset + 5 * pitch)])
                s6 += column * splat(values[np.uint64(offset + 6 * pitch)])
                s7 += column * splat(values[np.uint64(offset + 7 * pitch)])
            for row, sums in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                store(products, (j + row) * SLOT_COUNT + i, LANES, sums)


@_compile_serial
def _select_neighbors(
    distances: Array, positions: Array, valid_count: int, k: int, nearest: Array, words: Array
) -> None:
    """Mark the k smallest distances[j, i] of each node i: bit j % 16 of words[j // 16, i].

    Each lane handles one node, so there is no branch. Words are floats, which store 16 bits exactly.
    """
    nearest[: k * SLOT_COUNT] = np.inf
    words[:] = 0
    zero, one = splat(0), splat(1)
    for n in range(valid_count):  # An insertion sort that keeps k values.
        for i in range(0, SLOT_COUNT, LANES):
            candidate = load(distances, positions[n] * SLOT_COUNT + i, LANES)
            for rank in range(k):
                current = load(nearest, rank * SLOT_COUNT + i, LANES)
                store(
                    nearest, rank * SLOT_COUNT + i, LANES, where_less(candidate, current, candidate, current)
                )
                candidate = where_less(current, candidate, candidate, current)
    for i in range(0, SLOT_COUNT, LANES):
        kth_distance, remaining_ties = load(nearest, (k - 1) * SLOT_COUNT + i, LANES), zero
        for rank in range(k):
            remaining_ties += where_equal(
                load(nearest, rank * SLOT_COUNT + i, LANES), kth_distance, one, zero
            )
        for n in range(valid_count):
            j = positions[n]
            distance, bit = load(distances, j * SLOT_COUNT + i, LANES), splat(1 << (j & 15))
            tie_bit = where_equal(distance, kth_distance, where_less(zero, remaining_ties, bit, zero), zero)
            remaining_ties -= where_equal(distance, kth_distance, one, zero)
            offset = (j >> 4) * SLOT_COUNT + i
            store(
                words,
                offset,
                LANES,
                load(words, offset, LANES) + where_less(distance, kth_distance, bit, tie_bit),
            )


@numba.njit(inline="always")
def _compute_maximum(values: Array, offset: int, pitch: int, neighbors: np.int64) -> Any:
    maximum = splat(-np.inf)
    while neighbors:
        candidate = load(values, count_trailing_zeros(neighbors) * pitch + offset, LANES)
        maximum = where_less(maximum, candidate, candidate, maximum)
        neighbors &= neighbors - 1
    return maximum


@_compile_serial
def _run_forward(arrays: tuple[Array, ...], layout: Layout, start: int, stop: int) -> None:
    features, bias, counts, output, neighbors = arrays
    channels = layout[3]
    pitch = -(-channels // LANES) * LANES
    values, unit_columns = _allocate_aligned(SLOT_COUNT * pitch), _allocate_aligned(pitch * SLOT_COUNT)
    distances = _allocate_aligned(SLOT_COUNT * SLOT_COUNT)
    nearest = _allocate_aligned(SLOT_COUNT * SLOT_COUNT)
    words = _allocate_aligned(4 * SLOT_COUNT)
    scales, unit_squares = _allocate_aligned(SLOT_COUNT), _allocate_aligned(SLOT_COUNT)
    positions, nodes = np.empty(SLOT_COUNT, np.int64), np.empty(SLOT_COUNT, np.int64)
    for window in range(start, stop):
        valid_count = _locate_nodes(window, layout, positions, nodes)
        for n in range(valid_count):
            j, squares = positions[n], splat(0)
            for c in range(0, channels, LANES):
                block = load(features, nodes[n] * channels + c, channels - c)
                store(values, j * pitch + c, LANES, block)
                squares += block * block
            norm = np.sqrt(reduce_sum(squares))
            scales[j] = np.float32(1) / max(norm, np.float32(1e-12))
            unit_squares[j] = (norm * scales[j]) ** 2
        for c in range(channels):
            for j in range(SLOT_COUNT):
                unit_columns[np.uint64(c * SLOT_COUNT + j)] = values[np.uint64(j * pitch + c)] * scales[j]
        _compute_dot_products(values, unit_columns, channels, pitch, distances)
        for n in range(valid_count):
            j = positions[n]
            for offset in range(j * SLOT_COUNT, (j + 1) * SLOT_COUNT, LANES):
                distance = splat(unit_squares[j]) - splat(2 * scales[j]) * load(distances, offset, LANES)
                store(distances, offset, LANES, distance + load(bias, offset, LANES))
        _select_neighbors(distances, positions, valid_count, counts[valid_count], nearest, words)
        for n in range(valid_count):
            i, neighbor_bits = positions[n], np.int64(0)
            for word in range(4):
                neighbor_bits |= np.int64(words[word * SLOT_COUNT + i]) << (16 * word)
            neighbors[nodes[n]] = neighbor_bits
            for c in range(0, channels, LANES):
                feature = load(values, i * pitch + c, LANES)
                relative = _compute_maximum(values, c, pitch, neighbor_bits) - feature
                store_pairs(output, 2 * (nodes[n] * channels + c), channels - c, feature, relative)


@_compile_serial
def _run_backward(arrays: tuple[Array, ...], layout: Layout, start: int, stop: int) -> None:
    gradient, output, neighbors, result = arrays
    channels = layout[3]
    pitch = -(-channels // LANES) * LANES
    values = _allocate_aligned(SLOT_COUNT * pitch)
    relative_gradients = _allocate_aligned(SLOT_COUNT * pitch)
    sums = _allocate_aligned(SLOT_COUNT * pitch)
    positions, nodes = np.empty(SLOT_COUNT, np.int64), np.empty(SLOT_COUNT, np.int64)
    for window in range(start, stop):
        valid_count = _locate_nodes(window, layout, positions, nodes)
        for n in range(valid_count):
            for c in range(0, channels, LANES):
                source, offset = 2 * (nodes[n] * channels + c), positions[n] * pitch + c
                feature_gradient, relative_gradient = load_pairs(gradient, source, channels - c)
                store(values, offset, LANES, load_pairs(output, source, channels - c)[0])
                store(relative_gradients, offset, LANES, relative_gradient)
                store(sums, offset, LANES, feature_gradient - relative_gradient)
        for n in range(valid_count):
            for c in range(0, channels, LANES):
                neighbor_bits = neighbors[nodes[n]]
                remaining = load(relative_gradients, positions[n] * pitch + c, LANES)
                maximum = _compute_maximum(values, c, pitch, neighbor_bits)
                while neighbor_bits:  # The first neighbor with the maximum gets all of the gradient.
                    offset = count_trailing_zeros(neighbor_bits) * pitch + c
                    assigned = where_equal(load(values, offset, LANES), maximum, remaining, splat(0))
                    store(sums, offset, LANES, load(sums, offset, LANES) + assigned)
                    remaining -= assigned
                    neighbor_bits &= neighbor_bits - 1
        for n in range(valid_count):
            for c in range(0, channels, LANES):
                store(
                    result, nodes[n] * channels + c, channels - c, load(sums, positions[n] * pitch + c, LANES)
                )


@_compile_parallel
def _run_forward_parallel(
    arrays: tuple[Array, ...], layout: Layout, window_count: int, block_count: int
) -> None:
    for block in numba.prange(block_count):
        _run_forward(
            arrays,
            layout,
            window_count * np.int64(block) // block_count,
            window_count * np.int64(block + 1) // block_count,
        )


@_compile_parallel
def _run_backward_parallel(
    arrays: tuple[Array, ...], layout: Layout, window_count: int, block_count: int
) -> None:
    for block in numba.prange(block_count):
        _run_backward(
            arrays,
            layout,
            window_count * np.int64(block) // block_count,
            window_count * np.int64(block + 1) // block_count,
        )


def _launch_kernel(
    serial: Callable, parallel: Callable, nodes: Tensor, grid: WindowGrid, *tensors: Tensor
) -> None:
    arrays = tuple((t.view(torch.int16) if t.dtype == torch.bfloat16 else t).numpy().ravel() for t in tensors)
    rows, columns = grid.count_windows(nodes.shape[1], nodes.shape[2])
    layout, window_count = (*nodes.shape, rows, columns, *grid), len(nodes) * rows * columns
    torch_thread_count = torch.get_num_threads()
    thread_count = min(torch_thread_count, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    # OpenMP's threads do not survive a fork, as into a DataLoader worker.
    if min(thread_count, window_count) <= 1 or os.getpid() != _import_pid:
        serial(arrays, layout, 0, window_count)
        return
    with _launch_lock:
        numba.set_num_threads(thread_count)
        if torch.get_num_threads() != torch_thread_count:  # Numba's first start resizes the pool they share.
            torch.set_num_threads(torch_thread_count)
        parallel(arrays, layout, window_count, thread_count)


def forward(
    features: Tensor, grid: WindowGrid, bias: Tensor, counts: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """(B, H, W, C) -> the output (B, H, W, 2C), and the neighbor masks (B, H, W) for `backward`."""
    output = features.new_empty(*features.shape[:3], 2 * features.shape[3])
    neighbors = torch.empty(features.shape[:3], dtype=torch.int64)
    _launch_kernel(
        _run_forward, _run_forward_parallel, features, grid, features, bias, counts, output, neighbors
    )
    return output, neighbors


def backward(gradient: Tensor, output: Tensor, neighbors: Tensor, grid: WindowGrid) -> Tensor:
    """The gradient of the output (B, H, W, 2C) -> that of the features (B, H, W, C)."""
    result = output.new_empty(*output.shape[:3], output.shape[3] // 2)
    _launch_kernel(_run_backward, _run_backward_parallel, result, grid, gradient, output, neighbors, result)
    return result
