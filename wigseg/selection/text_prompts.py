"""From a phrase to the region that it selects."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import cv2
import numpy as np

from wigseg.selection.geometry import compute_area
from wigseg.selection.prompt import Prompt
from wigseg.selection.sam_prompts import SamPromptSegmenter

if TYPE_CHECKING:  # They import torch.
    from wigseg.selection.detector import Detection
    from wigseg.selection.networks import PromptNetworks
    from wigseg.selection.vocabulary import Vocabulary

MIN_DETECTION_SCORE = 0.08
MIN_SCORE_RATIO = 0.5  # Every match with at least this fraction of the best score is selected.
MIN_CANDIDATE_SCORE, MAX_CANDIDATE_COUNT = 0.02, 4  # For detections that a vocabulary then classifies.
MIN_MATCH_PROBABILITY = 0.1

type ScoredRegion = tuple[np.ndarray, float]


class TextPromptSegmenter:
    """The detector on the image of `sam_segmenter`, which turns its boxes into regions."""

    def __init__(self, networks: PromptNetworks, sam_segmenter: SamPromptSegmenter) -> None:
        self._networks, self._sam_segmenter, self._grid = networks, sam_segmenter, sam_segmenter.grid
        self._proposals = networks.detector.encode_image(sam_segmenter.rgb)
        self._last_result: tuple[Prompt, list[ScoredRegion]] | None = None

    def select_region(self, prompt: Prompt) -> np.ndarray:
        """The union of the matches. A box limits the search, points select matches, and clicks correct it."""
        query = Prompt(prompt.box, phrase=prompt.phrase)
        if self._last_result is None or self._last_result[0] != query:
            vocabulary = self._networks.vocabulary
            results = self._match_vocabulary(query, vocabulary) if vocabulary else self._match_phrase(query)
            self._last_result = query, list(results)
        if not (matches := self._last_result[1]):
            return self._grid.create_empty_region()
        min_score = MIN_SCORE_RATIO * max(score for _, score in matches)
        clicked = [region for region, _ in matches if region[self._grid.locate_points(prompt.points)].any()]
        selected = clicked or [region for region, score in matches if score >= min_score]
        return self._sam_segmenter.enforce_clicks(np.logical_or.reduce(selected), prompt)

    def _detect_objects(self, text: str, query: Prompt, min_score: float) -> list[Detection]:
        return [
            detection
            for detection in self._networks.detector.detect_objects(self._proposals, text)
            if detection.score >= min_score and self._is_in_box(self._grid.draw_box(detection.box), query)
        ]

    def _is_in_box(self, region: np.ndarray, query: Prompt) -> bool:
        """Whether more than half of `region` lies in the box of `query`."""
        box_region = self._grid.draw_box(query.box or self._sam_segmenter.full_image_box)
        return 2 * compute_area(region & box_region) > compute_area(region)

    def _match_phrase(self, query: Prompt) -> Iterator[ScoredRegion]:
        assert query.phrase
        for box, score in self._detect_objects(query.phrase, query, MIN_DETECTION_SCORE):
            yield self._sam_segmenter.select_region(Prompt(box)), score

    def _match_vocabulary(self, query: Prompt, vocabulary: Vocabulary) -> Iterator[ScoredRegion]:
        """The salient object is a candidate too, because the detector may not know the user's label."""
        assert query.phrase
        pair, rgb, clip = vocabulary.parse_phrase(query.phrase), self._sam_segmenter.rgb, self._networks.clip
        detections = self._detect_objects(pair.object, query, MIN_CANDIDATE_SCORE)[:MAX_CANDIDATE_COUNT]
        candidates = [(self._sam_segmenter.select_region(Prompt(box)), score) for box, score in detections]
        for region, score in [*candidates, (self._sam_segmenter.salient, MIN_CANDIDATE_SCORE)]:
            if not self._is_in_box(region, query):
                continue
            embedding = clip.encode_object(rgb, cv2.resize(region * np.uint8(255), rgb.shape[1::-1]))
            if score >= MIN_DETECTION_SCORE or vocabulary.is_near_centroid(embedding, pair.object):
                probability = vocabulary.compute_match_probability(embedding, pair)
                if probability >= MIN_MATCH_PROBABILITY:
                    yield region, score * probability
