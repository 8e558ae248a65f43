"""Image pyramids of which only the requested region is read, at no more than the resolution it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

TILE_SIZE = 128
MIN_LEVEL_SIZE = 256  # Of the short edge.
# A level is read if it is this much larger than the target. Antialiasing then hides its box filter.
MIN_OVERSAMPLING = 2


def to_contiguous(pixels: np.ndarray) -> np.ndarray:
    """Return writable, C-contiguous pixels. OpenCV copies a flipped image 30 times as fast as NumPy."""
    return (
        cv2.flip(pixels[:, ::-1], 1) if pixels.strides[1] < 0 else np.require(pixels, requirements=["C", "W"])
    )


def list_level_sizes(size: Sequence[int]) -> list[tuple[int, int]]:
    """Each level is half of the previous one, without an odd last row or column."""
    count = max((min(size) // MIN_LEVEL_SIZE).bit_length(), 1)
    return [(size[0] >> level, size[1] >> level) for level in range(count)]


def build_levels(pixels: np.ndarray) -> list[np.ndarray]:
    levels = [pixels]
    for height, width in list_level_sizes(pixels.shape[:2])[1:]:
        source = levels[-1][: 2 * height, : 2 * width]
        levels.append(cv2.resize(source, (width, height), interpolation=cv2.INTER_AREA))
    return levels


def compute_tiled_shape(size: Sequence[int], channel_shape: Sequence[int]) -> tuple[int, ...]:
    """(tile rows, tile columns, `TILE_SIZE`, `TILE_SIZE`, *`channel_shape`)."""
    return (*(-(-length // TILE_SIZE) for length in size), TILE_SIZE, TILE_SIZE, *channel_shape)


def split_tiles(pixels: np.ndarray) -> np.ndarray:
    """(H, W, ...) -> a contiguous array of `compute_tiled_shape`."""
    bottom, right = (-length % TILE_SIZE for length in pixels.shape[:2])
    padded = cv2.copyMakeBorder(pixels, 0, bottom, 0, right, cv2.BORDER_CONSTANT)
    tiles = padded.reshape(len(padded) // TILE_SIZE, TILE_SIZE, -1, TILE_SIZE, *pixels.shape[2:])
    return np.ascontiguousarray(tiles.swapaxes(1, 2))


@dataclass(frozen=True)
class TiledLevel:
    """The result of `split_tiles`, indexed like the image by two slices with explicit bounds."""

    tiles: np.ndarray

    def __getitem__(self, region: tuple[slice, slice]) -> np.ndarray:
        tiles = self.tiles[tuple(slice(x.start // TILE_SIZE, -(-x.stop // TILE_SIZE)) for x in region)]
        pixels = tiles.swapaxes(1, 2).reshape(len(tiles) * TILE_SIZE, -1, *tiles.shape[4:])
        return pixels[
            tuple(slice(x.start % TILE_SIZE, x.start % TILE_SIZE + x.stop - x.start) for x in region)
        ]


@dataclass(frozen=True)
class LazyImage:
    """A region of a uint8 image. It can be sliced and flipped like an array; `np.asarray` reads it."""

    levels: Sequence[np.ndarray | TiledLevel]
    full_shape: tuple[int, ...]
    rows: range
    columns: range  # Descending if the image is flipped.
    maxima: Sequence[np.ndarray] = ()  # Of the full image, along each axis.

    @classmethod
    def from_levels(cls, levels: Sequence, shape: tuple[int, ...], maxima: Sequence = ()) -> LazyImage:
        return cls(levels, shape, range(shape[0]), range(shape[1]), maxima)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), len(self.columns), *self.full_shape[2:]

    def __getitem__(self, region: tuple[slice, slice]) -> LazyImage:
        return replace(self, rows=self.rows[region[0]], columns=self.columns[region[1]])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._read_level(0), dtype, copy=copy)

    def max(self, axis: int, keepdims: bool) -> np.ndarray:
        """As `np.max`."""
        is_full = (self.rows, self.columns) == tuple(map(range, self.full_shape[:2]))
        maxima = self.maxima[axis] if self.maxima and is_full else np.asarray(self).max(axis)
        return np.expand_dims(maxima, axis) if keepdims else maxima

    def read_for_size(self, height: int, width: int) -> np.ndarray:
        """Return the region from the smallest level that can be resized to `height` × `width`."""
        factor = min(len(self.rows) // height, len(self.columns) // width) // MIN_OVERSAMPLING
        return to_contiguous(self._read_level(min(max(factor.bit_length(), 1), len(self.levels)) - 1))

    def _read_level(self, level: int) -> np.ndarray:
        region = []
        for span, length in zip((self.rows, self.columns), self.full_shape[:2], strict=True):
            first, last = sorted((span[0], span[-1]))
            region.append(slice(round(first / 2**level), min(round((last + 1) / 2**level), length >> level)))
        return self.levels[level][region[0], region[1]][:: self.rows.step, :: self.columns.step]
