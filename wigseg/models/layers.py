"""The layers that all networks share."""

from collections.abc import Iterable
from typing import Any

import torch
from mmcv.cnn import build_norm_layer
from timm.layers import Attention
from torch import Tensor, nn

from wigseg.accelerate.chains import can_fuse_chain, run_fused_chain
from wigseg.accelerate.folded import ACTIVATIONS, FoldableLayer, fold_in_inference
from wigseg.accelerate.guards import has_hooks, is_fast_inference_allowed
from wigseg.accelerate.precision import get_compute_dtype
from wigseg.accelerate.reach import local

BATCH_NORM = {"type": "BN"}


@local
class Conv(FoldableLayer):
    """Convolution with a bias, normalization, activation, and then an optional residual sum."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        *,
        stride: int = 1,
        groups: int = 1,
        norm_cfg: dict | None = BATCH_NORM,
        activation: str = "none",
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups)
        self.norm = build_norm_layer(norm_cfg, out_channels)[1] if norm_cfg else None
        self.activation = activation

    def apply_epilogue(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Apply the normalization, the activation and the residual sum."""
        x = ACTIVATIONS[self.activation](x if self.norm is None else self.norm(x))
        return x if residual is None else x + residual

    @fold_in_inference
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.apply_epilogue(self.conv(x), residual)


@local
class ConvChain(nn.Sequential):
    """A sequence of layers that training can fuse."""

    def forward(self, x: Tensor) -> Tensor:
        return apply_layers(self, x)


def apply_layers(layers: Iterable[nn.Module], x: Tensor, residual: Tensor | None = None) -> Tensor:
    """Apply `layers` in order, and add `residual` if there is one."""
    layers = list(layers)
    convs = [conv for layer in layers for conv in (layer if type(layer) is ConvChain else [layer])]
    if can_fuse_chain(convs, Conv) and not any(map(has_hooks, layers)):
        return run_fused_chain(convs, x, residual)
    for layer in layers:
        x = layer(x)
    return x if residual is None else x + residual


class _DeviceAwareAttention(Attention):
    @property  # type: ignore[misc]
    def fused_attn(self) -> bool:
        weight = self.qkv.weight
        return weight.is_cuda or (is_fast_inference_allowed() and get_compute_dtype(weight) == torch.float32)


def select_attention_by_device(transformer: nn.Module) -> None:
    """Fuse timm's attention on a GPU, and in float32 inference. In bfloat16 a CPU is faster without."""
    for module in transformer.modules():
        if type(module) is Attention:
            module.__class__ = _DeviceAwareAttention


def accept_rgb_weights(conv: nn.Conv2d) -> None:
    """Let a first convolution with extra input channels load RGB weights; the extra weights are zero."""
    conv.register_load_state_dict_pre_hook(_pad_rgb_weights)


def _pad_rgb_weights(conv: nn.Conv2d, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    weight = state.get(prefix + "weight")
    if weight is not None and weight.shape[1] == 3 < conv.in_channels:
        state[prefix + "weight"] = nn.functional.pad(weight, (0, 0, 0, 0, 0, conv.in_channels - 3))
