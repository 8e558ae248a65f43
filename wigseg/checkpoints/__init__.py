"""Checkpoint formats, the included models and the hub loader."""
