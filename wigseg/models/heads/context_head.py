"""Predicts the coarse mask from the context branch's feature maps."""

from collections.abc import Sequence
from itertools import pairwise
from math import log2
from typing import NamedTuple

import torch.nn.functional as F
from mmseg.registry import MODELS
from timm.models.vision_transformer import Block as AttentionBlock
from torch import Tensor, nn

from wigseg.models.layers import Conv, select_attention_by_device
from wigseg.ops.sampling import upsample_bilinear

GROUP_NORM = {"type": "GN", "num_groups": 8}  # A batch may have one image.


class Context(NamedTuple):
    """The encoding of the full image. Both tensors cover all of it, at different resolutions."""

    features: Tensor  # (B, C, h, w)
    logits: Tensor  # (B, 1, h', w'): the coarse mask


class ContextWithoutCnn(Context):
    """The context of a pass that omits the CNN branch."""


class ContextList(Context):
    """The context of a batch of crops from several images, whose feature maps may differ in size."""

    feature_maps: list[Tensor]  # Each (1, C, hᵢ, wᵢ).
    crop_counts: list[int]  # The consecutive crops that belong to each.

    @classmethod
    def from_contexts(cls, contexts: Sequence[Context], crop_counts: list[int]) -> ContextList:
        context = cls(*contexts[0])
        context.feature_maps, context.crop_counts = [x.features for x in contexts], crop_counts
        return context


@MODELS.register_module()
class ContextHead(nn.Module):
    """Attention at the lowest resolution selects the object; 2× upsampling steps then delineate it.

    Args:
        in_channels, in_strides: Of the input feature maps. Each is added at the level nearest its size.
        channels: The width at the lowest resolution and after each upsampling step. Grafting receives the
            second-to-last level.
        attention_layers: Transformer blocks at the lowest resolution.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        in_strides: Sequence[int],
        channels: Sequence[int] = (128, 64, 64, 32),
        attention_layers: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.feature_channels = channels[-2]
        self.level_indices = [
            min(round(log2(max(in_strides) / stride)), len(channels) - 1) for stride in in_strides
        ]
        self.dropout = nn.Dropout2d(dropout)
        self.laterals = nn.ModuleList(
            Conv(width, channels[level], norm_cfg=GROUP_NORM)
            for width, level in zip(in_channels, self.level_indices, strict=True)
        )
        self.position = Conv(channels[0], channels[0], 3, groups=channels[0], norm_cfg=None)
        self.attention = nn.Sequential(
            *(
                AttentionBlock(channels[0], max(channels[0] // 64, 1), 2.0, qkv_bias=True, drop_path=dropout)
                for _ in range(attention_layers)
            )
        )
        select_attention_by_device(self.attention)
        self.expand = nn.ModuleList(
            Conv(in_width, 4 * out_width, norm_cfg=None) for in_width, out_width in pairwise(channels)
        )
        self.refine = nn.ModuleList(
            Conv(width, width, 3, norm_cfg=GROUP_NORM, activation="gelu") for width in channels[1:]
        )
        self.to_logits = Conv(channels[-1], 4, 3, norm_cfg=None)

    def forward(self, feature_maps: Sequence[Tensor]) -> Context:
        levels = self.decode_levels(feature_maps)
        return Context(levels[-2], self.compute_logits(levels[-1]))

    def compute_logits(self, features: Tensor) -> Tensor:
        """The last level (B, C, h, w) -> logits (B, 1, 2h, 2w)."""
        return F.pixel_shuffle(self.to_logits(features), 2)

    def decode_levels(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """The features after attention and after each upsampling step, (B, channelsᵢ, 2ⁱh, 2ⁱw)."""
        laterals_by_level: list[list[Tensor]] = [[] for _ in range(len(self.expand) + 1)]
        for lateral, level, x in zip(self.laterals, self.level_indices, feature_maps, strict=True):
            laterals_by_level[level].append(lateral(self.dropout(x)))

        x = _resize_and_add(*laterals_by_level[0])
        x = x + self.position(x)
        tokens = self.attention(x.flatten(2).transpose(1, 2))  # (B, h·w, C)
        outputs = [tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)]
        for expand, refine, laterals in zip(self.expand, self.refine, laterals_by_level[1:], strict=True):
            upsampled = F.gelu(F.pixel_shuffle(expand(outputs[-1]), 2))
            outputs.append(refine(_resize_and_add(upsampled, *laterals)))
        return outputs


def _resize_and_add(x: Tensor, *others: Tensor) -> Tensor:
    for other in others:
        x = x + (other if other.shape == x.shape else upsample_bilinear(other, x.shape[2:]))
    return x
