"""WiGNet: a vision graph network on windows, linear in pixels (Spadaro et al., WACV 2025)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn.bricks.drop import DropPath
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from wigseg.accelerate.bands import in_bands
from wigseg.accelerate.reach import Reach, local
from wigseg.errors import WigsegError
from wigseg.models.backbones.graph_convs import GRAPH_CONVS, GraphConv
from wigseg.models.backbones.wignet_weights import load_wignet_weights
from wigseg.models.layers import BATCH_NORM, Conv, ConvChain, accept_rgb_weights, apply_layers
from wigseg.ops.windows import WindowGrid

ARCHITECTURES = {
    "ti": {"channels": (48, 96, 240, 384), "blocks": (2, 2, 6, 2)},
    "s": {"channels": (80, 160, 400, 640), "blocks": (2, 2, 6, 2)},
    "m": {"channels": (96, 192, 384, 768), "blocks": (2, 2, 16, 2)},
}
STEM_STRIDE = 4
POSITION_GRID_SIZE = 64

local(DropPath)


@local
class Stem(ConvChain):
    """(B, in_channels, H, W) -> (B, channels, ⌈H/4⌉, ⌈W/4⌉)."""

    def __init__(self, in_channels: int, channels: int, norm_cfg: dict) -> None:
        first = Conv(in_channels, channels // 2, 3, stride=2, norm_cfg=norm_cfg, activation="gelu")
        super().__init__(
            first,
            Conv(channels // 2, channels, 3, stride=2, norm_cfg=norm_cfg, activation="gelu"),
            Conv(channels, channels, 3, norm_cfg=norm_cfg),
        )
        accept_rgb_weights(first.conv)
        self.reach = Reach(self, channels // 8, halo=8, align=STEM_STRIDE, out_stride=STEM_STRIDE)

    @in_bands
    def forward(self, x: Tensor) -> Tensor:
        return apply_layers(self, x.contiguous(memory_format=torch.channels_last))


@local
class Block(nn.Module):
    """A grapher and a feed-forward network, each with a residual sum. (B, C, H, W) -> the same."""

    def __init__(
        self,
        channels: int,
        graph_conv: GraphConv,
        window_size: int,
        shifted: bool,
        always_shift: bool,
        drop_path: float,
        norm_cfg: dict,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.window_size, self.shifted, self.always_shift = window_size, shifted, always_shift
        self.dilation = dilation
        self.to_nodes = Conv(channels, channels, norm_cfg=norm_cfg)
        self.graph_conv = graph_conv
        self.from_nodes = Conv(2 * channels, channels, norm_cfg=norm_cfg)
        self.ffn = ConvChain(
            Conv(channels, 4 * channels, norm_cfg=norm_cfg, activation="gelu"),
            Conv(4 * channels, channels, norm_cfg=norm_cfg),
        )
        self.drop_path = DropPath(drop_path)
        self.reach = Reach(self, 4 * channels)

    def forward(self, x: Tensor) -> Tensor:
        size = self.window_size
        # No branch on the input's size, which ONNX export would record for one size only.
        shifted = self.shifted and (self.always_shift or (x.shape[2] > size) & (x.shape[3] > size))
        offset = (size - size // 2) * shifted
        grid = WindowGrid(size, offset, offset)
        if self.dilation == 1:
            return self.in_windows(x, grid)
        # Every layer but the graph is pointwise, so each subgrid can run as an image of its own.
        subgrids = self.in_windows(_split_subgrids(x, self.dilation), grid)
        return _merge_subgrids(subgrids, self.dilation, x.shape[2:])

    @in_bands
    def in_windows(self, x: Tensor, grid: WindowGrid) -> Tensor:
        aggregated = self.graph_conv(self.to_nodes(x), grid)
        x = self.add_residual_branch(x, [self.graph_conv.update, self.from_nodes], aggregated)
        return self.add_residual_branch(x, [self.ffn], x)

    def add_residual_branch(self, x: Tensor, layers: list[nn.Module | None], branch_input: Tensor) -> Tensor:
        """x + layers(branch_input), with drop path."""
        present = [layer for layer in layers if layer is not None]
        if self.training and self.drop_path.drop_prob:
            return x + self.drop_path(apply_layers(present, branch_input))
        return apply_layers(present, branch_input, residual=x)


def _split_subgrids(x: Tensor, step: int) -> Tensor:
    """(B, C, H, W) -> (B·step², C, ⌈H/step⌉, ⌈W/step⌉), padded by replicating the last row and column."""
    padded = F.pad(x, (0, -x.shape[3] % step, 0, -x.shape[2] % step), "replicate")
    cells = padded.unflatten(3, (-1, step)).unflatten(2, (-1, step))  # (B, C, h, step, w, step)
    return cells.permute(0, 3, 5, 2, 4, 1).flatten(0, 2).permute(0, 3, 1, 2)


def _merge_subgrids(subgrids: Tensor, step: int, size: Sequence[int]) -> Tensor:
    """The inverse of `_split_subgrids`, to (B, C, *size)."""
    cells = subgrids.unflatten(0, (-1, step, step)).permute(0, 4, 1, 5, 2, 3)  # (B, h, step, w, step, C)
    return cells.flatten(3, 4).flatten(1, 2)[:, : size[0], : size[1]].permute(0, 3, 1, 2)


@MODELS.register_module()
class WiGNet(BaseModule):
    """The backbone: (B, in_channels, H, W) -> one feature map per stage, at strides 4, 8, 16 and 32.

    Args:
        arch: 'ti', 's', 'm', or `dict(channels=..., blocks=...)` with one entry per stage.
        out_indices: The stages to return; all by default. Later ones are not built.
        k: The number of neighbors of a node, itself included.
        graph_conv: 'mr' (max-relative), 'edge', 'sage', 'gin', or a subclass of `GraphConv`.
        shift: Move the window grid by half a window in every second block.
        always_shift: Also shift on feature maps whose short edge fits one window. Without it, as in the
            paper, a crop and the full image can get different grids.
        adaptive_k: Use fewer neighbors in windows that extend past the feature map.
        pos_embed: Add the paper's learned position embedding, resized to the input.
        frozen_stages: -1 freezes nothing, 0 the stem, and n the stem and n stages.
        norm_eval: Keep the normalization statistics fixed in training.
        with_cp: Recompute each block in the backward pass to save memory.
        init_cfg: `dict(type='Pretrained', checkpoint=...)` loads the authors' checkpoints and wigseg's.
        dilations: One integer per stage. In its unshifted blocks, a window's nodes are that far apart.
    """

    def __init__(
        self,
        arch: str | dict = "ti",
        in_channels: int = 3,
        out_indices: Sequence[int] | None = None,
        window_size: int = 8,
        k: int = 9,
        graph_conv: str | type[GraphConv] = "mr",
        shift: bool = True,
        always_shift: bool = False,
        adaptive_k: bool = True,
        pos_embed: bool = False,
        drop_path_rate: float = 0.0,
        frozen_stages: int = -1,
        norm_cfg: dict = BATCH_NORM,
        norm_eval: bool = False,
        with_cp: bool = False,
        init_cfg: dict | list[dict] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        channels, blocks = _resolve_architecture(arch)
        self.out_indices = tuple(range(len(blocks)) if out_indices is None else out_indices)
        if not self.out_indices or not all(0 <= index < len(blocks) for index in self.out_indices):
            raise WigsegError(f"out_indices must be from 0 to {len(blocks) - 1}, not {out_indices}")
        graph_type = GRAPH_CONVS.get(graph_conv) if isinstance(graph_conv, str) else graph_conv
        if graph_type is None:
            raise WigsegError(f"graph_conv must be one of {', '.join(GRAPH_CONVS)}, not {graph_conv!r}")
        if window_size < 1 or not 1 <= k <= window_size**2:
            raise WigsegError(f"k must be from 1 to window_size², not {k} with window_size {window_size}")
        dilations = dilations or [1] * len(blocks)
        if len(dilations) != len(blocks) or min(dilations) < 1:
            raise WigsegError(f"dilations must be {len(blocks)} integers of at least 1, not {dilations}")
        self.frozen_stages, self.norm_eval, self.with_cp = frozen_stages, norm_eval, with_cp
        self.channels = [channels[index] for index in self.out_indices]
        self.strides = [STEM_STRIDE * 2**index for index in self.out_indices]

        self.stem = Stem(in_channels, channels[0], norm_cfg)
        self.pos_embed = None
        if pos_embed:
            self.pos_embed = nn.Parameter(torch.zeros(1, channels[0], POSITION_GRID_SIZE, POSITION_GRID_SIZE))
        drop_paths = iter(drop_path_rate * n / max(sum(blocks) - 1, 1) for n in range(sum(blocks)))
        self.stages: Any = nn.ModuleList()
        for index, width in enumerate(channels[: max(self.out_indices) + 1]):
            stage = nn.ModuleDict()
            if index:
                stage["downsample"] = Conv(channels[index - 1], width, 3, stride=2, norm_cfg=norm_cfg)
            for n in range(blocks[index]):
                graph = graph_type(width, k, adaptive_k, norm_cfg)
                shifted = shift and n % 2 == 1
                dilation = 1 if shifted else dilations[index]
                stage[f"block{n}"] = Block(
                    width, graph, window_size, shifted, always_shift, next(drop_paths), norm_cfg, dilation
                )
            self.stages.append(stage)
        self.train()

    def init_weights(self) -> None:
        if isinstance(self.init_cfg, list):
            pretrained = [cfg for cfg in self.init_cfg if cfg["type"] == "Pretrained"]
        else:
            pretrained = [self.init_cfg] if self.init_cfg and self.init_cfg["type"] == "Pretrained" else []
        if pretrained:  # mmengine's own loader only warns about mismatched weights.
            load_wignet_weights(self, pretrained[-1]["checkpoint"], pretrained[-1].get("prefix"))
        else:
            super().init_weights()

    def train(self, mode: bool = True) -> WiGNet:
        super().train(mode)
        for submodule in [self.stem, *self.stages][: self.frozen_stages + 1]:
            submodule.eval().requires_grad_(False)
        if self.frozen_stages >= 0 and self.pos_embed is not None:
            self.pos_embed.requires_grad_(False)
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    def forward(self, x: Tensor, additions: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        """`additions` are another network's features, each added before the blocks of one stage."""
        x, outputs = self.stem(x), []
        if self.pos_embed is not None:
            x = x + F.interpolate(self.pos_embed, x.shape[2:], mode="bicubic").to(x.dtype)
        for index, stage in enumerate(self.stages):
            # Layer by layer, so that no stack frame references a feature map that is no longer needed.
            for name, layer in stage.items():
                if name == "block0" and index < len(additions):
                    x = x + additions[index]
                recompute = self.with_cp and torch.is_grad_enabled() and isinstance(layer, Block)
                x = _run_with_checkpoint(layer, x) if recompute else layer(x)
            outputs.append(x)
        return tuple(outputs[index] for index in self.out_indices)


