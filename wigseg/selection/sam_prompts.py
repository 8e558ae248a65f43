"""From a box and clicks to the region that they select."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from wigseg.regions import compute_distance_to
from wigseg.selection import geometry
from wigseg.selection.geometry import RegionGrid, compute_area, compute_iou
from wigseg.selection.prompt import BoxCoordinates, Point, Prompt
from wigseg.selection.proposals import Proposal, compute_stability, select_whole_object

if TYPE_CHECKING:  # It imports torch.
    from wigseg.selection.sam import MaskProposals, Sam, WindowEmbedding

BOX_MARGIN = 0.05  # The fraction of a box's size by which the object may extend beyond each side.
BOX_LOGIT_BIAS = 1.0  # Inside a box, a pixel that SAM is uncertain of is usually foreground.
MIN_CONFIDENT_IOU = 0.8  # Below this predicted IoU, a box is ambiguous.
MIN_BOX_STABILITY = 0.95  # Below it, a box's alternative masks are computed too.
CONFIDENT_LOGIT, SMOOTHING_SIGMA = 3.0, 2.0  # The latter is in cells of SAM's mask.
MIN_COMPONENT_AREA_RATIO = 0.003  # Of the object's area.
MIN_MATCH_IOU = 0.85  # From this IoU on, two regions are the same object.
MAX_EXCLUDED_AREA_RATIO = 0.7  # A proposal that covers more of a region is the object itself.
MIN_SEPARATE_AREA_RATIO = 0.1  # If other components have this much of a region, an object can be removed.
MIN_KEPT_AREA_RATIO = 0.25  # Of a component. A smaller proposal is a part, not one of its objects.
MIN_KEPT_SCORE = 0.55
MAX_CLICK_ITERATIONS = 8
EMBEDDING_CACHE_SIZE, RESULT_CACHE_SIZE = 3, 24


def compute_sam_window(box: BoxCoordinates, shape: tuple[int, ...], min_size: int) -> BoxCoordinates:
    """The crop of an image of `shape` that SAM encodes for `box`.

    SAM's mask has 256×256 cells, too few for a small object in a large image. Window sizes halve and their
    positions are quantized, so that similar boxes share one embedding.
    """
    image_size, (start, end) = np.array(shape[1::-1]), np.reshape(box, (2, 2))
    size = int(image_size.max())
    while size // 2 >= max(3 * (end - start).max(), min_size):
        size //= 2
    stride = size / 4
    corner = np.round(((start + end - size) / 2) / stride) * stride
    corner = corner.clip(0, (image_size - size).clip(0)).astype(int)
    (x0, y0), (x1, y1) = corner.tolist(), np.minimum(corner + size, image_size).tolist()
    return x0, y0, x1, y1


def _contains_point(box: BoxCoordinates, point: Point) -> bool:
    return box[0] <= point[0] < box[2] and box[1] <= point[1] < box[3]


def _smooth_uncertain_logits(logits: np.ndarray) -> np.ndarray:
    """Near 0, SAM's logits have a grid pattern, which a threshold would turn into a ragged boundary."""
    clipped = logits.clip(-CONFIDENT_LOGIT, CONFIDENT_LOGIT)
    certainty = np.square(clipped / CONFIDENT_LOGIT)
    return certainty * logits + (1 - certainty) * cv2.GaussianBlur(clipped, (0, 0), SMOOTHING_SIGMA)


