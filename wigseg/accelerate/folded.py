"""Convolution with BatchNorm folded into it, for inference."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wigseg.accelerate.guards import BATCH_NORMS, has_hooks, is_fast_inference_allowed
from wigseg.accelerate.precision import get_compute_dtype, has_bfloat16

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "relu": F.relu, "none": lambda x: x}
PACKED_SHAPE_COUNT = 4  # Each layer keeps its packed weight for this many input shapes.


class FoldableLayer(nn.Module):
    """A layer with `conv`, `norm` and `activation`, whose `forward` has `fold_in_inference`."""

    conv: Any
    norm: Any
    activation: str


class FoldedConv:
    """Convolution, BatchNorm, activation and residual sum as one operator, on channels-last tensors."""

    def __init__(self, conv: nn.Conv2d, norm: Any, activation: str, like: Tensor) -> None:
        assert conv.bias is not None
        weight, bias = conv.weight.detach(), conv.bias.detach()
        if norm is not None:
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight, bias = weight * scale[:, None, None, None], (bias - norm.running_mean) * scale + norm.bias
        self.weight = weight.to(like.dtype, memory_format=torch.channels_last)
        self.bias, self.activation = bias.to(like.dtype), activation
        self.conv_arguments: tuple = (conv.padding, conv.stride, conv.dilation, conv.groups)
        # oneDNN applies the activation or sum while the result is still in registers.
        self.is_fused = (
            like.is_cpu
            and torch.backends.mkldnn.is_available()
            and (like.dtype == torch.float32 or (like.dtype == torch.bfloat16 and has_bfloat16(like.device)))
        )
        if self.is_fused:
            # The layout depends on the input's shape, and another shape's layout is up to 100 times slower.
            pack = partial(torch.ops.mkldnn._reorder_convolution_weight, self.weight, *self.conv_arguments)
            self.pack_weight = lru_cache(PACKED_SHAPE_COUNT)(pack)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if not self.is_fused:
            padding, stride, dilation, groups = self.conv_arguments
            x = ACTIVATIONS[self.activation](
                F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
            )
            return x if residual is None else x + residual
        convolve, weight = torch.ops.mkldnn._convolution_pointwise, self.pack_weight(x.shape)
        if residual is not None and self.activation == "none" and residual.dtype == x.dtype:
            return convolve.binary(
                x, residual, weight, self.bias, *self.conv_arguments, "add", 1.0, None, [], None
            )
        x = convolve.default(x, weight, self.bias, *self.conv_arguments, self.activation, [], "none")
        return x if residual is None else x.add_(residual)


FoldedLayers = dict[tuple[nn.Module, torch.dtype], FoldedConv]
_folded_layers: ContextVar[FoldedLayers | None] = ContextVar("folded_layers", default=None)


@contextmanager
def cache_folded_layers(layers: FoldedLayers | None = None) -> Iterator[None]:
    """Fold each layer only once inside this block, in which no weight may change.

    Without `layers`, the cache is that of the enclosing block, or a new one.
    """
    layers = _folded_layers.get() if layers is None else layers
    token = _folded_layers.set({} if layers is None else layers)
    try:
        yield
    finally:
        _folded_layers.reset(token)


class FoldedLayerCache:
    """Keeps a model's folded layers between calls, for as long as their weights keep their values.

    It compares the values, since a write through `.data`, as in weight averaging, leaves no other trace.
    """

    def __init__(self) -> None:
        self._state: tuple[list, Tensor, FoldedLayers] | None = None

    def __reduce__(self) -> tuple:
        return type(self), ()  # Packed oneDNN weights cannot be pickled.

    @contextmanager
    def reuse_layers(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """As `cache_folded_layers`, for a model with these `modules`."""
        layers = None
        if is_fast_inference_allowed() and (snapshot := _take_snapshot(modules)):
            state = self._state
            if state is None or state[0] != snapshot[0] or not torch.equal(state[1], snapshot[1]):
                self._state = state = *snapshot, {}
            layers = state[2]
        with cache_folded_layers(layers):
            yield


def _take_snapshot(modules: Iterable[Any]) -> tuple[list, Tensor] | None:
    """Return all that `FoldedConv` reads: the attributes, and the concatenated tensors."""
    attributes: list = []
    tensors: list[Tensor] = []
    for layer in modules:
        if isinstance(layer, FoldableLayer) and _can_fold_layer(layer):
            conv, norm = layer.conv, layer.norm
            weight = conv.weight
            attributes += layer, layer.activation, weight.shape, weight.dtype, weight.device
            attributes += conv.padding, conv.stride, conv.dilation, conv.groups, norm and norm.eps
            tensors += weight, conv.bias
            if norm is not None:
                tensors += norm.weight, norm.bias, norm.running_mean, norm.running_var
    return (attributes, torch._utils._flatten_dense_tensors(tensors)) if tensors else None


def has_unmodified_submodules(layer: Any) -> bool:
    """Whether a `Conv` still has the convolution type that it was built with, and no submodule has hooks."""
    conv, norm = layer.conv, layer.norm
    is_unmodified = type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and conv.bias is not None
    return is_unmodified and not has_hooks(conv) and (norm is None or not has_hooks(norm))


def _can_fold_layer(layer: Any) -> bool:
    norm = layer.norm
    has_constant_statistics = (
        type(norm) in BATCH_NORMS and norm.affine and norm.track_running_stats and not norm.training
    )
    return (norm is None or has_constant_statistics) and has_unmodified_submodules(layer)


def fold_in_inference(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate `Conv.forward`, so that inference runs the layer as one `FoldedConv`."""

    @wraps(forward)
    def run_folded(layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not (is_fast_inference_allowed() and _can_fold_layer(layer)):
            return forward(layer, x, residual)
        x = x.to(get_compute_dtype(layer.conv.weight)).contiguous(memory_format=torch.channels_last)
        cache = _folded_layers.get()
        cache = {} if cache is None else cache
        if (layer, x.dtype) not in cache:
            cache[layer, x.dtype] = FoldedConv(layer.conv, layer.norm, layer.activation, x)
        return cache[layer, x.dtype](x, residual)

    return run_folded
