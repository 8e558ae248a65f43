"""Inference: the global pass, the zoom passes, and the detail branch's passes and tiles."""
