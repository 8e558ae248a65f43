"""Visualizations of a model's inference on one image. See docs/explaining.md."""

from wigseg.explain.explanation import Explanation, explain

__all__ = ["Explanation", "explain"]
