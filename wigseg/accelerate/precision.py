"""Compute dtypes, and cached low-precision copies of frozen weights."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wigseg.accelerate.quantization import Int8Linear
from wigseg.ops.mode import is_reference_mode


def get_compute_dtype(like: Tensor) -> torch.dtype:
    """The dtype in which a layer with the weight `like` runs, under the current autocast state."""
    device = like.device.type
    if like.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return like.dtype


def has_bfloat16(device: torch.device) -> bool:
    """Whether the processor multiplies bfloat16 natively; emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class _CachedCastLinear(nn.Linear):
    """Caches the cast of its frozen weight, which autocast would repeat on every call."""

    _cache: tuple[tuple, Callable[[Tensor], Tensor]] | None = None

    def _build_linear_function(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        return partial(F.linear, weight=self.weight.to(dtype), bias=self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight, dtype = self.weight, get_compute_dtype(self.weight)
        if dtype == weight.dtype or weight.requires_grad or weight.is_inference() or is_reference_mode():
            return super().forward(x)
        cache_key, entry = (dtype, weight.data_ptr(), weight._version), self._cache
        if entry is None or entry[0] != cache_key:
            with torch.inference_mode(False):
                self._cache = entry = cache_key, self._build_linear_function(dtype)
        return entry[1](x)

    def __getstate__(self) -> dict:
        return super().__getstate__() | {"_cache": None}  # Packed oneDNN weights cannot be pickled.


class _CachedInt8Linear(_CachedCastLinear):
    def _build_linear_function(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        if self.weight.is_cpu and dtype == torch.bfloat16 and has_bfloat16(self.weight.device):
            return Int8Linear(self.weight, self.bias)
        return super()._build_linear_function(dtype)


def cache_weight_casts(frozen: nn.Module, integers: bool = False) -> None:
    """Patch the linear layers of a `frozen` network. With `integers`, a CPU uses int8, not bfloat16."""
    for layer in frozen.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _CachedInt8Linear if integers else _CachedCastLinear
