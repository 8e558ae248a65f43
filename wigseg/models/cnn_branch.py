"""A frozen, pretrained CNN beside the detail branch. It distinguishes object boundaries from texture."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wigseg.errors import WigsegError
from wigseg.models.branch import (
    ALIGNED_SIZE,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Branch,
    Normalize,
    compute_feature_size,
)
from wigseg.models.layers import Conv

KEY_CHANNELS = 64
INITIAL_GAIN = 0.2  # Small, so that the new inputs barely perturb a trained detail branch.


class CnnFeatures(NamedTuple):
    additions: list[Tensor]  # One for each of the detail branch's first feature maps, with its shape.
    keys: Tensor  # (B, KEY_CHANNELS, h, w) on the grafting grid.


class CnnBranch(Branch):
    """Encodes the same crops as the detail branch.

    Args:
        detail_channels, detail_strides: Of the detail branch's feature maps.
        stride: The stride of the grafting grid.
        joins: Where its features are added: before each of WiGNet's 'stages', to the detail branch's output
            'maps', or 'nowhere'. Grafting takes its keys from them in any case.
        drop: The fraction of training crops that omit it, so that large passes can omit it too.
    """

    def __init__(
        self,
        detail_channels: Sequence[int],
        detail_strides: Sequence[int],
        stride: int,
        backbone: dict,
        joins: str = "stages",
        drop: float = 0.0,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        super().__init__(backbone)
        if joins not in ("stages", "maps", "nowhere"):
            raise WigsegError(f"cnn.joins must be 'stages', 'maps' or 'nowhere', not {joins!r}")
        if not 0 <= drop < 1:
            raise WigsegError(f"cnn.drop must be at least 0 and below 1, not {drop}")
        self.joins, self.drop, self.stride = joins, drop, stride
        self.normalize = Normalize(mean, std)
        self._infer_output_shapes(3, ALIGNED_SIZE, "The CNN branch must accept any input size.")
        if self.strides != list(detail_strides)[: len(self.strides)] or stride not in self.strides:
            raise WigsegError(
                f"The CNN branch must return features at the detail branch's strides, up to the decoder's "
                f"stride of {stride} at least; its strides are {self.strides}."
            )
        channel_pairs = zip(self.channels, [] if joins == "nowhere" else detail_channels, strict=False)
        self.laterals = nn.ModuleList(
            Conv(in_channels, out_channels) for in_channels, out_channels in channel_pairs
        )
        self.to_keys = Conv(self.channels[self.strides.index(stride)], KEY_CHANNELS)
        for layer in self.modules():
            if isinstance(layer, Conv) and layer.norm:
                nn.init.constant_(layer.norm.weight, INITIAL_GAIN)
        self.train()

    def train(self, mode: bool = True) -> CnnBranch:
        super().train(mode)
        self.backbone.eval().requires_grad_(False)
        return self

    def create_zero_features(self, images: Tensor) -> CnnFeatures:
        """Return the substitute for `forward`'s output in a pass that omits the CNN."""
        size = compute_feature_size(images.shape[2:], self.stride)
        return CnnFeatures([], self.normalize.scale.new_zeros(images.shape[0], KEY_CHANNELS, *size))

    def forward(self, images: Tensor) -> CnnFeatures:
        """RGB (B, 3, H, W) from 0 to 255."""
        drop_count = int(self.drop * len(images)) if self.training else 0
        with torch.no_grad():
            feature_maps = self.backbone(self.normalize(images[drop_count:] if drop_count else images))
        outputs = [lateral(x) for lateral, x in zip(self.laterals, feature_maps, strict=False)]
        outputs.append(self.to_keys(feature_maps[self.strides.index(self.stride)]))
        if drop_count:
            outputs = [F.pad(x, (0, 0, 0, 0, 0, 0, drop_count, 0)) for x in outputs]
        return CnnFeatures(outputs[:-1], outputs[-1])
