"""A context head that proposes several masks, and predicts the IoU of each (Kirillov et al., ICCV 2023)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.registry import MODELS
from timm.models.vision_transformer import Block as AttentionBlock
from torch import Tensor, nn

from wigseg.errors import WigsegError
from wigseg.models.heads.context_head import GROUP_NORM, Context, ContextHead
from wigseg.models.layers import Conv, select_attention_by_device
from wigseg.ops.sampling import upsample_bilinear

STEM_CHANNELS = (16, 32, 48)
OFFSET_GAIN = 0.5


class MultiMaskContext(Context):
    """A `Context` with the masks that its logits were selected from."""

    candidates: Tensor  # Logits (B, 1 + mask_count, h, w). The first is the mean mask.
    predicted_ious: Tensor  # (B, 1 + mask_count)


@MODELS.register_module()
class MultiMaskHead(ContextHead):
    """A `ContextHead` for a vision transformer, whose context branch needs `with_pixels=True`.

    A small convolutional stem on the pixels supplies the edges within a patch. The mean mask is trained on
    every label, so it is uncertain about an ambiguous part. Each further mask adds an offset to it, and is
    trained mostly where it is the closest to the label, so it includes or excludes such a part.

    Args:
        mask_count: The number of masks besides the mean mask.
        select_best: In inference, return the mask with the highest predicted IoU, and not the mean mask.
        options: The arguments of `ContextHead`.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        in_strides: Sequence[int],
        mask_count: int = 3,
        select_best: bool = True,
        **options: Any,
    ) -> None:
        if in_strides[0] != 1:
            raise WigsegError("MultiMaskHead needs model.context.with_pixels=True")
        patch_size = in_strides[-1]
        stem_strides: Any = (patch_size / 4, patch_size / 2)
        super().__init__((*STEM_CHANNELS[1:], *in_channels[1:]), (*stem_strides, *in_strides[1:]), **options)
        self.select_best = select_best
        self.stem = nn.ModuleList(
            Conv(in_width, out_width, 3, stride=2, norm_cfg=GROUP_NORM, activation="gelu")
            for in_width, out_width in zip((in_channels[0], *STEM_CHANNELS), STEM_CHANNELS, strict=False)
        )
        width = self.position.conv.in_channels
        self.queries = nn.Parameter(torch.randn(1, 1 + mask_count, width))
        self.query_attention = AttentionBlock(width, max(width // 64, 1), 2.0, qkv_bias=True)
        select_attention_by_device(self.query_attention)
        self.query_norm = nn.LayerNorm(width)
        self.to_offset_weights = nn.Linear(width, self.feature_channels)
        self.to_offset_features = Conv(self.feature_channels, self.feature_channels, norm_cfg=None)
        self.to_iou = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, 1), nn.Sigmoid())

    def forward(self, feature_maps: Sequence[Tensor]) -> Context:
        pixels, *token_maps = feature_maps
        # At 16 pixels per token, the stem's last two outputs match the first two upsampling steps.
        stem_maps = [upsample_bilinear(pixels, [16 * length for length in token_maps[-1].shape[2:]])]
        for layer in self.stem:
            stem_maps.append(layer(stem_maps[-1]))
        levels = self.decode_levels([*stem_maps[2:], *token_maps])
        features, mean_logits = levels[-2], self.compute_logits(levels[-1]).float()

        tokens = levels[0].flatten(2).mT  # (B, h·w, C)
        queries = self.queries.expand(tokens.shape[0], -1, -1)
        queries = self.query_attention(torch.cat([queries, tokens], dim=1))[:, : queries.shape[1]]
        queries = self.query_norm(queries)  # (B, 1 + mask_count, C)
        offsets = torch.einsum(
            "bkc,bchw->bkhw", self.to_offset_weights(queries[:, 1:]), self.to_offset_features(features)
        )
        offsets = OFFSET_GAIN * upsample_bilinear(offsets.float(), mean_logits.shape[2:])
        candidates = torch.cat([mean_logits, mean_logits.detach() + offsets], dim=1)
        predicted_ious = self.to_iou(queries)[..., 0].float()

        logits = mean_logits
        if self.select_best and not self.training:
            logits = candidates.take_along_dim(predicted_ious.argmax(1)[:, None, None, None], dim=1)
        context = MultiMaskContext(features, logits)
        context.candidates, context.predicted_ious = candidates, predicted_ious
        return context
