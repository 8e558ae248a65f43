"""A pretrained vision transformer that trains through low-rank adapters (LoRA; Hu et al., ICLR 2022)."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.accelerate.precision import cache_weight_casts
from wigseg.errors import WigsegError
from wigseg.models.backbones.encoders import FrozenEncoder
from wigseg.ops.mode import is_traced
from wigseg.ops.sampling import upsample_bilinear


class LowRankAdapter(nn.Module):
    """Maps a weight matrix W (out, in) to W + up @ down. It starts as the identity."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        bound = layer.in_features**-0.5
        self.down = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return torch.addmm(weight, self.up, self.down)


class _AdaptedLinear(nn.Linear):
    adapter: LowRankAdapter

    def forward(self, x: Tensor) -> Tensor:
        adapter = self.adapter
        if not (torch.is_grad_enabled() and adapter.up.requires_grad):
            return F.linear(x, adapter(self.weight), self.bias)
        # The gradient of the merged matrix would cost as much as the forward pass.
        rows = x.flatten(0, -2)  # (B·N, in)
        output = F.linear(rows, self.weight, self.bias)
        output.addmm_(F.linear(rows, adapter.down), adapter.up.T.to(output.dtype))
        return output.unflatten(0, x.shape[:-1])


@MODELS.register_module()
class AdaptedEncoder(FrozenEncoder):
    """RGB (B, 3, H, W) of any size -> layer-normed token maps (B, C, h, w) that cover the full input.

    Every linear layer of the transformer's blocks has an adapter. A checkpoint stores the adapters and the
    SHA-256 of the pretrained weights file.

    Args:
        rank: Of each adapter.
        frozen_blocks: The adapters of this many first blocks do not train, which shortens the backward pass.
        integers: Where a CPU would multiply merged matrices in bfloat16, do so in int8.
    """

    network_options: ClassVar[dict[str, Any]] = {"dynamic_img_size": True}

    def __init__(
        self,
        name: str,
        out_indices: Sequence[int],
        rank: int = 32,
        frozen_blocks: int = 0,
        folder: str | None = None,
        integers: bool = False,
    ) -> None:
        if rank < 1:
            raise WigsegError(f"AdaptedEncoder's rank must be at least 1, not {rank}")
        super().__init__(name, out_indices, None, folder)
        self.integers = integers
        self.adapters = nn.ModuleList(
            nn.ModuleList(LowRankAdapter(layer, rank) for layer in _list_linear_layers(block))
            for block in self.network.blocks
        )
        self.adapters[:frozen_blocks].requires_grad_(False)
        self._position_embeddings: dict[tuple, Tensor] = {}
        self._attach_adapters()
        self.register_load_state_dict_post_hook(AdaptedEncoder._remerge_adapters)

    def _list_adapted_layers(self) -> list[tuple[Any, nn.Module]]:
        adapters = (adapter for block in self.adapters for adapter in block.children())
        return list(zip(_list_linear_layers(self.network.blocks), adapters, strict=True))

    def _attach_adapters(self) -> None:
        for layer, adapter in self._list_adapted_layers():
            layer.__class__ = _AdaptedLinear
            # Not a submodule of the layer: `network` must keep the keys of the pretrained file.
            vars(layer).update(adapter=adapter, _cast=None)
        self.is_merged = False

    @torch.no_grad()
    def merge_adapters(self) -> None:
        """Add the adapters into the pretrained matrices, so that inference costs no more than without them.

        `train()` separates them again.
        """
        if self.is_merged:
            return
        for layer, adapter in self._list_adapted_layers():
            with torch.autocast(layer.weight.device.type, enabled=False):
                layer.weight = nn.Parameter(adapter(layer.weight), requires_grad=False)
            layer.__class__ = nn.Linear
        cache_weight_casts(self.network, self.integers)
        self.is_merged = True

    def _unmerge_adapters(self) -> None:
        # Subtracting would leave rounding errors, and be wrong for adapters that have changed since.
        reference = self.network.pos_embed
        self._load_network()
        self.network.to(reference)
        self._attach_adapters()

    def _remerge_adapters(self, *unused: Any) -> None:
        if self.is_merged:
            self._unmerge_adapters()
            self.merge_adapters()

    def train(self, mode: bool = True) -> Self:
        if mode and self.is_merged:
            self._unmerge_adapters()
        return super().train(mode)

    def _get_position_embedding(self, grid_size: Sequence[int]) -> Tensor:
        """The prefix tokens and the resampled position embedding, (1, prefix + h·w, C)."""
        pretrained = self.network.pos_embed
        key = (*grid_size, pretrained.device, pretrained.dtype)
        if (embedding := self._position_embeddings.get(key)) is None:
            with torch.inference_mode(False), torch.autocast(pretrained.device.type, enabled=False):
                embedding = self.network._pos_embed(pretrained.new_zeros(1, *grid_size, pretrained.shape[-1]))
            if not is_traced():  # A tracer's tensors hold no values.
                self._position_embeddings[key] = embedding
        return embedding

    def forward(self, x: Tensor) -> list[Tensor]:
        network, patch_size = self.network, self.strides[0]
        grid_size = [max(round(int(length) / patch_size), 1) for length in x.shape[2:]]
        if (input_size := [patch_size * length for length in grid_size]) != list(x.shape[2:]):
            x = upsample_bilinear(x, input_size)
        prefix_count = network.num_prefix_tokens
        patches = F.pad(network.patch_embed(x).flatten(1, 2), (0, 0, prefix_count, 0))
        tokens = network.norm_pre(patches + self._get_position_embedding(grid_size))  # (B, prefix + h·w, C)
        feature_maps = []
        for index, block in enumerate(network.blocks[: max(self.out_indices) + 1]):
            tokens = block(tokens)
            if index in self.out_indices:
                normalized = network.norm(tokens[:, prefix_count:])
                feature_maps.append(normalized.unflatten(1, grid_size).permute(0, 3, 1, 2))
        return feature_maps


def _list_linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
