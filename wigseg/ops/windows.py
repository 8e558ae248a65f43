"""Partitioning of a feature map of any size into square windows."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class WindowGrid(NamedTuple):
    """Windows of `size`² positions. The first window starts at row -`top` and column -`left`."""

    size: int
    top: int = 0
    left: int = 0

    def count_windows(self, height: int, width: int) -> tuple[int, int]:
        """The number of window rows and window columns that cover the feature map."""
        return (
            (self.top + height + self.size - 1) // self.size,
            (self.left + width + self.size - 1) // self.size,
        )

    def shift_to_row(self, row: int) -> WindowGrid:
        """The same grid, for the slice of the feature map that starts at `row`."""
        return self._replace(top=(self.top + row) % self.size)

    def partition(self, features: Tensor) -> Tensor:
        """(B, H, W, C) -> (B·windows, size², C), padded with zeros."""
        batch_size, height, width, channels = features.shape
        rows, columns = self.count_windows(height, width)
        right, bottom = columns * self.size - width - self.left, rows * self.size - height - self.top
        features = F.pad(features, (0, 0, self.left, right, self.top, bottom))
        features = features.reshape(batch_size, rows, self.size, columns, self.size, channels)
        return features.transpose(2, 3).reshape(-1, self.size**2, channels)

    def unpartition(self, windows: Tensor, height: int, width: int) -> Tensor:
        """(B·windows, size², C) -> (B, H, W, C): the inverse of `partition`."""
        rows, columns = self.count_windows(height, width)
        channels = windows.shape[-1]
        features = windows.reshape(-1, rows, columns, self.size, self.size, channels).transpose(2, 3)
        features = features.reshape(-1, rows * self.size, columns * self.size, channels)
        return features.narrow(1, self.top, height).narrow(2, self.left, width)

    def compute_valid_mask(self, features: Tensor) -> Tensor:
        """bool (B·windows, size²): false where `partition(features)` is padding."""
        return self.partition(features.new_ones(*features.shape[:3], 1))[..., 0] > 0