class _LruCache:
    """`lru_cache` on a bound method would be a reference cycle, which keeps a released image in memory."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._values: dict[Any, Any] = {}

    def get_or_compute(self, key: Any, compute_value: Callable[[], Any]) -> Any:
        self._values[key] = value = self._values.pop(key) if key in self._values else compute_value()
        if len(self._values) > self._max_size:
            del self._values[next(iter(self._values))]
        return value


class SamPromptSegmenter:
    """SAM on one image, uint8 (H, W, 3). `salient` is the region of its automatic mask."""

    def __init__(self, sam: Sam, rgb: np.ndarray, grid: RegionGrid, salient: np.ndarray) -> None:
        self.sam, self.rgb, self.grid, self.salient = sam, rgb, grid, salient
        self.full_image_box: BoxCoordinates = (0, 0, rgb.shape[1], rgb.shape[0])
        self._embeddings, self._results = _LruCache(EMBEDDING_CACHE_SIZE), _LruCache(RESULT_CACHE_SIZE)

    def get_embedding(self, window: BoxCoordinates) -> WindowEmbedding:
        return self._embeddings.get_or_compute(window, partial(self.sam.encode_window, self.rgb, window))

    def select_region(self, prompt: Prompt) -> np.ndarray:
        """The box, or else the first point, selects an object. The other clicks correct it."""
        if not (prompt.box or prompt.points):
            return self.enforce_clicks(self.salient, prompt)
        grid, window = self.grid, self._select_window(prompt)
        initial_prompt = Prompt(prompt.box) if prompt.box else Prompt(points=prompt.points[0])
        region, logits = self._results.get_or_compute(
            ("object", initial_prompt, window), partial(self._segment_object, initial_prompt, window)
        )
        has_all_points = region[grid.locate_points(prompt.points)].all()
        if has_all_points and not region[grid.locate_points(prompt.exclude)].any():
            return region
        # SAM is most accurate when it corrects its own mask, so points are added one at a time.
        point_counts = (*range(1, MAX_CLICK_ITERATIONS), None)
        steps = [Prompt(prompt.box, prompt.points[:count]) for count in point_counts]
        exclude = [point for point in prompt.exclude if _contains_point(window, point)]
        steps.append(Prompt(prompt.box, prompt.points, exclude))
        for step in dict.fromkeys(step for step in steps if step != initial_prompt):
            logits = self._get_proposals(step, window, logits).logits[0]
        region = self._postprocess_region(grid.paste_logits(logits, window), prompt)
        return self.enforce_clicks(region, prompt, is_conditioned=True)

    def enforce_clicks(self, region: np.ndarray, prompt: Prompt, is_conditioned: bool = False) -> np.ndarray:
        """Add or subtract a proposal for each click that `region` contradicts.

        Args:
            is_conditioned: SAM predicted `region` from these clicks, so one near the boundary only moves it.
        """
        for point in (*prompt.points, *prompt.exclude):
            index, is_positive = self.grid.locate_points([point]), point in prompt.points
            if region[index].item() == is_positive:
                continue
            distance = compute_distance_to(region if is_positive else ~region)[index].item()
            if is_conditioned and distance <= 2 * geometry.compute_boundary_tolerance(region):
                disc = self.grid.draw_disc(point, distance + 1)
                region = region | disc if is_positive else region & ~disc
                continue
            if is_positive:
                region = region | self.find_added_part(point, region)
            elif is_conditioned:
                region = geometry.subtract_region(region, self._propose_regions(point)[0].region)
            else:
                removed = self.find_removed_object(point, region, prompt.points)
                region = geometry.subtract_region(region, removed)
        return region

    def find_added_part(self, point: Point, selected: np.ndarray) -> np.ndarray:
        """The cells that `selected` lacks of the whole object at `point`."""
        proposals = self._propose_regions(point)
        # An object of the automatic mask is the most likely, and its boundary there is finer.
        matches = (self._match_salient_object(proposal.region) for proposal in reversed(proposals))
        index, click = self.grid.locate_points([point]), self.grid.draw_disc(point, 1)
        region = next((match for match in matches if match is not None and match[index]), None)
        if region is None:
            region = select_whole_object(proposals)
            region = geometry.remove_small_components(region, MIN_COMPONENT_AREA_RATIO * compute_area(region))
        return geometry.find_missing_part(region | click, selected, click)

    def find_removed_object(
        self, point: Point, selected: np.ndarray, kept_points: tuple[Point, ...] = ()
    ) -> np.ndarray:
        """The largest object or part at `point` without which an object and `kept_points` remain."""
        proposals, area = self._propose_regions(point), compute_area(selected)

        def is_removable(region: np.ndarray) -> bool:
            separate = selected & ~geometry.select_components(selected, region, 0)
            return not region[self.grid.locate_points(kept_points)].any() and (
                compute_area(selected & region) < MAX_EXCLUDED_AREA_RATIO * area
                or compute_area(separate) >= MIN_SEPARATE_AREA_RATIO * area
            )

        return select_whole_object([each for each in proposals if is_removable(each.region)] or proposals[:1])

    def find_kept_object(self, point: Point, component: np.ndarray) -> np.ndarray | None:
        """The object at `point`, or None unless it is one of several that touch in `component`."""
        area = compute_area(component)
        candidates = [
            proposal
            for proposal in self._propose_regions(point)
            if proposal.score >= MIN_KEPT_SCORE
            and MIN_KEPT_AREA_RATIO <= compute_area(proposal.region & component) / area < MIN_MATCH_IOU
        ]
        return select_whole_object(candidates) if candidates else None

    def _select_window(self, prompt: Prompt) -> BoxCoordinates:
        """Only a box gives the object's size, so points alone use the full image."""
        if not prompt.box:
            return self.full_image_box
        window = compute_sam_window(prompt.box, self.rgb.shape, self.sam.input_size // 2)
        has_all_points = all(_contains_point(window, point) for point in prompt.points)
        return window if has_all_points else self.full_image_box

    def _get_proposals(
        self, prompt: Prompt, window: BoxCoordinates, prior_logits: np.ndarray | None = None
    ) -> MaskProposals:
        """`prompt` determines `prior_logits`, so the cache key omits them."""
        multimask = prior_logits is None and not prompt.box
        predict = partial(self.sam.predict_masks, self.get_embedding(window), prompt, prior_logits, multimask)
        return self._results.get_or_compute((prompt, window), predict)

    def _segment_object(self, prompt: Prompt, window: BoxCoordinates) -> tuple[np.ndarray, np.ndarray]:
        """The region and SAM's logits for a box or a single point."""
        proposals = self._get_proposals(prompt, window)
        if prompt.box:
            logits = self._resolve_box_logits(prompt, window, proposals)
            smoothed = _smooth_uncertain_logits(logits + BOX_LOGIT_BIAS)
            region = self._postprocess_region(self.grid.paste_logits(smoothed, window), prompt)
            confident = self.grid.paste_logits(logits - CONFIDENT_LOGIT, window)
            candidates = [(geometry.remove_fragments(region, confident), logits)]
        else:
            candidates = [
                (self._postprocess_region(self.grid.paste_logits(logits, window), prompt), logits)
                for logits in proposals.logits[np.argsort(-proposals.predicted_iou)]
            ]
        # A point can select an object or a part of it. An object of the automatic mask is the most likely.
        for region, logits in candidates:
            if (match := self._match_salient_object(region, prompt.box)) is not None:
                return match, logits
        return candidates[0]

    def _resolve_box_logits(
        self, prompt: Prompt, window: BoxCoordinates, proposals: MaskProposals
    ) -> np.ndarray:
        """SAM's single mask in `proposals`, completed by its alternatives if it is uncertain."""
        (logits,), (predicted_iou,) = proposals
        stability = compute_stability(logits)
        if predicted_iou >= MIN_CONFIDENT_IOU and stability >= MIN_BOX_STABILITY:
            return logits
        alternatives = self.sam.predict_masks(self.get_embedding(window), prompt, multimask=True)
        # For an ambiguous box, such as a bowl with or without its fruit, take the union of all.
        min_score = 0 if predicted_iou < MIN_CONFIDENT_IOU else predicted_iou * stability
        better = [
            each
            for each, iou in zip(*alternatives, strict=True)
            if iou * compute_stability(each) >= min_score
        ]
        return np.max([logits, *better], axis=0)

    def _match_salient_object(
        self, region: np.ndarray, box: BoxCoordinates | None = None
    ) -> np.ndarray | None:
        """The automatic mask's region of the same object, if it has one that stays within `box`."""
        components = geometry.select_components(self.salient, region, 0.5)
        exceeds_box = box and (components & ~self.grid.draw_box(box, BOX_MARGIN)).any()
        if exceeds_box or compute_iou(components, region) < MIN_MATCH_IOU:
            return None
        return geometry.repair_tears(region, components)

    def _postprocess_region(self, region: np.ndarray, prompt: Prompt) -> np.ndarray:
        if prompt.box:
            box_region = self.grid.draw_box(prompt.box, BOX_MARGIN)
            if box_region[self.grid.locate_points(prompt.points)].all():
                region = region & box_region
        return geometry.remove_small_components(region, MIN_COMPONENT_AREA_RATIO * compute_area(region))

    def _propose_regions(self, point: Point) -> list[Proposal]:
        """SAM's regions for a single click, smallest first. Each contains `point`."""
        window, disc = self.full_image_box, self.grid.draw_disc(point, 2)
        proposals = [
            Proposal(self.grid.paste_logits(logits, window) | disc, predicted_iou, compute_stability(logits))
            for logits, predicted_iou in zip(*self._get_proposals(Prompt(points=point), window), strict=True)
        ]
        return sorted(proposals, key=lambda proposal: compute_area(proposal.region))
