"""Clicks that correct an existing mask. Each changes only the object or part at its point."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import compute_distance_to, downsample_to_long_edge
from wigseg.selection import geometry
from wigseg.selection.corrections import Correction
from wigseg.selection.geometry import CONFIDENT_THRESHOLD, WEAK_THRESHOLD, RegionGrid, compute_area
from wigseg.selection.prompt import Point
from wigseg.selection.sam_prompts import SamPromptSegmenter

HALO_RADIUS = 3  # An object's hair and blur extend this many boundary tolerances beyond its region.
NEGLIGIBLE_AREA_RATIO = 0.005  # Of an object's area.


def _find_halo(region: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`region`, and the cells around it that are not closer to `others`."""
    distance = compute_distance_to(region)
    max_distance = HALO_RADIUS * geometry.compute_boundary_tolerance(region)
    return distance <= np.minimum(compute_distance_to(others), max_distance)


@dataclass(frozen=True)
class ClickCorrector:
    """In all methods, a `mask` is uint8 (H, W) and is not modified.

    Args:
        has_sam: Without it, 'keep' does not separate objects that touch.
        get_sam_segmenter: Called only if a click needs SAM.
        refine_region: From a region and the clicks that it obeys to its mask.
    """

    grid: RegionGrid
    has_sam: bool
    get_sam_segmenter: Callable[[], SamPromptSegmenter]
    refine_region: Callable[[np.ndarray, tuple[Point, ...]], np.ndarray]

    def apply_click(self, mask: np.ndarray, click: Correction) -> np.ndarray:
        if click.tool == "keep":
            return self._keep_object(mask, click)
        return self._merge_region(mask, *self.find_corrected_region(mask, click), click)

    def find_corrected_region(self, mask: np.ndarray, click: Correction) -> tuple[np.ndarray, np.ndarray]:
        """The region of `mask` after an 'add' or a 'remove', and the cells that it adds or removes."""
        (point,), selected = click.points, self.grid.downsample_mask(mask)
        # An uncertain pixel can be on either side of a cut-out's boundary, so both tools apply to it.
        value = mask[int(point[1]), int(point[0])]
        if click.tool == "add" and value <= CONFIDENT_THRESHOLD:
            confident = self.grid.downsample_mask(mask, CONFIDENT_THRESHOLD)
            added = self.get_sam_segmenter().find_added_part(point, confident)
            return selected | added, added
        if click.tool == "remove" and value > WEAK_THRESHOLD:
            visible = self.grid.downsample_mask(mask, WEAK_THRESHOLD)
            excluded = self.get_sam_segmenter().find_removed_object(point, selected)
            remainder = geometry.subtract_region(selected, excluded)
            return remainder, (selected | (visible & excluded)) & ~remainder
        return selected, self.grid.create_empty_region()

    def _merge_region(
        self, mask: np.ndarray, region: np.ndarray, changed: np.ndarray, click: Correction
    ) -> np.ndarray:
        """Combine `mask` with the mask of `region`, in and around the `changed` cells only."""
        if not changed.any():
            return mask.copy()
        unchanged = region & ~changed
        seam = compute_distance_to(changed) <= max(geometry.SAM_BOUNDARY_ERROR * max(region.shape), 2)
        is_affected = self.grid.upsample_region(seam | _find_halo(changed, unchanged))
        if click.tool == "add":
            corrected = np.maximum(mask, self.refine_region(region, click.points))
        elif (seam & unchanged).any():
            corrected = np.minimum(mask, self.refine_region(region, click.points))
        else:
            corrected = np.zeros_like(mask)
        return np.where(is_affected, corrected, mask)

    def _keep_object(self, mask: np.ndarray, click: Correction) -> np.ndarray:
        """Keep the clicked component. If there is no other, SAM separates the objects that touch in it."""
        (point,), foreground = click.points, mask > MASK_THRESHOLD
        x, y = map(int, point)
        if not foreground[y, x]:
            return self.apply_click(np.zeros_like(mask), Correction("add", point))
        # At full resolution, where whiskers and wires are still connected.
        labels = cv2.floodFill(foreground.astype(np.uint8), None, (x, y), (2,), flags=8)[1]
        is_other, is_kept = labels == 1, labels == 2
        component, others = (
            downsample_to_long_edge(pixels * np.uint8(255), geometry.MAX_GRID_SIZE) > 0
            for pixels in (is_kept, is_other)
        )
        mask = mask * (is_kept | (self.grid.upsample_region(_find_halo(component, others)) & ~is_other))
        had_others = compute_area(is_other) > NEGLIGIBLE_AREA_RATIO * compute_area(is_kept)
        if had_others or not component.any() or not self.has_sam:
            return mask
        if (kept := self.get_sam_segmenter().find_kept_object(point, component)) is None:
            return mask
        # Where SAM's boundary only differs slightly, the mask stays as it is.
        removed = geometry.subtract_region(self.grid.downsample_mask(mask, WEAK_THRESHOLD), kept)
        removed = ~kept & (compute_distance_to(removed) <= 4 * geometry.compute_boundary_tolerance(kept))
        return self._merge_region(mask, self.grid.downsample_mask(mask) & ~removed, removed, click)
