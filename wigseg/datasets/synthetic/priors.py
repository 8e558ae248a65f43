"""Simulate the errors and the uncertainty of a mask that was predicted at a lower resolution."""

import cv2
import numpy as np
from numpy.random import Generator

from wigseg.datasets.synthetic.noise import blur_image, sample_log_uniform, sample_smooth_noise
from wigseg.regions import compute_signed_distance

MIN_SIMULATION_SIZE = 128
MAX_STRIDE_PER_ERROR = 3  # Thresholding at a stride moves the edge, which must stay within the error.


def compute_hair_weight(alpha: np.ndarray, stride: int = 1) -> np.ndarray:
    """uint8 (H, W) -> float32 at `stride`, from 0 along a sharp edge to 1 within hair."""
    alpha = alpha[stride // 2 :: stride, stride // 2 :: stride]
    return (3 * blur_image(((alpha > 15) & (alpha < 240)).astype(np.float32), 6 / stride) - 0.5).clip(0, 1)


def simulate_prior(mask: np.ndarray, rng: Generator) -> np.ndarray:
    """uint8 (H, W) -> float32 logits whose thin parts are lost and whose edge is off by up to 12 pixels."""
    error, threshold = sample_log_uniform(rng, 0.4, 7), rng.uniform(90, 150)
    max_stride = max(min(mask.shape) // MIN_SIMULATION_SIZE, 1)
    hair_weight = blur_image(compute_hair_weight(mask, max_stride), 6 / max_stride)
    if hair_weight.max() > 0.3:  # The context branch predicts its boundary around hair, not through it.
        error, threshold = sample_log_uniform(rng, 1.5, 7), rng.uniform(25, 130)
    # The result is smooth at the scale of `error`, so a large mask is simulated downsampled.
    stride = min(2 ** int(np.log2(MAX_STRIDE_PER_ERROR * error)), max_stride)
    size = [length // stride for length in mask.shape[::-1]]
    downsampled, hair_weight = (
        cv2.resize(mask, size, interpolation=cv2.INTER_AREA),
        cv2.resize(hair_weight, size),
    )

    def sample_noise(period: float) -> np.ndarray:
        return sample_smooth_noise(rng, downsampled.shape, period / stride)

    region = blur_image(downsampled.astype(np.float32), error * rng.uniform(0.4, 1.2) / stride) > threshold
    distance = stride * blur_image(compute_signed_distance(region), 1.5 / stride)
    distance += np.float32(rng.uniform(0, 10)) * hair_weight + error * rng.normal(0, 0.4)
    for period in (rng.uniform(4, 10) * error, rng.uniform(40, 100)):
        distance += 0.5 * error * sample_noise(period)
    # A model's confidence falls with its error, but not uniformly.
    steepness = sample_log_uniform(rng, 1, 3.5) / error * cv2.exp(0.4 * sample_noise(48))
    max_logit = 8 if rng.random() < 0.7 else rng.uniform(2.5, 8)
    logits = (distance * steepness).clip(-max_logit, max_logit).astype(np.float32)
    if rng.random() < 0.6:
        gain = np.float32(rng.uniform(0.4, 1.5) / 255) * cv2.exp(0.5 * sample_noise(40))
        logits = _add_thin_part_response(logits, downsampled, error / stride, gain)
    return cv2.resize(logits, mask.shape[::-1])


def _add_thin_part_response(
    logits: np.ndarray, mask: np.ndarray, radius: float, gain: np.ndarray
) -> np.ndarray:
    """Leave `logits` (H, W) uncertain on parts and gaps narrower than about 4·`radius`, as a network does."""
    kernel = np.ones((2 * int(2 * radius) + 3,) * 2, np.uint8)
    parts, gaps = (
        gain * blur_image(cv2.morphologyEx(mask, operation, kernel).astype(np.float32), radius)
        for operation in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)
    )
    # A response of 0.5 becomes a logit of 0.
    lower, upper = (3 * np.log(2 * response.clip(1e-3, 0.7)) for response in (parts, gaps))
    return np.where(logits < 0, np.maximum(logits, lower), np.minimum(logits, -upper))


def simulate_binarized_prior(alpha: np.ndarray, rng: Generator) -> np.ndarray:
    """uint8 (H, W) -> float32 logits of a binarized mask, which includes most gaps between hairs."""
    hair_weight = compute_hair_weight(alpha)
    threshold = 128 - hair_weight * (rng.uniform(0, 105) + 25 * sample_smooth_noise(rng, alpha.shape, 40))
    distance = compute_signed_distance(
        blur_image(alpha.astype(np.float32), sample_log_uniform(rng, 0.7, 4)) > threshold.clip(12)
    )
    offset = sample_log_uniform(rng, 0.15, 2) * sample_smooth_noise(
        rng, alpha.shape, sample_log_uniform(rng, 12, 80)
    )
    return (
        blur_image(distance, 1)
        + offset
        + blur_image(hair_weight, 4) * (3 * offset + np.float32(rng.uniform(-3, 5)))
    )


def simulate_uncertainty(mask: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Uncertainty about the object, the background or both, which a crop alone cannot resolve.

    Returns:
        The lower and upper bounds (2, H, W) of the prior's logits, and the uint8 target mask (H, W). The
        target is as uncertain as the prior, but has the true edge and no high-frequency noise.
    """
    offset = sample_log_uniform(rng, 0.5, 6) * sample_smooth_noise(
        rng, mask.shape, sample_log_uniform(rng, 40, 250)
    )
    logit_level = offset + np.float32(rng.normal(0, 2.5))
    infinity = np.full(mask.shape, np.inf, np.float32)
    choices = [(-infinity, logit_level + 1), (logit_level - 1, infinity), (logit_level, logit_level)]
    bounds = np.stack(choices[rng.integers(3)])
    low, high = (1 + np.tanh(bounds / 2)) / 2
    fine_noise = sample_log_uniform(rng, 0.05, 0.7) * sample_smooth_noise(
        rng, mask.shape, sample_log_uniform(rng, 3, 14)
    )
    return bounds + fine_noise, np.rint(255 * low + (high - low) * mask).astype(np.uint8)
