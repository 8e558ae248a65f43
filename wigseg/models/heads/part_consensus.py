"""Decides each uncertain part of an object as a whole, by mean-field inference on the encoder's features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wigseg.ops.sampling import upsample_bilinear

UNCERTAIN_LOGIT = 4.0
# The fractions of uncertain pixels in 3×3 cells at which the vote starts to count, and counts fully. An
# ordinary edge stays below the first, and so keeps its position within a cell.
UNCERTAIN_FRACTIONS = (0.6, 0.9)


class PartConsensus(nn.Module):
    """In a wide uncertain region, each cell follows the vote of the cells with similar features.

    Args:
        gain: The logit that a unanimous vote adds or subtracts.
        temperature: Of the softmax over cosine similarities that weighs the voters.
        radius: The standard deviation of a Gaussian weight on distance, as a fraction of the input's size.
    """

    def __init__(
        self, gain: float = 8.0, temperature: float = 0.1, radius: float = 0.35, iterations: int = 8
    ) -> None:
        super().__init__()
        self.gain, self.temperature, self.radius, self.iterations = gain, temperature, radius, iterations

    def compute_affinities(self, features: Tensor) -> Tensor:
        """(B, C, h, w) -> (B, h·w, h·w). Each row sums to 1, and no cell votes for itself."""
        tokens = features.flatten(2)
        tokens = F.normalize(tokens - tokens.mean(2, keepdim=True), dim=1)  # (B, C, h·w)
        height, width = map(int, features.shape[2:])
        indices = torch.arange(height * width, device=features.device)
        rows, columns = indices // width / height, indices % width / width
        squared_distances = (rows[:, None] - rows) ** 2 + (columns[:, None] - columns) ** 2
        penalties = squared_distances / (2 * self.radius**2) + 1e4 * (squared_distances == 0)
        return (tokens.transpose(1, 2) @ tokens / self.temperature - penalties).softmax(2)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        """The encoder's last feature map (B, C, h, w) and logits (B, 1, n·h, n·w) -> such logits."""
        cell_size = int(logits.shape[2]) // int(features.shape[2])
        with torch.autocast(logits.device.type, enabled=False):
            affinities = self.compute_affinities(features.to(logits.dtype))
            uncertain = F.avg_pool2d((logits.abs() < UNCERTAIN_LOGIT).to(logits.dtype), cell_size)
            low, high = UNCERTAIN_FRACTIONS
            fractions = F.avg_pool2d(uncertain, 3, 1, 1, count_include_pad=False)
            gains = self.gain * F.max_pool2d(((fractions - low) / (high - low)).clamp(0, 1), 3, 1, 1)
            result = logits
            for _ in range(self.iterations):
                signs = F.avg_pool2d((result / 2).tanh(), cell_size)  # 2·probability - 1
                votes = (affinities @ signs.flatten(1)[:, :, None]).view_as(signs)
                result = logits + upsample_bilinear(gains * votes, logits.shape[2:])
        return result
