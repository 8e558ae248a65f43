"""Pretrained timm networks as backbones. `wigseg.checkpoints.hub` downloads their weights."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
import timm
import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.accelerate.precision import cache_weight_casts
from wigseg.checkpoints.formats import load_weights
from wigseg.checkpoints.hub import resolve_timm_weights
from wigseg.errors import WigsegError
from wigseg.models.backbones.external_weights import ExternalWeightsModule
from wigseg.models.backbones.feature_cache import FeatureCache
from wigseg.models.layers import select_attention_by_device


def _create_timm_model(name: str, img_size: int | None, **options: Any) -> Any:
    # A name can come from a checkpoint, and timm's prefixes would make it fetch and read other files.
    if ":" in name or not timm.is_model(name):
        raise WigsegError(f"{name!r} is not the name of a timm model")
    size: dict[str, Any] = {} if img_size is None else {"img_size": img_size}
    return timm.create_model(name, **size, **options)


@MODELS.register_module()
class TimmEncoder(nn.Module):
    """A trainable timm network. (B, 3, H, W) -> feature maps (B, Cᵢ, Hᵢ, Wᵢ).

    Args:
        name: Such as 'resnet18.tv_in1k'.
        img_size: The input's height and width, for networks with a fixed input size.
        pretrained: Start training from the published weights. Testing never needs them.
        folder: The directory of those weights, if not on the hub.
        frozen: Weights whose names contain one of these do not train.
    """

    def __init__(
        self,
        name: str,
        out_indices: Sequence[int],
        img_size: int | None = None,
        pretrained: bool = False,
        folder: str | None = None,
        frozen: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.name, self.pretrained, self.directory, self.img_size = name, pretrained, folder, img_size
        self._create_network = partial(
            _create_timm_model, name, img_size, features_only=True, out_indices=tuple(out_indices)
        )
        self.network = self._create_network()
        if img_size is None and any(
            getattr(module, "strict_img_size", False) for module in self.network.modules()
        ):
            self._enable_dynamic_size()
        for substring in frozen:
            weights = [weight for key, weight in self.network.named_parameters() if substring in key]
            if not weights:
                raise WigsegError(
                    f"{name} has no weight whose name contains {substring!r}, so none can be frozen"
                )
            nn.ParameterList(weights).requires_grad_(False)

    def _enable_dynamic_size(self) -> None:
        """timm's transformers have a fixed input size by default, and each family has its own option."""
        for option in ({"strict_img_size": False}, {"dynamic_img_size": True, "dynamic_img_pad": True}):
            with suppress(TypeError):
                self.network = self._create_network(**option)
                return

    def init_weights(self) -> None:
        if self.pretrained:
            file = str(resolve_timm_weights(self.name, self.directory))
            source = self._create_network(pretrained=True, pretrained_cfg_overlay={"file": file})
            load_weights(self.network, source.state_dict(), self.name)

    def forward(self, x: Tensor) -> list[Tensor]:
        feature_maps = self.network(x)
        if getattr(self.network, "output_fmt", None) == "NHWC":
            return [features.permute(0, 3, 1, 2) for features in feature_maps]
        return feature_maps


@MODELS.register_module()
class FrozenEncoder(ExternalWeightsModule):
    """A pretrained timm vision transformer that never trains. (B, 3, S, S) -> layer-normed token maps.

    A checkpoint stores the SHA-256 of its weights file instead of the weights, and loading checks it.

    Args:
        cache_dir: On a CPU, cache the features of training inputs here, so that each is computed once.
        integers: Where a CPU would multiply matrices in bfloat16, do so in int8.
    """

    network_options: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        name: str,
        out_indices: Sequence[int],
        img_size: int | None,
        folder: str | None = None,
        cache_dir: str | None = None,
        integers: bool = False,
    ) -> None:
        super().__init__()
        with torch.device("meta"):  # Random weights would take seconds to initialize.
            self.network = _create_timm_model(name, img_size, num_classes=0, **self.network_options)
        self.network.requires_grad_(False).eval()
        self.register_external_weights(name, folder, ("network",))
        self._load_network()
        select_attention_by_device(self.network)
        cache_weight_casts(self.network, integers)
        self.out_indices, self.img_size = list(out_indices), img_size
        self.channels = [self.network.feature_info[index]["num_chs"] for index in out_indices]
        self.strides = [self.network.feature_info[index]["reduction"] for index in out_indices]
        cache_name = "-".join([bytes(self.sha256[:8].tolist()).hex(), *map(str, out_indices)])
        self.cache = FeatureCache(Path(cache_dir, cache_name)) if cache_dir else None

    def _load_network(self) -> None:
        transformer = self.network
        try:
            state = safetensors.torch.load_file(self.path)
            state = timm.models.vision_transformer.checkpoint_filter_fn(state, transformer)
            transformer.load_state_dict({key: state[key] for key in transformer.state_dict()}, assign=True)
        except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
            raise self.make_invalid_file_error() from error

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.network.forward_intermediates(x, self.out_indices, norm=True, intermediates_only=True)
