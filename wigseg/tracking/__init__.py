"""Masks from frame to frame: keyframes, optical flow and the temporal filter."""
