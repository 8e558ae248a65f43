"""Finding a prompted object again, after a shot boundary or after it has left the frame.

Candidates are the salient components and the regions that have the object's colors. The one that is most
similar to the object's first appearance is accepted, if it passes the thresholds.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from wigseg.io.images import DecodedImage, to_model_input
from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import compute_distance_to, downsample_to_long_edge, find_bounding_box
from wigseg.selection import Prompt
from wigseg.selection.provider import ModelProvider
from wigseg.tracking.tracker import MAX_MASK_SIZE

# Chosen on 8 sequences of DAVIS 2016, for the highest recall with at most 1% false matches. On 7 other
# sequences, the first two together accept 84% of the distant frame pairs of one object and 6.6% of the pairs
# of different objects. The third, which applies without the extra 'select', accepts 80% and 5.6%.
MIN_CLIP_SIMILARITY, MIN_COLOR_SIMILARITY, MIN_COLOR_ONLY_SIMILARITY = 0.74, 0.8, 0.86
MAX_COMPONENT_COUNT = 3  # For each source of candidates.
BOX_MARGIN = 0.02  # Relative to the box's long edge: the object may extend beyond the estimated region.
_HISTOGRAM_SHAPE = (4, 32, 32)  # L, a and b. Few lightness bins, because exposure varies between shots.


def build_region_prompt(region: np.ndarray) -> Prompt:
    """The bounding box and the innermost point of a non-empty bool region (H, W)."""
    left, top, right, bottom = find_bounding_box(region)
    margin = 1 + BOX_MARGIN * max(right - left, bottom - top)
    box = [left - margin, top - margin, right + margin, bottom + margin]
    return Prompt(np.clip(box, 0, region.shape[::-1] * 2), cv2.minMaxLoc(compute_distance_to(~region))[3])


def _find_largest_components(region: np.ndarray) -> list[np.ndarray]:
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(region.view(np.uint8))
    by_area = 1 + np.argsort(-statistics[1:, cv2.CC_STAT_AREA])
    return [labels == label for label in by_area[:MAX_COMPONENT_COUNT]]


def _compute_histogram(bin_indices: np.ndarray) -> np.ndarray:
    """The flat color distribution, smoothed over a and b."""
    counts = np.bincount(bin_indices.ravel(), minlength=np.prod(_HISTOGRAM_SHAPE)).astype(np.float32)
    smoothed = np.ravel([cv2.GaussianBlur(plane, (3, 3), 0) for plane in counts.reshape(_HISTOGRAM_SHAPE)])
    return smoothed / smoothed.sum()


class _SearchImage:
    """A downsampled frame."""

    def __init__(self, frame: DecodedImage) -> None:
        self.rgb = downsample_to_long_edge(to_model_input(frame), MAX_MASK_SIZE)
        lab = np.asarray(cv2.cvtColor(self.rgb, cv2.COLOR_RGB2Lab), np.uint8)
        bins = [lab[..., channel] // (256 // count) for channel, count in enumerate(_HISTOGRAM_SHAPE)]
        self.bin_indices = np.asarray(np.ravel_multi_index(bins, _HISTOGRAM_SHAPE))  # (h, w)


class ObjectMatcher:
    """Holds the appearance of one object.

    Args:
        has_selector: Whether the extra 'select' is installed, whose SAM and CLIP it then uses.
    """

    def __init__(
        self, models: ModelProvider, image: _SearchImage, region: np.ndarray, has_selector: bool
    ) -> None:
        self._models, self._has_selector = models, has_selector
        self._reference_image, self._reference_region = image, region
        self._histogram = _compute_histogram(image.bin_indices[region])

    @classmethod
    def from_mask(
        cls, models: ModelProvider, frame: DecodedImage, mask: np.ndarray, has_selector: bool
    ) -> Self | None:
        """None if the uint8 `mask` (H, W) is empty."""
        region = downsample_to_long_edge(mask, MAX_MASK_SIZE) > MASK_THRESHOLD
        return cls(models, _SearchImage(frame), region, has_selector) if region.any() else None

    def find_object(self, frame: DecodedImage) -> np.ndarray:
        """The object's approximate region in `frame`, as bool (H, W). It is empty if nothing matches."""
        image = _SearchImage(frame)
        best_region, best_score = np.zeros(image.rgb.shape[:2], bool), 0.0
        for region in filter(np.any, self._propose_regions(image)):
            if (score := self._score_region(image, region)) > best_score:
                best_region, best_score = region, score
        return cv2.resize(best_region * np.uint8(255), frame.rgb.shape[1::-1]) > MASK_THRESHOLD

    @cached_property
    def _embedding(self) -> np.ndarray:
        """Lazy, so that a video of one shot does not load CLIP."""
        return self._encode_region(self._reference_image, self._reference_region)

    def _encode_region(self, image: _SearchImage, region: np.ndarray) -> np.ndarray:
        return self._models.selector.clip.encode_object(image.rgb, region * np.uint8(255))

    def _propose_regions(self, image: _SearchImage) -> Iterator[np.ndarray]:
        salient = self._models.segmenter(image.rgb) > MASK_THRESHOLD
        yield from (components := _find_largest_components(salient))
        if len(components) > 1:  # An occluder can split the object.
            yield salient
        # Histogram backprojection (Swain and Ballard, 1991).
        ratio = np.minimum(self._histogram / (_compute_histogram(image.bin_indices) + 1e-9), 1)
        likelihood = cv2.GaussianBlur(ratio[image.bin_indices], (0, 0), max(salient.shape) / 200)
        regions = _find_largest_components(likelihood > 0.5)
        if not self._has_selector:
            yield from regions
            return
        selection = self._models.selector.open(image.rgb)
        yield from (selection.preview(build_region_prompt(region)) > 0 for region in regions)

    def _score_region(self, image: _SearchImage, region: np.ndarray) -> float:
        """0 for a rejected candidate."""
        # The Bhattacharyya coefficient.
        color_similarity = float(
            np.sqrt(self._histogram * _compute_histogram(image.bin_indices[region])).sum()
        )
        if not self._has_selector:
            return color_similarity if color_similarity >= MIN_COLOR_ONLY_SIMILARITY else 0
        if color_similarity < MIN_COLOR_SIMILARITY:
            return 0
        clip_similarity = float(self._embedding @ self._encode_region(image, region))
        return clip_similarity * color_similarity if clip_similarity >= MIN_CLIP_SIMILARITY else 0
