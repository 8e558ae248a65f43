"""Load an image and its mask."""

from pathlib import Path

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from wigseg.datasets.tile_cache import TileCache, build_planes
from wigseg.io.images import to_model_input
from wigseg.io.masks import read_image_and_mask

MIN_CACHED_PIXELS = 2**21  # A smaller image decodes about as fast as the rest of the pipeline runs.


@TRANSFORMS.register_module()
class LoadPair(BaseTransform):
    """An image with transparency gets the same background as in prediction, and keeps its `alpha`.

    In training, the runner fills in the arguments.

    Args:
        cache_directory, cache_bytes: The directory and the maximum size of a `TileCache`.
        is_lazy: Return a large image and its mask as `LazyImage`, whether or not they fit in the cache.
    """

    cache: TileCache | None = None
    is_lazy = False

    def __init__(
        self, cache_directory: str | None = None, cache_bytes: int = 0, is_lazy: bool = False
    ) -> None:
        self.cache = (
            TileCache(Path(cache_directory), cache_bytes) if cache_directory and cache_bytes else None
        )
        self.is_lazy = is_lazy

    def transform(self, sample: dict) -> dict:
        sources, cache = (sample["img_path"], sample["seg_map_path"]), self.cache
        path = cache.compute_path(*sources) if cache else None
        if cache and path and (planes := cache.read_planes(path)):
            return sample | (planes if self.is_lazy else {key: np.array(x) for key, x in planes.items()})
        image, mask = read_image_and_mask(*sources)
        arrays = {"img": to_model_input(image), "mask": mask} | (
            {} if image.alpha is None else {"alpha": image.alpha}
        )
        if mask.size < MIN_CACHED_PIXELS or not (cache or self.is_lazy):
            return sample | arrays
        planes = build_planes(arrays)
        if cache and path:
            cache.write_planes(path, planes)
        return sample | (planes if self.is_lazy else arrays)
