"""A graph whose edges follow color and whose messages are the prior, as in KNN matting."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wigseg.accelerate.bands import in_bands
from wigseg.accelerate.reach import Reach, local
from wigseg.errors import WigsegError
from wigseg.models.layers import Conv
from wigseg.ops.windows import WindowGrid


@local
class PriorPropagation(nn.Module):
    """Gives each node the mean, minimum and maximum prior of the `k` nodes nearest in color in its window.

    Args:
        channels, strides: Of the detail branch's feature maps.
        stage_count: The number of stages that receive messages, starting with the first.
        window_size: In feature-map positions.
    """

    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        stage_count: int = 2,
        window_size: int = 16,
        k: int = 16,
    ) -> None:
        super().__init__()
        if not 1 <= stage_count <= len(channels):
            raise WigsegError(f"propagation.stage_count must be from 1 to {len(channels)}, not {stage_count}")
        if window_size < 1 or not 1 <= k <= window_size**2:
            raise WigsegError(
                f"propagation.k must be from 1 to window_size², not {k} with window_size {window_size}"
            )
        self.strides, self.grid, self.k = strides[:stage_count], WindowGrid(window_size), k
        self.projections = nn.ModuleList(Conv(3, width) for width in channels[:stage_count])
        self.reach = Reach(self, window_size**2)

    @in_bands
    def aggregate_priors(self, nodes: Tensor, grid: WindowGrid) -> Tensor:
        """Color and prior (B, 4, H, W) -> the neighbors' mean, minimum and maximum prior (B, 3, H, W)."""
        tokens = nodes.permute(0, 2, 3, 1).to(torch.promote_types(nodes.dtype, torch.float32))
        colors, priors = grid.partition(tokens).split([3, 1], dim=-1)  # (windows, n, 3) and (windows, n, 1)
        is_padding = ~grid.compute_valid_mask(tokens)[:, None]
        with torch.autocast(nodes.device.type, enabled=False):
            distances = torch.cdist(colors, colors).masked_fill(is_padding, torch.inf)  # (windows, n, n)
        nearest, indices = distances.topk(self.k, largest=False)
        # In a window with fewer than k nodes, the node itself replaces the padding.
        messages = priors.mT.expand_as(distances).gather(2, indices).where(nearest.isfinite(), priors)
        statistics = torch.stack([messages.mean(2), messages.amin(2), messages.amax(2)], dim=-1)
        return grid.unpartition(statistics, *nodes.shape[2:]).permute(0, 3, 1, 2).to(nodes.dtype)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The detail branch's input (B, 4, H, W) -> one addition for each stage, with that stage's shape."""
        return [
            project(self.aggregate_priors(F.avg_pool2d(pixels, stride, ceil_mode=True), self.grid))
            for project, stride in zip(self.projections, self.strides, strict=True)
        ]
