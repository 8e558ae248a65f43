"""PGNet's staggered decoder: it climbs the transformer's feature maps, grafts, and climbs the CNN's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wigseg.models.heads.grafting import Grafting
from wigseg.models.layers import Conv, ConvChain

WIDTH = 64


def _resize_like(x: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(x, reference.shape[2:], mode="bilinear", align_corners=True)


def _build_conv(in_channels: int, kernel_size: int = 3) -> Conv:
    return Conv(in_channels, WIDTH, kernel_size, activation="relu")


class DecoderBlock(nn.Module):
    """Skip features (B, C, H, W) and the previous block's (B, 64, h, w) -> (B, 64, H, W)."""

    def __init__(self, skip_channels: int) -> None:
        super().__init__()
        self.fuse = ConvChain(_build_conv(skip_channels + WIDTH), _build_conv(WIDTH))
        self.shortcut = Conv(WIDTH, WIDTH, norm_cfg=None)
        self.refine = ConvChain(_build_conv(WIDTH), _build_conv(WIDTH))

    def forward(self, skip: Tensor, previous: Tensor) -> Tensor:
        previous = _resize_like(previous, skip)
        x = self.fuse(torch.cat([skip, previous], dim=1)) + self.shortcut(previous)
        return x + self.refine(x)


class PGNetOutput(NamedTuple):
    logits: Tensor  # (B, 1, H / 4, W / 4)
    detail: Tensor  # (B, 64, 28, 28): the CNN's features that were grafted.
    context: Tensor  # The transformer's, likewise.


class StaggeredDecoder(nn.Module):
    """The paper's S₁ to S₄ are the transformer's feature maps, and R₂ to R₅ the CNN's."""

    def __init__(self, in_channels: Sequence[int], in_strides: Sequence[int]) -> None:
        super().__init__()
        s1, s2, s3, s4, r2, r3, r4, r5 = in_channels
        self.deepest = ConvChain(_build_conv(s4, kernel_size=1), dilated := _build_conv(WIDTH))
        dilated.conv.dilation = dilated.conv.padding = (2, 2)
        self.reduce_s1, self.reduce_s2, self.reduce_r4, self.reduce_r5 = map(_build_conv, (s1, s2, r4, r5))
        self.grafting = Grafting(WIDTH, heads=8, window_size=None)
        self.mix = _build_conv(WIDTH)
        self.blocks = nn.ModuleList(map(DecoderBlock, (s3, WIDTH, WIDTH, r3, r2)))
        self.to_logits, self.detail_head, self.context_head = (
            Conv(WIDTH, 1, 3, norm_cfg=None) for _ in range(3)
        )

    def init_weights(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)

    def forward(self, feature_maps: Sequence[Tensor]) -> PGNetOutput:
        s1, s2, s3, s4, r2, r3, r4, r5 = feature_maps
        detail, context = self.reduce_r5(_resize_like(r5, s2)), self.reduce_s2(s2)
        mixed = self.mix(self.reduce_s1(_resize_like(s1, r4)) + self.reduce_r4(r4))
        x = self.deepest(s4)
        for block, skip in zip(self.blocks, (s3, self.grafting(detail, context), mixed, r3, r2), strict=True):
            x = block(skip, x)
        return PGNetOutput(self.to_logits(x), detail, context)
