"""Textures for synthetic scenes: patches of real images, or noise if there are none."""

from collections import deque
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from wigseg.datasets.samples import list_images
from wigseg.datasets.synthetic.noise import sample_log_uniform, sample_smooth_noise
from wigseg.errors import WigsegError
from wigseg.io.images import read_image


class TextureSampler:
    def __init__(self, directory: Path | None = None) -> None:
        self.images = [read_image(path).rgb for path in list_images(directory)] if directory else []
        if directory and not self.images:
            raise WigsegError(f"{directory}: contains no images to sample textures from")
        self.recent_images: deque[np.ndarray] = deque(maxlen=256)

    def add_recent_image(self, image: np.ndarray) -> None:
        """Add a low-resolution `image` to the pool. If the pool is full, the oldest is evicted."""
        self.recent_images.append(image)

    def sample_texture(self, rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
        """float32 RGB from 0 to 255, (H, W, 3) for `shape` (H, W)."""
        pool = (
            self.recent_images
            if self.recent_images and (not self.images or rng.random() < 0.6)
            else self.images
        )
        if not pool:
            grain = sum(sample_smooth_noise(rng, shape, sample_log_uniform(rng, 2, 200)) for _ in range(3))
            tint = rng.uniform(2, 14, 3).astype(np.float32)
            return rng.uniform(40, 215, 3).astype(np.float32) + np.multiply.outer(grain, tint)
        image = pool[rng.integers(len(pool))]
        zoom = (
            sample_log_uniform(rng, 0.8, 3)
            if pool is self.recent_images
            else sample_log_uniform(rng, 0.6, 1.2)
        )
        angle = rng.uniform(0, 360) if rng.random() < 0.5 else 0
        matrix = cv2.getRotationMatrix2D((shape[1] / 2, shape[0] / 2), angle, 1 / zoom)
        matrix[:, 2] += rng.uniform(0.1, 0.9, 2) * image.shape[1::-1] - np.array(shape[1::-1]) / 2
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        patch = cv2.warpAffine(image, matrix, shape[1::-1], flags=flags, borderMode=cv2.BORDER_REFLECT)
        return patch.astype(np.float32)
