"""Choosing among SAM's masks for one click, which are typically an object, a part and a subpart."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wigseg.selection.geometry import compute_area

MIN_STABILITY = 0.5
MIN_CONFIDENT_SCORE = 0.8
MIN_OBJECT_AREA_RATIO = 0.5  # A confident mask with this much of a larger one is an object, not a part.


class Proposal(NamedTuple):
    region: np.ndarray
    predicted_iou: float
    stability: float

    @property
    def score(self) -> float:
        return self.predicted_iou * self.stability


def compute_stability(logits: np.ndarray) -> float:
    """SAM's stability score: the IoU between its mask at a high and at a low threshold."""
    return compute_area(logits > 1) / max(compute_area(logits > -1), 1)


def select_whole_object(proposals: Sequence[Proposal]) -> np.ndarray:
    """The region of the largest stable proposal, unless that is a confident object plus its neighbor.

    The predicted IoU alone does not find the object: it is often below 0.3 for an exact mask of a whole
    animal, and above 0.9 for its ear.
    """
    stable = [proposal for proposal in proposals if proposal.stability >= MIN_STABILITY]
    candidates = stable or [max(proposals, key=lambda proposal: proposal.stability)]
    candidates.sort(key=lambda proposal: -compute_area(proposal.region))
    min_area = MIN_OBJECT_AREA_RATIO * compute_area(candidates[0].region)
    for candidate in candidates:
        if candidate.score >= MIN_CONFIDENT_SCORE and compute_area(candidate.region) >= min_area:
            return candidate.region
    return candidates[0].region
