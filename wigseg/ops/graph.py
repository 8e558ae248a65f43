"""The graph operator: k nearest neighbors within each window, and max-relative aggregation over them."""

import os
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wigseg.ops.mode import is_reference_mode, is_traced
from wigseg.ops.windows import WindowGrid

MAX_KERNEL_WINDOW_SIZE = 8  # The kernels store a window in 64 slots.
MAX_MISMATCH_RATIO = 0.02  # Rounding decides between neighbors at almost equal distances.


def position_bias(channels: int, size: int, device: torch.device) -> Tensor:
    """The term that is added to the distance between two positions of a window: (size², size²)."""
    dtype = torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs have no float64.
    frequency_indices, positions = (
        torch.arange(count, dtype=dtype, device=device) for count in (channels // 4, size)
    )
    frequencies = 10000.0 ** -(frequency_indices / (channels // 4))
    axis_bias = ((positions[:, None] - positions)[..., None] * frequencies).cos().sum(-1)  # (size, size)
    bias = axis_bias[:, None, :, None] + axis_bias[None, :, None, :]  # (yᵢ, xᵢ, yⱼ, xⱼ)
    return -2 / channels * bias.reshape(size**2, size**2)


def neighbour_counts(k: int, size: int, adaptive: bool, device: torch.device) -> Tensor:
    """A node's neighbor count, indexed by the number of valid nodes in its window: (size² + 1,)."""
    nodes = torch.arange(size**2 + 1, device=device)
    return nodes.minimum((k * nodes // size**2).clamp(min=min(3, k))) if adaptive else nodes.clamp(max=k)


@cache
def _get_tables(
    channels: int, size: int, k: int, adaptive: bool, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Computed on `device`, since a host-to-device copy would synchronize with the GPU."""
    return position_bias(channels, size, device).to(dtype), neighbour_counts(k, size, adaptive, device)


def _find_smallest(values: Tensor, k: int) -> Tensor:
    """The indices of the `k` smallest values on the last axis, by value. Ties go to the lower index."""
    if torch.onnx.is_in_onnx_export():  # ONNX specifies that order for TopK, and torch does not.
        return values.topk(k, largest=False).indices
    return values.sort(stable=True).indices[..., :k]


def nearest_neighbours(
    features: Tensor, grid: WindowGrid, k: int, adaptive: bool = True, is_sorted: bool = True
) -> Tensor:
    """Each node's nearest neighbors in its window, including itself. Ties go to the lower index.

    Args:
        features: (B, H, W, C).
        is_sorted: If false, the indices are ordered by distance.

    Returns:
        (B, H, W, k) ascending indices into the B·H·W nodes. With fewer than k neighbors, one repeats.
    """
    batch_size, height, width, channels = features.shape
    device, dtype = features.device, torch.promote_types(features.dtype, torch.float32)
    is_valid = grid.compute_valid_mask(features)  # (windows, n)
    with torch.autocast(device.type, enabled=False):
        normalized = grid.partition(F.normalize(features.detach().to(dtype), dim=-1))  # (windows, n, C)
        # ‖uᵢ‖² is left out: it is the same for all of node i's candidates.
        squared_norms = normalized.square().sum(-1).masked_fill(~is_valid, torch.inf)
        distance = squared_norms[:, None] - 2 * normalized @ normalized.transpose(1, 2)  # (windows, n, n)
    # A tracer passes sizes as tensors and creates fake tensors, which must not be cached.
    get_tables = _get_tables.__wrapped__ if is_traced() else _get_tables
    bias, counts = get_tables(int(channels), grid.size, k, adaptive, dtype, device)
    distance = distance + bias
    indices = _find_smallest(distance, k)  # (windows, n, k)

    is_used = torch.arange(indices.shape[-1], device=device) < counts[is_valid.sum(1), None, None]
    indices = indices.where(is_used, indices[..., :1])
    indices = indices.sort().values if is_sorted else indices

    nodes = torch.arange(batch_size * height * width, device=device).reshape(batch_size, height, width, 1)
    neighbors = grid.partition(nodes)[..., 0].gather(1, indices.flatten(1)).reshape(indices.shape)
    return grid.unpartition(neighbors, height, width)


def gather_nodes(features: Tensor, neighbors: Tensor) -> Tensor:
    """(B, H, W, C) and indices (B, H, W, k) -> (B, H, W, k, C)."""
    return F.embedding(neighbors, features.flatten(0, 2))


def max_relative_plain(features: Tensor, grid: WindowGrid, k: int, adaptive: bool = True) -> Tensor:
    """The reference implementation of `compute_max_relative`."""
    is_sorted = torch.is_grad_enabled()  # The order decides only which of equal maxima gets the gradient.
    neighbors = gather_nodes(features, nearest_neighbours(features, grid, k, adaptive, is_sorted))
    relative = neighbors.max(dim=3).values - features
    return torch.stack([features, relative], dim=-1).flatten(3)


class FusedMaxRelative(torch.autograd.Function):
    """`compute_max_relative` through a kernel module. It saves its output, as the next layer does."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, grid: WindowGrid, k: int, adaptive: bool, kernel: ModuleType
    ) -> Tensor:
        bias, counts = _get_kernel_tables(features.shape[-1], grid.size, k, adaptive, features.device)
        output, neighbors = kernel.forward(features.detach().contiguous(), grid, bias, counts, k)
        ctx.save_for_backward(output, neighbors)
        ctx.grid, ctx.kernel = grid, kernel
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, neighbors = ctx.saved_tensors
        result = ctx.kernel.backward(gradient.contiguous(), output.detach(), neighbors, ctx.grid)
        return result, None, None, None, None


@cache
def _get_kernel_tables(
    channels: int, size: int, k: int, adaptive: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    bias, counts = _get_tables(channels, size, k, adaptive, torch.float32, device)
    return F.pad(bias, (0, MAX_KERNEL_WINDOW_SIZE**2 - size**2) * 2), counts


def _measure_mismatch(kernel: ModuleType, like: Tensor, has_gradient: bool, size: int, k: int) -> float:
    """The fraction of values in which `kernel` differs from the reference, for features `like` (C,)."""
    generator, grid = torch.Generator().manual_seed(0), WindowGrid(size, size // 2, size // 2)
    features = torch.randn(2, 2 * size + 1, size + 3, len(like), generator=generator).to(like)
    features.requires_grad_(has_gradient)
    outputs = FusedMaxRelative.apply(features, grid, k, True, kernel), max_relative_plain(features, grid, k)
    pairs: list[tuple[Tensor, ...]] = [outputs]
    if has_gradient:
        weights = torch.randint(-3, 4, outputs[0].shape, generator=generator).to(
            like
        )  # Their sums are exact.
        pairs.append(tuple(torch.autograd.grad(output, features, weights)[0] for output in outputs))
    return max((actual != expected).float().mean().item() for actual, expected in pairs)


@cache
def load_verified_kernel(
    module_name: str,
    device: torch.device,
    dtype: torch.dtype,
    channels: int,
    has_gradient: bool,
    size: int,
    k: int,
) -> ModuleType | None:
    """Return the kernel module if it matches the reference with these constants. If not, warn."""
    # The hooks replace those of an enclosing `checkpoint`, whose recomputation would not repeat this check.
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            hooks,
        ):
            kernel, like = import_module(module_name), torch.empty(channels, dtype=dtype, device=device)
            ratio = _measure_mismatch(kernel, like, has_gradient, size, k)
        if ratio <= MAX_MISMATCH_RATIO:
            return kernel
        cause = f"{ratio:.0%} of its values differ"
    except Exception as error:  # Triton raises many types: for a missing C compiler, an old GPU, and so on.
        cause = f"{type(error).__name__}: {error}"
    warnings.warn(f"{module_name} is replaced by the slower reference implementation ({cause})", stacklevel=2)
    return None


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def _select_kernel(features: Tensor, grid: WindowGrid, k: int) -> ModuleType | None:
    if is_reference_mode() or grid.size > MAX_KERNEL_WINDOW_SIZE:
        return None
    if features.is_cpu and features.dtype in (torch.float32, torch.bfloat16):
        return import_module("wigseg.ops.graph_cpu")
    is_enabled = os.environ.get("WIGSEG_TRITON") != "0"
    if not (features.is_cuda and features.dtype != torch.float64 and is_enabled and _has_triton()):
        return None
    has_gradient = features.requires_grad and torch.is_grad_enabled()
    if has_gradient and torch.are_deterministic_algorithms_enabled():  # The backward kernel adds atomically.
        return None
    constants = features.device, features.dtype, features.shape[-1], has_gradient, grid.size, k
    return load_verified_kernel("wigseg.ops.graph_triton", *constants)


def compute_max_relative(features: Tensor, grid: WindowGrid, k: int, adaptive: bool = True) -> Tensor:
    """Each node's feature h, interleaved by channel with maxⱼ hⱼ − h over its nearest neighbors.

    (B, H, W, C) -> (B, H, W, 2C). Among equal maxima, the gradient goes to the lower index.
    """
    kernel = _select_kernel(features, grid, k)
    if kernel is None:
        return max_relative_plain(features, grid, k, adaptive)
    return FusedMaxRelative.apply(features, grid, k, adaptive, kernel)
