"""A disk cache of large training samples, decoded into tiles. Loader processes share it.

Every epoch reads each sample once, in random order. Eviction would gain no hits, so a full cache only stops
growing. A file has `HEADER`, the mask's maxima along each axis, and then the tiles of each plane's levels.
"""

import hashlib
import math
import os
import shutil
import struct
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from wigseg.datasets.tiled_images import (
    LazyImage,
    TiledLevel,
    build_levels,
    compute_tiled_shape,
    list_level_sizes,
    split_tiles,
)

HEADER = struct.Struct("<II?")  # The height, the width, and whether there is an alpha plane.
CHANNEL_SHAPES = {"img": (3,), "mask": (), "alpha": ()}
MIN_FREE_BYTES = 5 * 10**9  # The run's checkpoints need space too.

Planes = dict[str, LazyImage]  # By the keys of `CHANNEL_SHAPES`.


def build_planes(arrays: dict[str, np.ndarray]) -> Planes:
    maxima = {"mask": [arrays["mask"].max(axis) for axis in (0, 1)]}
    return {
        key: LazyImage.from_levels(build_levels(x), x.shape, maxima.get(key, ())) for key, x in arrays.items()
    }


def _iterate_layout(size: tuple[int, int], has_alpha: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the plane and the tiled shape of each level, in the file's order."""
    for key in list(CHANNEL_SHAPES)[: 2 + has_alpha]:
        yield from ((key, compute_tiled_shape(x, CHANNEL_SHAPES[key])) for x in list_level_sizes(size))


def _compute_file_size(size: tuple[int, int], has_alpha: bool) -> int:
    return HEADER.size + sum(size) + sum(math.prod(shape) for _, shape in _iterate_layout(size, has_alpha))


class TileCache:
    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory, self.max_bytes = directory, max_bytes

    def compute_path(self, *sources: str) -> Path | None:
        """Return the entry's path, which changes with the files `sources`. None if one is missing."""
        try:
            stats = [os.stat(source) for source in sources]
        except OSError:
            return None
        key = repr([sources, *((x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats)])
        return self.directory / hashlib.sha256(key.encode()).hexdigest()[:32]

    def read_planes(self, path: Path) -> Planes | None:
        """Map the file into memory. None if it is absent or truncated."""
        try:
            content = np.asarray(np.memmap(path, np.uint8, "r"))
            height, width, has_alpha = HEADER.unpack_from(content.data)
        except OSError, ValueError, struct.error:
            return None
        if len(content) != _compute_file_size((height, width), has_alpha):
            return None
        *maxima, content = np.split(content[HEADER.size :], [width, width + height])
        levels: dict[str, list[TiledLevel]] = {}
        for key, shape in _iterate_layout((height, width), has_alpha):
            tiles, content = content[: math.prod(shape)], content[math.prod(shape) :]
            levels.setdefault(key, []).append(TiledLevel(tiles.reshape(shape)))
        return {
            key: LazyImage.from_levels(
                x, (height, width, *CHANNEL_SHAPES[key]), maxima if key == "mask" else ()
            )
            for key, x in levels.items()
        }

    def write_planes(self, path: Path, planes: Planes) -> None:
        """Store the result of `build_planes` if it fits. A failure only makes training slower."""
        (height, width), has_alpha = planes["mask"].shape, "alpha" in planes
        partial_path = path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            try:
                with partial_path.open("wb") as file:
                    # Sized first, so that other processes count it.
                    byte_count = file.truncate(_compute_file_size((height, width), has_alpha))
                    free_bytes = shutil.disk_usage(self.directory).free - byte_count
                    if self._count_bytes() > self.max_bytes or free_bytes < MIN_FREE_BYTES:
                        return
                    file.write(
                        HEADER.pack(height, width, has_alpha) + b"".join(map(bytes, planes["mask"].maxima))
                    )
                    for key in list(CHANNEL_SHAPES)[: len(planes)]:
                        file.writelines(split_tiles(np.asarray(level)).data for level in planes[key].levels)
                partial_path.replace(path)
            finally:
                partial_path.unlink(missing_ok=True)

    def _count_bytes(self) -> int:
        byte_count = 0
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):  # Another process has renamed or removed it.
                byte_count += path.stat().st_size
        return byte_count
