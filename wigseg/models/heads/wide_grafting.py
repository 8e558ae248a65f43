"""Grafting whose keys and values are the context's features in a wider window than the queries'."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.errors import WigsegError
from wigseg.models.layers import Conv, ConvChain
from wigseg.ops.sampling import sample_boxes
from wigseg.ops.windows import WindowGrid


def sample_context(
    features: Tensor, boxes: Tensor, size: Sequence[int], stride: int, padding: Sequence[int] | None = None
) -> Tensor:
    """As `sample_boxes`, with each box extended by `padding`: left, top, right and bottom, in crop pixels."""
    if padding is None:
        return sample_boxes(features, boxes, size, stride)
    (height, width), (left, top, right, bottom) = size, padding
    fractions = boxes.new_tensor([-left / width, -top / height, right / width, bottom / height])
    padded_boxes = boxes + (boxes[..., 2:] - boxes[..., :2]).tile(2) * fractions
    return sample_boxes(features, padded_boxes, (top + height + bottom, left + width + right), stride)


@MODELS.register_module()
class WideGrafting(nn.Module):
    """Each window of detail features attends to the context's features around it, also outside the crop.

    Its queries and keys are at different positions, so the attention-guided loss does not apply.

    Args:
        window_size: In feature-map positions, of the queries and of the keys.
        dilation: The keys' stride as a multiple of the queries'. Both windows have the same center.
    """

    def __init__(self, channels: int = 64, heads: int = 8, window_size: int = 8, dilation: int = 4) -> None:
        super().__init__()
        if not window_size or dilation < 1 or window_size % dilation:
            raise WigsegError(f"grafting.dilation must divide window_size {window_size}, and is {dilation}")
        self.windows, self.dilation = WindowGrid(window_size), dilation
        self.detail_norm, self.context_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)
        # Relative to the window. Without them, a query could not tell a near key from a far one.
        self.query_positions, self.key_positions = (
            nn.Parameter(torch.randn(1, window_size**2, channels) * 0.2) for _ in range(2)
        )
        self.attention = nn.MultiheadAttention(channels, heads, batch_first=True)
        self.convs = ConvChain(*(Conv(channels, channels, 3, activation="relu") for _ in range(2)))

    def compute_key_geometry(self, crop_size: Sequence[int], stride: int) -> tuple[int, tuple[int, ...]]:
        """Return the `stride` and `padding` with which `sample_context` covers every window's keys."""
        window_pixels = self.windows.size * stride
        margin = window_pixels * (self.dilation - 1) // 2
        bottom, right = (margin + -length % window_pixels for length in crop_size)
        return stride * self.dilation, (margin, margin, right, bottom)

    def forward(self, detail: Tensor, context: Tensor) -> Tensor:
        """(B, C, H, W), and the context as `compute_key_geometry` describes it -> (B, C, H, W)."""
        size = self.windows.size
        queries = self.detail_norm(self.windows.partition(detail.permute(0, 2, 3, 1)))  # (windows, n, C)
        patches = F.unfold(context, size, stride=size // self.dilation)  # (B, C·n, windows)
        values = self.context_norm(patches.unflatten(1, (-1, size**2)).permute(0, 3, 2, 1).flatten(0, 1))
        attended, _ = self.attention(
            queries + self.query_positions, values + self.key_positions, values, need_weights=False
        )
        z = detail + self.windows.unpartition(attended, *detail.shape[2:]).permute(0, 3, 1, 2)
        return z + self.convs(z)
