"""The model's role in tracking: segmenting keyframes, and refining boundaries at full resolution."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import cv2
import numpy as np

from wigseg.io.images import DecodedImage, zero_transparent_pixels
from wigseg.io.masks import MASK_THRESHOLD
from wigseg.runtime.backend import Context
from wigseg.selection import Prompt
from wigseg.selection.extra import find_missing_packages
from wigseg.selection.geometry import compute_iou
from wigseg.selection.provider import ModelProvider
from wigseg.tracking.reidentification import ObjectMatcher, build_region_prompt
from wigseg.tracking.tracker import MAX_MASK_SIZE, propagate_masks

MIN_MATCH_IOU = 0.8  # From this IoU on, two masks show the same object.
EDGE_RADIUS = 5  # How far refinement may move the boundary, in pixels of the propagated mask.


def _select_components(mask: np.ndarray, region: np.ndarray) -> np.ndarray:
    """The connected components of a uint8 `mask` that lie mostly in `region`, with their soft edges."""
    label_count, components = cv2.connectedComponents((mask > MASK_THRESHOLD // 8).view(np.uint8))
    labels = np.asarray(components, np.intp)
    is_selected = np.bincount(labels[region], minlength=label_count) > np.bincount(labels.ravel()) / 2
    return mask * is_selected.take(labels)


def _has_selector(models: ModelProvider) -> bool:
    return models.backend.uses_torch and not find_missing_packages()


def _tee_frames(frames: Iterable[DecodedImage]) -> tuple[Iterator[DecodedImage], Iterator[DecodedImage]]:
    """The second iterator must stay behind the first. `itertools.tee` would free frames in blocks of 57."""
    queue: deque[DecodedImage] = deque()

    def enqueue_frames() -> Iterator[DecodedImage]:
        for frame in frames:
            queue.append(frame)
            yield frame

    return enqueue_frames(), iter(queue.popleft, None)


class KeyframeSegmenter:
    """Tracks the object of one video.

    Args:
        prompt, mask: Either one selects the object in the first frame. After a shot boundary, or when the
            object is lost, a phrase alone is detected again; any other selection is re-identified.
    """

    def __init__(
        self, models: ModelProvider, prompt: Prompt | None = None, mask: np.ndarray | None = None
    ) -> None:
        self._models, self._segmenter = models, models.segmenter
        self._prompt, self._input_mask = prompt or Prompt(), mask
        self._prompt.reject_input_mask(mask)
        self._is_prompted = bool(prompt) or mask is not None
        self._has_coordinates = mask is not None or self._prompt != Prompt(phrase=self._prompt.phrase)
        self._matcher: ObjectMatcher | None = None
        self._is_first_frame = True
        self._has_found_object = self._has_lost_object = False

    def get_warning(self) -> str | None:
        """The message for the user once all frames are tracked."""
        if not self._has_found_object:
            return "no object was found"
        if self._has_lost_object:
            return "the selected object was not found in some frames, whose masks are empty"
        return None

    def track_frames(
        self, frames: Iterable[DecodedImage], lookahead_frames: Iterable[DecodedImage] | None = None
    ) -> Iterator[tuple[DecodedImage, np.ndarray]]:
        """Yield each of `frames` with its uint8 mask (H, W).

        Args:
            lookahead_frames: The same frames, decoded a second time. Without them, the frames up to the
                next two keyframes are buffered.
        """
        if lookahead_frames is None:
            lookahead_frames, frames = _tee_frames(frames)
        masks = propagate_masks(lookahead_frames, self._segment_keyframe)
        for (mask, context), frame in zip(masks, frames, strict=False):
            mask = mask if context is None else self._refine_boundary(frame, mask, context)
            yield frame, zero_transparent_pixels(mask, frame.alpha)

    def _refine_boundary(self, frame: DecodedImage, mask: np.ndarray, context: Context) -> np.ndarray:
        refined = self._segmenter.refine_boundary(frame, mask, context)
        # `context` is from another frame, so it is reliable only near the propagated boundary.
        kernel = np.ones((2 * EDGE_RADIUS + 1,) * 2, np.uint8)
        lower, upper = (
            cv2.resize(morph(mask, kernel), refined.shape[::-1]) for morph in (cv2.erode, cv2.dilate)
        )
        return cv2.min(cv2.max(refined, lower), upper)

    def _segment_keyframe(
        self, frame: DecodedImage, propagated: np.ndarray | None
    ) -> tuple[np.ndarray, Context | None]:
        """The mask (H, W), and the context if the frame is larger than its propagated mask."""
        get_context = cache(partial(self._segmenter.encode_context, frame))
        if not self._is_prompted:
            mask = self._segment_salient(frame, get_context())
        elif propagated is not None and (region := propagated > MASK_THRESHOLD).any():
            mask = self._segment_region(frame, region, get_context)
        elif self._is_first_frame or not self._has_coordinates:
            mask = self._apply_prompt(frame, get_context)
        elif self._matcher and (region := self._matcher.find_object(frame)).any():
            mask = self._segment_region(frame, region, get_context)
        else:
            mask, self._has_lost_object = np.zeros(frame.rgb.shape[:2], np.uint8), True
        if self._is_first_frame and self._has_coordinates:
            self._matcher = ObjectMatcher.from_mask(self._models, frame, mask, _has_selector(self._models))
        self._is_first_frame = False
        self._has_found_object |= bool(mask.max() > MASK_THRESHOLD)
        return mask, get_context() if max(mask.shape) > MAX_MASK_SIZE else None

    def _segment_salient(self, frame: DecodedImage, context: Context) -> np.ndarray:
        if max(frame.rgb.shape) <= MAX_MASK_SIZE:
            return self._segmenter(frame, context=context)
        # The full-resolution pass follows the filter, in `_refine_boundary`.
        return self._segmenter(frame, context=context, resize=MAX_MASK_SIZE, passes=())

    def _apply_prompt(self, frame: DecodedImage, get_context: Callable[[], Context]) -> np.ndarray:
        if self._prompt:
            return self._models.selector.open(frame).mask(self._prompt)
        assert self._input_mask is not None
        return self._segmenter.refine_mask(frame, self._input_mask, get_context())

    def _segment_region(
        self, frame: DecodedImage, region: np.ndarray, get_context: Callable[[], Context]
    ) -> np.ndarray:
        """The mask of the object that the non-empty bool `region` (H, W) approximates."""
        salient = _select_components(self._segment_salient(frame, get_context()), region)
        if compute_iou(salient > MASK_THRESHOLD, region) >= MIN_MATCH_IOU:
            return salient
        if _has_selector(self._models):
            return self._models.selector.open(frame).mask(build_region_prompt(region))
        return self._segmenter.refine_mask(frame, region, get_context())
