"""Random fields and small image helpers for synthetic data. Images are float32."""

import cv2
import numpy as np
from numpy.random import Generator

MAX_MATRIX_RESIZE_ROWS = 20


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def sample_smooth_noise(rng: Generator, shape: tuple[int, ...], period: float) -> np.ndarray:
    """Noise of about unit variance that changes over `period` pixels. `shape` is (H, W) or (H, W, C)."""
    coarse_shape = (int(shape[0] / period) + 2, int(shape[1] / period) + 2, *shape[2:])
    coarse = rng.standard_normal(coarse_shape, np.float32)
    if coarse.ndim == 3 or len(coarse) > MAX_MATRIX_RESIZE_ROWS:
        return cv2.resize(coarse, shape[1::-1], interpolation=cv2.INTER_CUBIC)
    # OpenCV is slow near the border, which is most of a small grid. A product per row starts no BLAS threads.
    rows = cv2.resize(coarse, (shape[1], len(coarse)), interpolation=cv2.INTER_CUBIC)
    identity = np.eye(len(coarse), dtype=np.float32)
    weights = cv2.resize(identity, (len(coarse), shape[0]), interpolation=cv2.INTER_CUBIC)
    return (weights[:, None] @ rows)[:, 0]


def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    if sigma <= 4:
        return cv2.GaussianBlur(image, (0, 0), max(sigma, 0.01))
    size = image.shape[1::-1]  # A wide blur runs downsampled, at a cost independent of `sigma`.
    downsampled = cv2.resize(
        image, [max(round(length * 2 / sigma), 1) for length in size], interpolation=cv2.INTER_AREA
    )
    return cv2.resize(cv2.GaussianBlur(downsampled, (0, 0), 2), size)


def alpha_blend(background: np.ndarray, foreground: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Composite `foreground` over `background`, both (H, W, 3), with `alpha` (H, W)."""
    return cv2.blendLinear(foreground, background, alpha, 1 - alpha)
