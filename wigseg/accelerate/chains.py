"""Run a sequence of convolution layers with fewer intermediate feature maps."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from wigseg.accelerate.folded import has_unmodified_submodules
from wigseg.accelerate.guards import has_hooks, is_fast_path_allowed
from wigseg.accelerate.norm_conv import can_fuse_norm, run_norm_activation_conv


def can_fuse_chain(layers: Sequence[Any], conv_type: Any) -> bool:
    """Whether all `layers` are unmodified instances of `conv_type`, without hooks."""
    return is_fast_path_allowed() and all(
        type(layer) is conv_type and not has_hooks(layer) and has_unmodified_submodules(layer)
        for layer in layers
    )


def run_fused_chain(layers: Sequence[Any], x: Tensor, residual: Tensor | None) -> Tensor:
    """Apply `layers` in sequence and add `residual`. Requires `can_fuse_chain`.

    Inference fuses the residual sum into the last convolution. Training saves one feature map per layer
    for the backward pass, instead of three.
    """
    if not torch.is_grad_enabled():
        for layer in layers[:-1]:
            x = layer(x)
        return layers[-1](x, residual)
    x = layers[0].conv(x)
    for previous, layer in pairwise(layers):
        if can_fuse_norm(x, previous.norm):
            x = run_norm_activation_conv(x, previous.norm, previous.activation, layer.conv)
        else:
            x = layer.conv(previous.apply_epilogue(x))
    return layers[-1].apply_epilogue(x, residual)
