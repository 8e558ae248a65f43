"""The crops that the detail branch refines: the uncertain tiles, or a box around the foreground."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wigseg.regions import find_bounding_box
from wigseg.settings import InferenceSettings

# The pixels in a batch of tiles: within the cache on a CPU, and enough to saturate a GPU.
CPU_BATCH_PIXELS = 2**19
GPU_BATCH_PIXELS = 2**24
MAX_IMAGES_PER_BATCH, MAX_IMAGE_PIXELS_PER_BATCH = 8, 2**26  # On a GPU: eight 4K images.
TILE_ALIGNMENT = 16  # A tile that starts at a multiple of this has the dense pass's strided grid.
FOREGROUND_BOX_MARGIN = 48
# A crop that starts at a multiple of this has the dense pass's strided grid and its first graph windows.
FOREGROUND_BOX_ALIGNMENT = 64

StackOnHost = Callable[[list], np.ndarray]  # Stacks arrays or tensors into one array.


def count_images_per_batch(pixel_count: int) -> int:
    """Return how many images of `pixel_count` pixels a GPU processes together."""
    return min(max(MAX_IMAGE_PIXELS_PER_BATCH // pixel_count, 1), MAX_IMAGES_PER_BATCH)


def select_tiles(
    logits: Any, image_size: Sequence[int], settings: InferenceSettings, stack: StackOnHost = np.stack
) -> list[tuple[int, int]] | None:
    """As `find_uncertain_tiles`, but return None if a dense pass has fewer pixels than the tiles' crops."""
    origins = find_uncertain_tiles(logits, image_size, settings.tile, settings.sure, stack)
    crop_pixel_count = math.prod(min(settings.tile + 2 * settings.halo, length) for length in image_size)
    return origins if len(origins) * crop_pixel_count < math.prod(image_size) else None


def find_uncertain_tiles(
    logits: Any,
    image_size: Sequence[int],
    tile: int,
    confidence_threshold: float,
    stack: StackOnHost = np.stack,
) -> list[tuple[int, int]]:
    """Return the origins (top, left) of tiles that cover every pixel with |logit| < `confidence_threshold`.

    Tiles lie in rows at any horizontal offset, which takes fewer than a fixed grid does.

    Args:
        logits: (h, w), to be upsampled to `image_size`. `stack` gets two flags per column and row of tiles.
    """
    (height, width), (row_count, column_count) = image_size, logits.shape
    tops = np.arange(0, height, tile)
    first_rows = ((tops + 0.5) * row_count / height - 0.5).astype(int).clip(min=0)
    last_rows = (((tops + tile).clip(max=height) - 0.5) * row_count / height + 0.5).astype(int)
    rows = first_rows[:, None] + np.arange((last_rows - first_rows).max() + 1)
    rows = rows.clip(max=last_rows[:, None].clip(max=row_count - 1))  # Shorter spans repeat their last row.
    # A bilinear value lies between its neighboring logits, so they bound it without upsampling.
    flags = stack([x[rows].any(1) for x in (logits < confidence_threshold, logits > -confidence_threshold)])
    padded = np.pad(flags, ((0, 0), (0, 0), (1, 1)))
    dilated = padded[..., :-2] | flags | padded[..., 2:]
    origins = []
    for top, has_low_logit, has_high_logit in zip(tops.tolist(), *dilated, strict=True):
        (columns,) = (has_low_logit & has_high_logit).nonzero()
        starts, ends = columns * width // column_count, -(-(columns + 1) * width // column_count)
        origins += [(top, left) for left in _cover_intervals(starts, ends, tile)]
    return origins


def _cover_intervals(starts: np.ndarray, ends: np.ndarray, tile: int) -> list[int]:
    """Return the offsets of tiles that cover these ascending intervals, each centered on what it covers."""
    alignment, offsets, covered = math.gcd(tile, TILE_ALIGNMENT), [], 0
    while (first := np.searchsorted(ends, covered, side="right")) < len(ends):
        start = max(int(starts[first]), covered)
        offset = start - start % alignment
        covered = offset + tile
        end = min(int(ends[np.searchsorted(starts, covered) - 1]), covered)
        imbalance = max((covered - end) - (start - offset), 0)
        offsets.append(max(offset - (imbalance + alignment - 1) // (2 * alignment) * alignment, 0))
    return offsets


def compute_crop_origins(tile_origins: Any, crop_size: Any, image_size: Any, halo: int) -> Any:
    """Return the origins (N, 2) of the tiles' crops, which shift inward at the border to avoid padding."""
    return (tile_origins - halo).clip(min=0).clip(max=image_size - crop_size)


def compute_halo_weights(offsets: Any, tile: int, halo: int) -> Any:
    """Return 1 for `offsets` from a tile's origin that lie in the tile, falling to 0 across its halo."""
    center = (tile - 1) / 2
    return (1 - (abs(offsets - center) - center) / (halo + 1)).clip(0, 1)


def find_foreground_box(foreground: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the corners of an intermediate pass's crop, or None if `foreground` (H, W) is all false."""
    left, top, right, bottom = find_bounding_box(foreground)
    return (
        expand_foreground_box(*np.array([(top, left), (bottom, right), foreground.shape])) if right else None
    )


def expand_foreground_box(starts: Any, ends: Any, image_size: Any) -> tuple[Any, Any]:
    """Return the corners of an intermediate pass's crop, given those of the foreground's bounding box."""
    starts = (starts - FOREGROUND_BOX_MARGIN).clip(min=0)
    return starts - starts % FOREGROUND_BOX_ALIGNMENT, (ends + FOREGROUND_BOX_MARGIN).clip(max=image_size)


def normalize_boxes(corners: Any, image_size: Any) -> Any:
    """Top, left, bottom and right (N, 4) in pixels -> left, top, right and bottom, as fractions."""
    return corners[:, [1, 0, 3, 2]] / image_size[[1, 0, 1, 0]]
