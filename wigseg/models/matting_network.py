"""The matting network: predicts the transition region and its alpha from an image and a binary mask.

Locally, alpha is an affine function of a pixel's color (Levin et al., CVPR 2006). The network predicts the
coefficients on a coarse grid, so it can run on a downsampled image and still give an alpha per native pixel.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.models.heads.decoder import UpsampleMerge
from wigseg.models.layers import Conv, ConvChain
from wigseg.models.losses.matting import matting_losses
from wigseg.models.segmentor import stack_samples
from wigseg.ops.sampling import upsample_2x, upsample_bilinear

MATTE_STRIDE = 2
COLOR_STRIDE = 4  # Of the foreground and background color estimates.
EROSION_RADII = (1, 3, 6)  # At `COLOR_STRIDE`. Colors are estimated from the mask eroded by each.
PYRAMID_LEVEL_COUNT = 5  # Of the interpolation that extends the colors across the boundary.
CONTRAST_EPSILON = 0.003  # A squared distance of RGB from 0 to 1. Below it, alpha estimates approach 0.5.


class Matte(NamedTuple):
    """The network's outputs, at `MATTE_STRIDE`."""

    transition_logits: Tensor  # (B, 1, h, w): positive on hair, fur and blur.
    alpha_coefficients: Tensor  # (B, 4, h, w): the weights of RGB from 0 to 1, and the bias.

    def compute_alpha(self, images: Tensor) -> Tensor:
        """RGB (B, 3, H, W) from 0 to 255 -> the unclamped alpha (B, 1, H, W)."""
        coefficients = upsample_bilinear(self.alpha_coefficients, images.shape[2:])
        return (coefficients[:, :3] * images / 255).sum(1, keepdim=True) + coefficients[:, 3:]


def _interpolate_push_pull(colors: Tensor, weights: Tensor) -> Tensor:
    """Keep `colors` (B, 3, h, w) where `weights` (B, 1, h, w) are high, and interpolate them elsewhere."""
    levels = [torch.cat([colors * weights, weights], dim=1)]
    for _ in range(PYRAMID_LEVEL_COUNT):
        levels.append(F.avg_pool2d(levels[-1], 3, 2, 1))
    sums = levels.pop()
    for level in reversed(levels):
        sums = level + 0.2 * upsample_2x(sums, level.shape[2:])
    return sums[:, :3] / sums[:, 3:]


def _erode_region(region: Tensor, radius: int) -> Tensor:
    """The minimum of (B, 1, h, w) over a square, which is separable."""
    size = 2 * radius + 1
    columns = F.max_pool2d(1 - region, (size, 1), 1, (radius, 0))
    return 1 - F.max_pool2d(columns, (1, size), 1, (0, radius))


def _estimate_coefficients(rgb: Tensor, masks: Tensor) -> list[Tensor]:
    """Per erosion radius, return coefficients (B, 4, h, w) that map background to 0 and foreground to 1."""
    colors, coverage = (F.avg_pool2d(x, COLOR_STRIDE // MATTE_STRIDE, ceil_mode=True) for x in (rgb, masks))
    estimates = []
    for radius in EROSION_RADII:
        foreground, background = (
            _interpolate_push_pull(colors, _erode_region(region, radius) ** 4 + 1e-4 * region + 1e-9)
            for region in (coverage, 1 - coverage)
        )
        difference = foreground - background
        slope = difference / (difference.square().sum(1, keepdim=True) + CONTRAST_EPSILON)
        bias = 0.5 - (slope * (foreground + background) / 2).sum(1, keepdim=True)
        estimates.append(torch.cat([slope, bias], dim=1))
    return estimates


def _to_constant_coefficients(bias: Tensor) -> Tensor:
    """(B, 1, h, w) -> (B, 4, h, w), with RGB weights of zero."""
    return F.pad(bias, (0, 0, 0, 0, 3, 0))


@MODELS.register_module(name="Matter")
class MattingNetwork(BaseModel):
    """A small U-Net that blends the binary mask with closed-form estimates of the alpha coefficients.

    Args:
        channels: The width at strides 2, 4, 8 and so on.
    """

    is_matting_network = True  # Identifies this class to `wigseg.checkpoints.formats`.
    view_size = 336  # It has no context input, but the pipeline samples textures from one.

    def __init__(self, channels: Sequence[int] = (16, 32, 56, 80, 96)) -> None:
        super().__init__()
        self.stem = Conv(4, channels[0], 3, stride=MATTE_STRIDE, activation="relu")
        self.join = Conv(channels[0] + 2 * len(EROSION_RADII), channels[0], 3, activation="relu")
        self.stages = nn.ModuleList(
            ConvChain(
                Conv(in_width, width, 3, stride=2, activation="relu"),
                Conv(width, width, 3, activation="relu"),
            )
            for in_width, width in pairwise(channels)
        )
        self.merges = nn.ModuleList(
            UpsampleMerge(coarse, fine, fine) for coarse, fine in pairwise(reversed(channels))
        )
        self.head = Conv(channels[0], 4 + len(EROSION_RADII), 3, norm_cfg=None)
        for parameter in self.head.parameters():
            parameter.detach().mul_(0.1)

    def predict_matte(self, images: Tensor, masks: Tensor) -> Matte:
        """Take RGB (B, 3, H, W) from 0 to 255, and binary masks (B, 1, H, W) from 0 to 1."""
        rgb = images / 255
        colors, coverage = (F.avg_pool2d(x, MATTE_STRIDE, ceil_mode=True) for x in (rgb, masks))
        estimates = [upsample_2x(x, colors.shape[2:]) for x in _estimate_coefficients(colors, coverage)]
        descriptors = []  # Each estimate's alpha, and the L1 norm of its slope.
        for slope, bias in (estimate.split([3, 1], dim=1) for estimate in estimates):
            alpha = (slope * colors).sum(1, keepdim=True) + bias
            descriptors += [2 * alpha.clamp(-0.5, 1.5) - 1, slope.abs().sum(1, keepdim=True) / 8]

        x = self.stem(torch.cat([4 * rgb - 2, 2 * masks - 1], dim=1))
        feature_maps = [self.join(torch.cat([x, *(item.to(x.dtype) for item in descriptors)], dim=1))]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        x = feature_maps.pop()
        for merge in self.merges:
            x = merge(x, feature_maps.pop())
        outputs = self.head(x).to(rgb.dtype)
        transition_logits, gain, shift, blend_logits = outputs.split([1, 1, 1, 1 + len(estimates)], dim=1)

        candidates = [_to_constant_coefficients(coverage), *estimates]
        weights = (3 * blend_logits).softmax(1).split(1, dim=1)
        blended = sum(weight * candidate for weight, candidate in zip(weights, candidates, strict=True))
        # A gain above 1 around alpha 0.5 keeps textured foreground and background saturated.
        coefficients = (1.1 + gain) * blended + _to_constant_coefficients(shift - (0.1 + gain) / 2)
        return Matte(4 * transition_logits, coefficients)

    def forward(self, inputs: Any, data_samples: Any = None, mode: str = "loss") -> dict[str, Tensor]:
        """Return the losses of a batch from `PackCrops` whose masks are true alphas and that has priors."""
        batch = {name: x.flatten(0, 1) for name, x in stack_samples(inputs | data_samples).items()}
        images, masks = batch["crops"].float(), (batch["priors"] > 0).float()
        matte, target = self.predict_matte(images, masks), batch["crop_masks"] / 255
        return matting_losses(matte.compute_alpha(images), matte.transition_logits, target, batch["valid"])
