"""PGNet's cross-model grafting (Xie et al., CVPR 2022), in windows."""

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.accelerate.bands import in_bands
from wigseg.accelerate.reach import Reach, local
from wigseg.geometry.pyramid import compute_maximum
from wigseg.models.layers import Conv, ConvChain
from wigseg.ops.attention import attention_weights, compute_window_attention
from wigseg.ops.windows import WindowGrid


@MODELS.register_module()
@local
class Grafting(nn.Module):
    """Re-weights detail features by attention whose keys come from the context branch.

    Args:
        window_size: In feature-map positions. None makes the full grid one window, as in PGNet.
    """

    def __init__(self, channels: int = 64, heads: int = 8, window_size: int | None = 16) -> None:
        super().__init__()
        self.heads, self.window_size = heads, window_size
        self.detail_norm, self.context_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.query, self.key, self.value = (nn.Linear(channels, channels) for _ in range(3))
        self.projection = nn.Linear(channels, channels)
        self.convs = ConvChain(*(Conv(channels, channels, 3, activation="relu") for _ in range(2)))
        self.matrix_convs = ConvChain(
            Conv(heads, heads, 3, activation="relu"), Conv(heads, 1, 3, norm_cfg=None)
        )
        self.reach = Reach(self, 4 * channels, in_strides=(1, 1))

    def grid(self, features: Tensor) -> WindowGrid:
        """Return the windows of a feature map (B, C, H, W)."""
        return WindowGrid(self.window_size or compute_maximum(*features.shape[2:]))

    def _split_heads(self, tokens: Tensor, grid: WindowGrid) -> Tensor:
        """(B, H, W, C) -> (windows, heads, n, C / heads)."""
        return grid.partition(tokens).unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _project_qkv(
        self, detail: Tensor, context: Tensor, grid: WindowGrid
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Two feature maps (B, C, H, W) -> Q, K and V, each (windows, heads, n, C / heads)."""
        detail = self.detail_norm(detail.permute(0, 2, 3, 1))
        context = self.context_norm(context.permute(0, 2, 3, 1))
        query, key, value = self.query(detail), self.key(context), self.value(detail)
        return self._split_heads(query, grid), self._split_heads(key, grid), self._split_heads(value, grid)

    @in_bands
    def cross_attend(self, detail: Tensor, context: Tensor, grid: WindowGrid) -> Tensor:
        """Z = proj(softmax(QKᵀ/√d)·V) + detail."""
        valid = grid.compute_valid_mask(detail.permute(0, 2, 3, 1))  # (windows, n)
        attended = compute_window_attention(*self._project_qkv(detail, context, grid), valid)
        tokens = grid.unpartition(attended.transpose(1, 2).flatten(2), detail.shape[2], detail.shape[3])
        return detail + self.projection(tokens).permute(0, 3, 1, 2)

    def forward(self, detail: Tensor, context: Tensor) -> Tensor:
        """Two feature maps (B, C, H, W) on one grid -> (B, C, H, W)."""
        z = self.cross_attend(detail, context, self.grid(detail))
        return z + self.convs(z)

    def attention_matrix(self, detail: Tensor, context: Tensor, windows: Tensor, valid: Tensor) -> Tensor:
        """The cross-attention matrix as logits (m, n, n), which only the loss needs.

        Args:
            windows: The indices (m,) of the requested windows.
            valid: (m, n), False on their padding.
        """
        query, key, _ = self._project_qkv(detail, context, self.grid(detail))
        y = attention_weights(query[windows], key[windows], valid) * valid[:, None, :, None]
        return self.matrix_convs((y + y.mT).contiguous(memory_format=torch.channels_last))[:, 0]
