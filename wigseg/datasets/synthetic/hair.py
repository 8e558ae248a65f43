"""Dense hair and fur, by line integral convolution of noise along a flow field."""

import cv2
import numpy as np
from numpy.random import Generator

from wigseg.datasets.synthetic.noise import blur_image, sample_log_uniform, sample_smooth_noise

DOUBLING_COUNT = 5  # A streak is 2⁵ steps long.


def _integrate_along_flow(noise: np.ndarray, angles: np.ndarray, length: float) -> np.ndarray:
    """Average float32 (H, W, C) along the flow, over `length` pixels, and scale it to unit variance."""
    coordinates = np.indices(angles.shape, np.float32)[::-1].transpose(1, 2, 0)  # (H, W, 2): x and y
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    advected = coordinates + np.float32(length / 2**DOUBLING_COUNT) * directions
    for _ in range(DOUBLING_COUNT):
        noise = noise + cv2.remap(noise, advected, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        advected = cv2.remap(advected, advected, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return (noise - noise.mean((0, 1))) / (noise.std((0, 1)) + 1e-6)


def generate_fur(depth: np.ndarray, max_fringe_ratio: float, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """From the signed distance `depth` (H, W) to a boundary, generate the alpha and the shading of fur.

    Args:
        max_fringe_ratio: The fringe's maximum width, as a fraction of the hair length.
    """
    shape, smoothed_depth = depth.shape, blur_image(depth.clip(-60, 60), sample_log_uniform(rng, 4, 16))
    normal_angles = np.arctan2(*(-cv2.Sobel(smoothed_depth, cv2.CV_32F, *axis) for axis in ((0, 1), (1, 0))))
    angle_offset = rng.uniform(-1.5, 1.5)
    angle_noise = sample_log_uniform(rng, 0.08, 0.5) * sample_smooth_noise(
        rng, shape, sample_log_uniform(rng, 12, 70)
    )
    length = sample_log_uniform(rng, 12, 64)
    noise = [
        sample_smooth_noise(rng, shape, period)
        for period in (rng.uniform(1, 2), sample_log_uniform(rng, 3, 12), 2)
    ]
    strand_noise, clump_noise, highlight_noise = cv2.split(
        _integrate_along_flow(
            cv2.merge(noise), (normal_angles + angle_offset + angle_noise).astype(np.float32), length
        )
    )

    fringe_width = (
        length
        * max_fringe_ratio
        * rng.uniform(0.2, 1)
        * cv2.exp(0.45 * sample_smooth_noise(rng, shape, rng.uniform(40, 120)))
    )
    coverage = (
        depth / fringe_width + rng.uniform(0.15, 0.7) * strand_noise + rng.uniform(0.1, 0.8) * clump_noise
    )
    # Opacity saturates with depth, so the fringe is faint far out and nearly solid further in.
    thickness = np.maximum(coverage + 0.8, 0) ** rng.uniform(1, 2.2) * sample_log_uniform(rng, 0.6, 2.5)
    alpha = (1.02 * (1 - np.exp(-thickness))).clip(0, 1)
    boundary_weight = np.exp(-((depth / rng.uniform(30, 150)) ** 2))
    shading = boundary_weight * (
        rng.normal(0.2, 0.4) * strand_noise + rng.normal(0, 0.4) * clump_noise + 0.4 * highlight_noise
    )
    return alpha.astype(np.float32), shading.astype(np.float32)