def _run_with_checkpoint(block: nn.Module, x: Tensor) -> Tensor:
    @contextmanager
    def restore_statistics() -> Iterator[None]:
        """Recomputation would update BatchNorm's running statistics a second time."""
        statistics = [buffer.clone() for buffer in block.buffers()]
        try:
            yield
        finally:
            for buffer, saved in zip(block.buffers(), statistics, strict=True):
                buffer.data.copy_(saved)

    contexts = (nullcontext(), restore_statistics())
    return checkpoint(block, x, use_reentrant=False, context_fn=lambda: contexts)


def _resolve_architecture(arch: str | dict) -> tuple[Sequence[int], Sequence[int]]:
    sizes = ARCHITECTURES.get(arch.lower(), {}) if isinstance(arch, str) else arch
    if set(sizes) != {"channels", "blocks"} or len(sizes["channels"]) != len(sizes["blocks"]):
        raise WigsegError(
            f"arch must be one of {', '.join(ARCHITECTURES)}, or dict(channels=..., blocks=...) "
            f"with one entry per stage, not {arch!r}"
        )
    if any(width < 8 or width % 4 for width in sizes["channels"]):
        raise WigsegError(f"WiGNet's channels must be multiples of 4 and at least 8, not {sizes['channels']}")
    return sizes["channels"], sizes["blocks"]
