"""Predicts a full-resolution correction of the prior from both branches' features."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.accelerate.bands import in_bands
from wigseg.accelerate.reach import Reach, local
from wigseg.errors import WigsegError
from wigseg.models.builder import build_module
from wigseg.models.heads.grafting import Grafting
from wigseg.models.heads.wide_grafting import WideGrafting
from wigseg.models.layers import Conv, ConvChain
from wigseg.ops.sampling import upsample_2x

# A correction may have to span the full logit range; the gain lets small weights do so.
CORRECTION_GAIN = 4.0


@local
class UpsampleMerge(nn.Module):
    """Upsamples a feature map (B, C, ⌈H/2⌉, ⌈W/2⌉) and fuses it with a finer one (B, C', H, W)."""

    def __init__(self, coarse_channels: int, fine_channels: int, channels: int) -> None:
        super().__init__()
        self.reduce = Conv(coarse_channels, channels)
        self.lateral = Conv(fine_channels, channels)
        self.mix = Conv(channels, channels, 3, activation="relu")
        self.reach = Reach(self, fine_channels, halo=2, align=2, in_strides=(2, 1))

    @in_bands
    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.mix(self.lateral(fine, residual=upsample_2x(self.reduce(coarse), fine.shape[2:])))


@local
class PixelHead(nn.Module):
    """Stride-4 features and the input pixels (B, 4, H, W) -> the correction (B, 1, H, W).

    It runs at stride 2 and ends in a pixel shuffle, at a quarter of the cost of a full-resolution layer.
    """

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.reduce = Conv(in_channels, channels)
        self.lateral = Conv(4, channels, 3, stride=2, activation="relu")
        output_conv = Conv(channels, 4, 3, norm_cfg=None)
        self.convs = ConvChain(Conv(channels, channels, 3, activation="relu"), output_conv)
        for parameter in output_conv.parameters():  # The initial correction is close to zero.
            parameter.detach().mul_(0.01)
        self.reach = Reach(self, channels // 4, halo=8, align=4, in_strides=(4, 1))

    @in_bands
    def forward(self, features: Tensor, pixels: Tensor) -> Tensor:
        height, width = pixels.shape[2:]
        coarse = upsample_2x(self.reduce(features), ((height + 1) // 2, (width + 1) // 2))
        subpixels = self.convs(self.lateral(pixels, residual=coarse)) * CORRECTION_GAIN
        return F.pixel_shuffle(subpixels, 2).narrow(2, 0, height).narrow(3, 0, width)


class Grafted(NamedTuple):
    """The inputs of grafting, for the auxiliary and attention losses."""

    stride: int
    detail: Tensor  # (B, C, H / stride, W / stride)
    context: Tensor  # The same shape.
    auxiliary_logits: tuple[Tensor, Tensor]  # Predicted from `detail` and from `context`, on that grid.
    grafting: nn.Module | None = None


class Decoded(NamedTuple):
    correction: Tensor  # (B, 1, H, W), to be added to the prior.
    grafted: Grafted | None = None  # Needed in training only.


@MODELS.register_module()
class Decoder(nn.Module):
    """Decodes the detail branch's feature maps from coarse to fine, and grafts the context at one stride.

    Args:
        in_channels, in_strides: Of the detail branch's feature maps.
        context_channels: Of the context head's features.
        stride: The stride of grafting; one of `in_strides`.
        channels: The width at that stride and deeper.
        fine_channels, pixel_channels: The width at finer strides, and in the pixel head.
        grafting: The grafting module's config. With None, the context is only concatenated.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        in_strides: Sequence[int],
        context_channels: int,
        grafting: dict | None,
        stride: int = 16,
        channels: int = 64,
        fine_channels: int = 32,
        pixel_channels: int = 16,
    ) -> None:
        super().__init__()
        if list(in_strides) != [4 * 2**level for level in range(len(in_strides))] or stride not in in_strides:
            raise WigsegError(
                f"The detail branch must return features at strides 4, 8, 16 and so on, up to the decoder's "
                f"stride of {stride} at least; its strides are {list(in_strides)}."
            )
        self.stride = stride
        self.deepest = Conv(in_channels[-1], channels)
        widths = [channels if level >= stride else fine_channels for level in reversed(in_strides)]
        merges = [
            UpsampleMerge(coarse, fine, width)
            for (coarse, width), fine in zip(pairwise(widths), reversed(in_channels[:-1]), strict=True)
        ]
        split_index = sum(level > stride for level in in_strides)
        self.before, self.after = nn.ModuleList(merges[:split_index]), nn.ModuleList(merges[split_index:])
        self.adapt = Conv(context_channels, channels, norm_cfg=None)
        self.grafting = None if grafting is None else build_module(grafting, Grafting, channels=channels)
        # Grafting only re-weights detail features, so the context's features are concatenated too.
        self.join = Conv(2 * channels, channels, activation="relu")
        self.pixel_head = PixelHead(widths[-1], pixel_channels)
        self.detail_side, self.context_side = (Conv(channels, 1, 3, norm_cfg=None) for _ in range(2))

    def forward(self, maps: list[Tensor], context_at: Callable[..., Tensor], pixels: Tensor) -> Decoded:
        """Return the correction, and in training the inputs of grafting.

        Args:
            maps: The detail branch's feature maps, finest first. Each is popped, which frees its memory.
            context_at: Returns the context's features at a stride, (B, C, ⌈H / stride⌉, ⌈W / stride⌉).
            pixels: The detail branch's input, (B, 4, H, W).
        """
        detail = self.deepest(maps.pop())
        for merge in self.before:
            detail = merge(detail, maps.pop())
        context = self.adapt(context_at(self.stride))
        keys = context
        if isinstance(self.grafting, WideGrafting):
            keys = self.adapt(context_at(*self.grafting.compute_key_geometry(pixels.shape[2:], self.stride)))
        x = detail if self.grafting is None else self.grafting(detail, keys)
        x = self.join(torch.cat([x, context], dim=1))
        for merge in self.after:
            x = merge(x, maps.pop())
        correction = self.pixel_head(x, pixels)
        if not self.training:
            return Decoded(correction)
        auxiliary_logits = self.detail_side(detail), self.context_side(context)
        return Decoded(correction, Grafted(self.stride, detail, context, auxiliary_logits, self.grafting))
