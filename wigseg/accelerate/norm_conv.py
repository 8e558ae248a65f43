"""BatchNorm, activation and convolution as one autograd function that saves one feature map, not three."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wigseg.accelerate.folded import ACTIVATIONS

aten = torch.ops.aten


class _NormActivationConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_weight: Tensor,
        norm_bias: Tensor,
        weight: Tensor,
        bias: Tensor,
        layers: tuple,
    ) -> Tensor:
        norm, activation, conv = ctx.layers = layers
        norm.num_batches_tracked += 1
        normalized, mean, inverse_std = torch.native_batch_norm(
            x, norm_weight, norm_bias, norm.running_mean, norm.running_var, True, norm.momentum, norm.eps
        )
        ctx.save_for_backward(x, norm_weight, norm_bias, weight, mean, inverse_std)
        activated = (
            normalized if activation == "none" else getattr(aten, f"{activation}_")(normalized)
        )  # In place.
        return F.conv2d(activated, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, norm_weight, norm_bias, weight, mean, inverse_std = ctx.saved_tensors
        norm, activation, conv = ctx.layers
        # Recomputing the two unsaved feature maps is cheap; no convolution is repeated.
        normalized = torch.native_batch_norm(
            x, norm_weight, norm_bias, mean, inverse_std**-2, False, 0.0, 0.0
        )[0]
        output_mask = [True] * 3
        conv_arguments = (conv.stride, conv.padding, conv.dilation, False, [0, 0], conv.groups)
        gradient, weight_gradient, bias_gradient = aten.convolution_backward(
            gradient,
            ACTIVATIONS[activation](normalized),
            weight.to(x.dtype),
            [len(weight)],
            *conv_arguments,
            output_mask,
        )
        if activation == "gelu":
            aten.gelu_backward(gradient, normalized, grad_input=gradient)
        elif activation == "relu":
            aten.threshold_backward(gradient, normalized, 0, grad_input=gradient)
        del normalized  # The result can reuse its memory.
        norm_gradients = aten.native_batch_norm_backward(
            gradient, x, norm_weight, None, None, mean, inverse_std, True, norm.eps, output_mask
        )
        return *norm_gradients, weight_gradient, bias_gradient, None


def can_fuse_norm(x: Tensor, norm: nn.Module | None) -> bool:
    """Whether `norm` is a standard BatchNorm2d in training mode, with several values per channel in `x`."""
    if type(norm) is not nn.BatchNorm2d:
        return False
    is_standard = norm.affine and norm.track_running_stats and bool(norm.momentum)
    return is_standard and norm.training and x.numel() > x.shape[1]


def run_norm_activation_conv(x: Tensor, norm: Any, activation: str, conv: nn.Conv2d) -> Tensor:
    """conv(activation(norm(x))). Requires `can_fuse_norm(x, norm)`."""
    return _NormActivationConv.apply(
        x, norm.weight, norm.bias, conv.weight, conv.bias, (norm, activation, conv)
    )
