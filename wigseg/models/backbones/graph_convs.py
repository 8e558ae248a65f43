"""The graph convolutions of WiGNet and its ablations.

Each maps (B, C, H, W) to (B, 2C, H, W). All but EdgeConv end in one `Conv`, their `update`. `forward` stops
before it, because the block fuses it with its next layer, which saves memory in training.
"""

from functools import partial

import torch
from torch import Tensor, nn

from wigseg.accelerate.reach import local
from wigseg.models.layers import Conv
from wigseg.ops.graph import compute_max_relative, gather_nodes, nearest_neighbours
from wigseg.ops.windows import WindowGrid

_create_grouped_conv = partial(Conv, groups=4, activation="gelu")


class GraphConv(nn.Module):
    update: Conv | None

    def __init__(self, channels: int, k: int, adaptive_k: bool, norm_cfg: dict) -> None:
        super().__init__()
        self.k, self.adaptive_k = k, adaptive_k
        self.build(channels, norm_cfg)

    def build(self, channels: int, norm_cfg: dict) -> None:
        raise NotImplementedError

    def neighbours(self, h: Tensor, grid: WindowGrid) -> Tensor:
        """(B, C, H, W) -> the k nearest neighbors' indices (B, H, W, k)."""
        return nearest_neighbours(h.permute(0, 2, 3, 1), grid, self.k, self.adaptive_k)


def _gather_neighbors(h: Tensor, indices: Tensor) -> Tensor:
    """(B, C, H, W) and indices (B, H, W, k) -> (B, C, H, W, k)."""
    return gather_nodes(h.permute(0, 2, 3, 1), indices).permute(0, 4, 1, 2, 3)


@local
class MaxRelative(GraphConv):
    """f[hᵢ, maxⱼ hⱼ − hᵢ], interleaved by channel."""

    def build(self, channels: int, norm_cfg: dict) -> None:
        self.update = _create_grouped_conv(2 * channels, 2 * channels, norm_cfg=norm_cfg)

    def forward(self, h: Tensor, grid: WindowGrid) -> Tensor:
        return compute_max_relative(h.permute(0, 2, 3, 1), grid, self.k, self.adaptive_k).permute(0, 3, 1, 2)


@local
class EdgeConv(GraphConv):
    """maxⱼ f[hᵢ, hⱼ − hᵢ]."""

    def build(self, channels: int, norm_cfg: dict) -> None:
        self.message = _create_grouped_conv(2 * channels, 2 * channels, norm_cfg=norm_cfg)
        self.update = None

    def forward(self, h: Tensor, grid: WindowGrid) -> Tensor:
        relative = _gather_neighbors(h, self.neighbours(h, grid)) - h[..., None]
        edges = torch.cat([h[..., None].expand_as(relative), relative], dim=1)  # (B, 2C, H, W, k)
        return self.message(edges.flatten(3)).unflatten(3, edges.shape[3:]).max(dim=-1).values


@local
class GraphSAGE(GraphConv):
    """f[hᵢ, maxⱼ g(hⱼ)]."""

    def build(self, channels: int, norm_cfg: dict) -> None:
        self.message = _create_grouped_conv(channels, channels, norm_cfg=norm_cfg)
        self.update = _create_grouped_conv(2 * channels, 2 * channels, norm_cfg=norm_cfg)

    def forward(self, h: Tensor, grid: WindowGrid) -> Tensor:
        messages = _gather_neighbors(self.message(h), self.neighbours(h, grid))
        return torch.cat([h, messages.max(dim=-1).values], dim=1)


@local
class GIN(GraphConv):
    """f((1 + ε)·hᵢ + Σⱼ hⱼ)."""

    def build(self, channels: int, norm_cfg: dict) -> None:
        self.epsilon = nn.Parameter(torch.zeros(1))
        self.update = _create_grouped_conv(channels, 2 * channels, norm_cfg=norm_cfg)

    def forward(self, h: Tensor, grid: WindowGrid) -> Tensor:
        indices = self.neighbours(h, grid)
        is_unique = indices.diff(prepend=indices[..., :1] - 1) > 0  # A duplicate index counts once.
        return (1 + self.epsilon) * h + (_gather_neighbors(h, indices) * is_unique[:, None]).sum(-1)


GRAPH_CONVS: dict[str, type[GraphConv]] = {"mr": MaxRelative, "edge": EdgeConv, "sage": GraphSAGE, "gin": GIN}
