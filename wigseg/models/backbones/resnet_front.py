"""A truncated, pretrained ResNet-18 whose BatchNorm layers are folded into its convolutions."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from wigseg.checkpoints.hub import RESNET_NAME, resolve_timm_weights
from wigseg.models.backbones.external_weights import ExternalWeightsModule
from wigseg.models.layers import Conv

STAGE_CHANNELS = (64, 128, 256, 512)


class BasicBlock(nn.Module):
    """He et al.'s basic block. Where the width grows, the size halves."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        stride = channels // in_channels
        self.first = Conv(in_channels, channels, 3, stride=stride, norm_cfg=None, activation="relu")
        self.second = Conv(channels, channels, 3, norm_cfg=None)
        self.shortcut = Conv(in_channels, channels, stride=2, norm_cfg=None) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), x if self.shortcut is None else self.shortcut(x)).relu_()


@MODELS.register_module()
class ResNetFront(ExternalWeightsModule):
    """(B, 3, H, W) -> one feature map per stage, at strides 4, 8 and so on.

    Args:
        blocks: How many of each stage's two blocks to keep.
        pretrained, folder: As for `TimmEncoder`.
        external: Always load the pretrained weights, never train them, and keep them out of checkpoints.
    """

    def __init__(
        self,
        blocks: Sequence[int] = (2, 2, 1),
        pretrained: bool = False,
        folder: str | None = None,
        external: bool = False,
    ) -> None:
        super().__init__()
        self.pretrained, self.directory = pretrained, folder
        self.stem = Conv(3, STAGE_CHANNELS[0], 7, stride=2, norm_cfg=None, activation="relu")
        self.stages = nn.ModuleList(
            nn.Sequential(*(BasicBlock(width if index else in_width, width) for index in range(count)))
            for count, in_width, width in zip(
                blocks, (STAGE_CHANNELS[0], *STAGE_CHANNELS), STAGE_CHANNELS, strict=False
            )
        )
        if external:
            self.register_external_weights(RESNET_NAME, folder, ("stem", "stages"))
            try:
                self._load_pretrained_weights(self.path)
            except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
                raise self.make_invalid_file_error() from error
            self.requires_grad_(False)

    def init_weights(self) -> None:
        if self.pretrained:
            self._load_pretrained_weights(resolve_timm_weights(RESNET_NAME, self.directory))

    def _load_pretrained_weights(self, path: Path) -> None:
        state = safetensors.torch.load_file(path)

        def load_folded_layer(layer: Conv, conv: str, norm: str) -> None:
            mean, variance, gain, offset = (
                state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
            )
            weight, bias = fuse_conv_bn_weights(
                state[f"{conv}.weight"], None, mean, variance, 1e-5, gain, offset
            )
            layer.conv.load_state_dict({"weight": weight, "bias": bias})

        load_folded_layer(self.stem, "conv1", "bn1")
        for stage, blocks in enumerate(self.stages, 1):
            for index, block in enumerate(blocks.children()):
                assert isinstance(block, BasicBlock)
                name = f"layer{stage}.{index}"
                load_folded_layer(block.first, f"{name}.conv1", f"{name}.bn1")
                load_folded_layer(block.second, f"{name}.conv2", f"{name}.bn2")
                if block.shortcut:
                    load_folded_layer(block.shortcut, f"{name}.downsample.0", f"{name}.downsample.1")

    def forward(self, x: Tensor) -> list[Tensor]:
        x, feature_maps = F.max_pool2d(self.stem(x), 3, 2, 1), []
        for stage in self.stages:
            feature_maps.append(x := stage(x))
        return feature_maps
