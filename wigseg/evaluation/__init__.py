"""Scoring masks. Only `metric` needs torch."""

from wigseg.evaluation.scores import ImageScores, Summary, score_image

__all__ = ["ImageScores", "Summary", "score_image"]
