"""The context and detail branches: any backbone, with its input normalization."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
import torch.nn.functional as F
from mmengine.logging import print_log
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.accelerate.bands import in_bands
from wigseg.accelerate.precision import get_compute_dtype
from wigseg.accelerate.reach import Reach, local
from wigseg.checkpoints.formats import extract_inference_model, read_checkpoint, read_weights
from wigseg.errors import WigsegError, is_out_of_memory
from wigseg.geometry.pyramid import compute_maximum
from wigseg.models.backbones.adapted_encoder import AdaptedEncoder
from wigseg.models.backbones.encoders import FrozenEncoder
from wigseg.models.backbones.widening import can_contain_weights, load_widened_weights
from wigseg.models.backbones.wignet import WiGNet
from wigseg.models.builder import build_module
from wigseg.models.layers import accept_rgb_weights
from wigseg.models.prior_propagation import PriorPropagation

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Input sizes for probing an unknown backbone: a multiple of every stride, and a multiple of none.
ALIGNED_SIZE, UNALIGNED_SIZE = (192, 256), (65, 129)
MIN_INPUT_SIZE = 32


class Normalize(nn.Module):
    """RGB (B, 3, H, W) from 0 to 255 -> (RGB / 255 − `mean`) / `std`."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        means, stds = torch.tensor(mean).reshape(3, 1, 1), torch.tensor(std).reshape(3, 1, 1)
        self.register_buffer("scale", 1 / (255 * stds), persistent=False)
        self.register_buffer("shift", -means / stds, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return torch.addcmul(self.shift, images.to(self.scale.dtype), self.scale)


@local
class NormalizeWithPrior(Normalize):
    """RGB (B, 3, H, W) and the prior logits (B, 1, H, W) -> (B, 4, H, W), channels last."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(mean, std)
        self.reach = Reach(self, values=4, in_strides=(1, 1))

    @in_bands
    def forward(self, images: Tensor, prior: Tensor) -> Tensor:
        planes = [*super().forward(images.contiguous()).unbind(1), (prior[:, 0] / 2).tanh()]
        if torch.onnx.is_in_onnx_export():  # ONNX has no memory formats, so it would transpose.
            return torch.stack(planes, dim=1)
        dtype = get_compute_dtype(self.scale)
        return torch.stack([plane.to(dtype) for plane in planes], dim=-1).permute(0, 3, 1, 2)


class Branch(BaseModule):
    """A backbone whose feature maps have these `channels` and `strides`."""

    channels: list[int]
    strides: list[int]

    def __init__(self, backbone: dict) -> None:
        super().__init__()
        self.backbone = MODELS.build(backbone)

    def _probe_backbone(self, channels: int, size: Sequence[int], error_hint: str) -> list[Tensor]:
        """Run the backbone on zeros, since backbones have no common way to declare their shapes."""
        name = getattr(self.backbone, "name", type(self.backbone).__name__)
        self.backbone.eval()
        try:
            with torch.no_grad():
                feature_maps = self.backbone(torch.zeros(1, channels, *size))
        except (RuntimeError, AssertionError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
            raise WigsegError(
                f"{name} fails on {size[1]}×{size[0]} pixels ({cause}). {error_hint}"
            ) from error
        finally:
            self.backbone.train()
        if not isinstance(feature_maps, Sequence) or not all(
            isinstance(x, Tensor) and x.ndim == 4 for x in feature_maps
        ):
            raise WigsegError(f"{name} must return a list of feature maps (B, C, H, W) to be a backbone")
        return list(feature_maps)

    def _infer_output_shapes(self, channels: int, size: Sequence[int], error_hint: str) -> None:
        if type(self.backbone) in (WiGNet, FrozenEncoder, AdaptedEncoder):
            self.channels, self.strides = self.backbone.channels, self.backbone.strides
            return
        feature_maps = self._probe_backbone(channels, size, error_hint)
        self.channels = [x.shape[1] for x in feature_maps]
        self.strides = [round(size[0] / x.shape[2]) for x in feature_maps]


class ContextBranch(Branch):
    """Encodes the full image, resized to `view_size`² without keeping its aspect ratio.

    Args:
        backbone: The config of an mmseg backbone for RGB, `TimmEncoder` among them.
        mean, std: Of RGB from 0 to 1.
        with_pixels: Prepend the normalized input to the outputs, as a feature map of stride 1.
    """

    def __init__(
        self,
        view_size: int,
        backbone: dict,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        with_pixels: bool = False,
    ) -> None:
        super().__init__(backbone)
        self.normalize, self.with_pixels = Normalize(mean, std), with_pixels
        error_hint = f"Set model.view_size to a size that it supports, or its img_size to {view_size}."
        if isinstance(self.backbone, FrozenEncoder) and self.backbone.img_size not in (None, view_size):
            raise WigsegError(
                f"{self.backbone.name} is built for {self.backbone.img_size} pixels. {error_hint}"
            )
        self._infer_output_shapes(3, (view_size, view_size), error_hint)
        if with_pixels:
            self.channels, self.strides = [3, *self.channels], [1, *self.strides]

    def train(self, mode: bool = True) -> ContextBranch:
        super().train(mode)
        for module in self.modules():  # A batch has too few images to estimate statistics from.
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, images: Tensor, use_cache: bool = False) -> list[Tensor]:
        """RGB (B, 3, S, S) -> the backbone's feature maps."""
        x = self.normalize(images)
        pixels = [x] if self.with_pixels else []
        if use_cache and isinstance(self.backbone, FrozenEncoder) and self.backbone.cache:
            return [*pixels, *self.backbone.cache.get_features(x, self.backbone, get_compute_dtype(x))]
        return [*pixels, *self.backbone(x)]


class DetailBranch(Branch):
    """Encodes native-resolution crops of any size, with the prior as a fourth channel.

    Args:
        propagation: The arguments of a `PriorPropagation`, whose messages enter WiGNet's stages.
        pretrained: A checkpoint whose WiGNet initializes this one, which may be wider and deeper. It applies
            unless the backbone has its own `init_cfg`, or cannot contain those weights.
    """

    def __init__(
        self,
        backbone: dict,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        propagation: dict | None = None,
        pretrained: str | None = None,
    ) -> None:
        super().__init__(backbone)
        self.pixels, self.pretrained = NormalizeWithPrior(mean, std), pretrained
        for conv in self.backbone.modules():
            if isinstance(conv, nn.Conv2d) and conv.in_channels == 3 and conv.groups == 1:
                weight = torch.cat([conv.weight, torch.zeros_like(conv.weight[:, :1])], dim=1)
                conv.in_channels, conv.weight = 4, nn.Parameter(weight.detach(), conv.weight.requires_grad)
                accept_rgb_weights(conv)
        error_hint = "The detail branch must accept any input size, and start with a convolution of RGB."
        self._infer_output_shapes(4, ALIGNED_SIZE, error_hint)
        # Some backbones round their output size down (ConvNeXt), or have a minimum input size (MiT).
        self.size_multiple = self.min_input_size = 1
        if type(self.backbone) is not WiGNet:
            self.size_multiple = 1 if self._supports_size(UNALIGNED_SIZE) else max(self.strides)
            self.min_input_size = 1 if self._supports_size((1, 1)) else max(MIN_INPUT_SIZE, *self.strides)
            for size in (UNALIGNED_SIZE, (1, 1)):
                self._probe_backbone(4, self._compute_padded_size(size), error_hint)
        self.propagation = None
        if propagation is not None:
            if not isinstance(self.backbone, WiGNet):
                raise WigsegError(f"detail.propagation needs WiGNet, not {type(self.backbone).__name__}")
            shapes = {"channels": self.channels, "strides": self.strides}
            self.propagation = build_module(propagation, PriorPropagation, **shapes)

    def init_weights(self) -> None:
        super().init_weights()
        if self.pretrained and not getattr(self.backbone, "init_cfg", None):
            self._load_pretrained_backbone(self.pretrained)

    def _load_pretrained_backbone(self, source: str) -> None:
        config = extract_inference_model(read_checkpoint(source), source)[0].get("detail") or {}
        state = read_weights(source, "detail.backbone")
        if "stem.0.conv.weight" not in state:
            raise WigsegError(f"{source}: has no WiGNet in its detail branch for model.detail.pretrained")
        if not can_contain_weights(self.backbone, state):
            print_log(f"model.detail.pretrained is skipped: this backbone cannot contain {source}", "current")
            return
        # The source's input is an affine function of this branch's, which its first convolution absorbs.
        normalize = Normalize(config.get("mean", IMAGENET_MEAN), config.get("std", IMAGENET_STD))
        gain = normalize.scale / self.pixels.scale.cpu()
        offset = normalize.shift - gain * self.pixels.shift.cpu()
        weight = state["stem.0.conv.weight"] = state["stem.0.conv.weight"].float()
        state["stem.0.conv.bias"] += (weight[:, :3] * offset).sum((1, 2, 3))
        weight[:, :3] *= gain
        load_widened_weights(self.backbone, state)
        print_log(f"The detail branch starts from {source}", "current")

    def _supports_size(self, size: Sequence[int]) -> bool:
        try:
            feature_maps = self._probe_backbone(4, size, "")
        except WigsegError:
            return False
        expected_sizes = [compute_feature_size(size, stride) for stride in self.strides]
        return [x.shape[2:] for x in feature_maps] == expected_sizes

    def _compute_padded_size(self, size: Sequence[int]) -> list:
        multiples = compute_feature_size(size, self.size_multiple)
        return [compute_maximum(count * self.size_multiple, self.min_input_size) for count in multiples]

    def forward(self, pixels: Tensor, additions: Sequence[Tensor] = ()) -> list[Tensor]:
        """(B, 4, H, W) -> each (B, Cᵢ, ⌈H / strideᵢ⌉, ⌈W / strideᵢ⌉). Only WiGNet takes `additions`."""
        if self.propagation:
            pairs = zip_longest(additions, self.propagation(pixels), fillvalue=pixels.new_zeros(()))
            additions = [x + y for x, y in pairs]
        if additions:
            return list(self.backbone(pixels, additions))
        if self.size_multiple == self.min_input_size == 1:
            return list(self.backbone(pixels))
        size = pixels.shape[2:]
        height, width = self._compute_padded_size(size)
        feature_maps = self.backbone(F.pad(pixels, (0, width - size[1], 0, height - size[0]), "replicate"))
        sizes = [compute_feature_size(size, stride) for stride in self.strides]
        return [x.narrow(2, 0, h).narrow(3, 0, w) for x, (h, w) in zip(feature_maps, sizes, strict=True)]


def scale_input_size(branch: ContextBranch, size: int, scale: float) -> int:
    """Return `scale` times an input size of `branch`, rounded to a multiple of its largest stride."""
    if fixed_size := getattr(getattr(branch, "backbone", None), "img_size", None):
        raise WigsegError(f"scales cannot include {scale}: the context encoder has img_size={fixed_size}")
    stride = max(branch.strides)
    return max(round(size * scale / stride), 1) * stride


def compute_feature_size(size: Sequence[int], stride: int) -> tuple[int, ...]:
    return tuple((length - 1) // stride + 1 for length in size)
