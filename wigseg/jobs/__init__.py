"""Batch runs, their output paths, and video conversion."""
