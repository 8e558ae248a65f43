"""One image with its cached embeddings, so that each further prompt is fast."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from wigseg.errors import WigsegError
from wigseg.io.images import DecodedImage, to_model_input, zero_transparent_pixels
from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import compute_distance_to
from wigseg.runtime.backend import Context
from wigseg.runtime.image_segmenter import ImageSegmenter
from wigseg.selection import geometry
from wigseg.selection.brush import apply_stroke
from wigseg.selection.clicks import ClickCorrector
from wigseg.selection.corrections import BRUSH_TOOLS, Correction
from wigseg.selection.extra import find_missing_packages
from wigseg.selection.geometry import SAM_BOUNDARY_ERROR, WEAK_THRESHOLD, RegionGrid
from wigseg.selection.prompt import Point, Prompt
from wigseg.selection.sam_prompts import SamPromptSegmenter
from wigseg.selection.text_prompts import TextPromptSegmenter

if TYPE_CHECKING:  # They import torch.
    from wigseg.selection.networks import PromptNetworks
    from wigseg.selection.vocabulary import Description


class Selection:
    """An image from `Selector.open`. Each network encodes it once, when a prompt first needs that network.

    A result depends only on its prompt, so to add or undo a click, pass the complete new prompt.
    It is not thread-safe.

    Args:
        get_networks: Called only if a network is needed. The automatic mask and strokes need none.
    """

    def __init__(
        self, segmenter: ImageSegmenter, get_networks: Callable[[], PromptNetworks], image: DecodedImage
    ) -> None:
        self.image, self._segmenter, self._get_networks = image, segmenter, get_networks
        self._rgb = np.require(to_model_input(image), requirements=["C", "W"])
        self._grid = RegionGrid(image.rgb.shape[:2])
        self._last_result: tuple[Prompt, np.ndarray] | None = None

    def embed(self) -> None:
        """Compute the image embedding now, instead of at the first box or click."""
        self._sam_segmenter.get_embedding(self._sam_segmenter.full_image_box)

    def preview(self, prompt: Prompt) -> np.ndarray:
        """The selected object's coarse mask: uint8 (h, w), 0 or 255, and at most 1024 pixels long."""
        return self._select_region(prompt).view(np.uint8) * np.uint8(255)

    def mask(self, prompt: Prompt, **settings: Any) -> np.ndarray:
        """The selected object's mask, as uint8 (H, W). It is all 0 if nothing matches.

        Args:
            settings: Overrides of the inference settings. They affect the boundary, not the selection.
        """
        prompt.validate_bounds(self._rgb.shape)
        context = self._segmenter.encode_context(self._rgb, **settings) if settings else self._context
        automatic_mask = self._predict_mask(context, **settings) if settings else self._automatic_mask
        if not prompt:
            return automatic_mask.copy()
        clicks = prompt.points + prompt.exclude
        return self._refine_region(self._select_region(prompt), clicks, context, automatic_mask, **settings)

    def correct_mask(self, mask: np.ndarray, correction: Correction) -> np.ndarray:
        """A copy of the uint8 `mask` (H, W) after `correction`.

        'add' and 'restore' only raise values, and 'remove' and 'erase' only lower them.
        """
        self._validate_mask(mask)
        correction.validate_bounds(mask.shape)
        if correction.tool in BRUSH_TOOLS:
            mask = apply_stroke(self._segmenter.backend, self._rgb, mask, correction)
        else:
            mask = self._create_click_corrector().apply_click(mask, correction)
        return zero_transparent_pixels(mask, self.image.alpha)

    def preview_correction(self, mask: np.ndarray, correction: Correction) -> np.ndarray:
        """`correct_mask` at the size of `preview`. A click's boundary is not refined, so it is fast."""
        self._validate_mask(mask)
        correction.validate_bounds(mask.shape)
        if correction.tool in ("add", "remove"):
            region = self._create_click_corrector().find_corrected_region(mask, correction)[0]
        else:
            region = self._grid.downsample_mask(self.correct_mask(mask, correction))
        return (region & self._visible_region) * np.uint8(255)

    def describe(self, mask: np.ndarray) -> Description | None:
        """The vocabulary's most probable pair for a uint8 `mask` (H, W), or None if that is empty."""
        if not (vocabulary := self._get_networks().vocabulary):
            raise WigsegError("describe needs a vocabulary, from `wigseg train gipcol`")
        self._validate_mask(mask)
        if mask.max() <= MASK_THRESHOLD:
            return None
        return vocabulary.describe(self._get_networks().clip.encode_object(self._rgb, mask))

    def _validate_mask(self, mask: np.ndarray) -> None:
        if mask.shape != self._rgb.shape[:2] or mask.dtype != np.uint8:
            raise WigsegError(f"mask must be uint8 {self._rgb.shape[:2]}, not {mask.dtype} {mask.shape}")

    def _create_click_corrector(self) -> ClickCorrector:
        """It is not cached: its callbacks would be a reference cycle, which keeps the image in memory."""
        return ClickCorrector(
            self._grid,
            self._segmenter.backend.uses_torch and not find_missing_packages(),
            lambda: self._sam_segmenter,
            lambda region, clicks: self._refine_region(region, clicks, self._context, self._automatic_mask),
        )

    def _refine_region(
        self,
        selected: np.ndarray,
        clicks: tuple[Point, ...],
        context: Context,
        automatic_mask: np.ndarray,
        **settings: Any,
    ) -> np.ndarray:
        """The uint8 mask (H, W) of the region `selected`."""
        grid, mask = self._grid, np.zeros_like(automatic_mask)
        if not selected.any():
            return mask
        # Where both have the same boundary, the automatic mask is finer: it resolves hair, and SAM does not.
        agreement = geometry.find_agreement_region(
            selected,
            self._salient,
            grid.downsample_mask(automatic_mask, WEAK_THRESHOLD),
            grid.locate_points(clicks),
        )
        tolerance = geometry.compute_boundary_tolerance(selected)
        if (~agreement & (compute_distance_to(selected) <= tolerance)).any():
            coarse_mask = selected * np.uint8(255)
            mask = self._segmenter.refine_mask(
                self._rgb, coarse_mask, context, SAM_BOUNDARY_ERROR, **settings
            )
        mask = cv2.copyTo(automatic_mask, cv2.resize(agreement.view(np.uint8), mask.shape[::-1]), mask)
        # The model may move the boundary, but neither leave the interior uncertain nor split the object.
        is_interior = (
            compute_distance_to(~(selected & grid.downsample_mask(mask, WEAK_THRESHOLD))) > tolerance
        )
        solid = is_interior & ~grid.downsample_mask(mask, geometry.CONFIDENT_THRESHOLD)
        solid |= geometry.find_cracks(selected, grid.downsample_mask(mask))
        if solid.any():
            mask[grid.upsample_region(selected & (compute_distance_to(solid) < 2))] = 255
        return zero_transparent_pixels(mask, self.image.alpha)

    def _select_region(self, prompt: Prompt) -> np.ndarray:
        prompt.validate_bounds(self._rgb.shape)
        if self._last_result is None or self._last_result[0] != prompt:
            if not prompt:
                region = self._salient
            elif prompt.phrase:
                region = self._text_segmenter.select_region(prompt)
            else:
                region = self._sam_segmenter.select_region(prompt)
            self._last_result = prompt, region & self._visible_region
        return self._last_result[1]

    def _predict_mask(self, context: Context, **settings: Any) -> np.ndarray:
        mask = self._segmenter(self._rgb, context=context, **settings)
        return zero_transparent_pixels(mask, self.image.alpha)

    @cached_property
    def _context(self) -> Context:
        return self._segmenter.encode_context(self._rgb)

    @cached_property
    def _automatic_mask(self) -> np.ndarray:
        return self._predict_mask(self._context)

    @cached_property
    def _salient(self) -> np.ndarray:
        return self._grid.downsample_mask(self._automatic_mask)

    @cached_property
    def _visible_region(self) -> np.ndarray:
        alpha = self.image.alpha
        return ~self._grid.create_empty_region() if alpha is None else self._grid.downsample_mask(alpha, 0)

    @cached_property
    def _sam_segmenter(self) -> SamPromptSegmenter:
        return SamPromptSegmenter(self._get_networks().sam, self._rgb, self._grid, self._salient)

    @cached_property
    def _text_segmenter(self) -> TextPromptSegmenter:
        return TextPromptSegmenter(self._get_networks(), self._sam_segmenter)
