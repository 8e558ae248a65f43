"""Synthesize a background from an image's own texture, and paste small copies of its object onto one."""

import cv2
import numpy as np
from numpy.random import Generator

from wigseg.datasets.synthetic.noise import alpha_blend, blur_image, sample_log_uniform, sample_smooth_noise
from wigseg.regions import find_roi

ATTEMPT_COUNT = 32
PATCH_SIZES = (160, 56)
# In gray levels. A patch whose low frequencies deviate more contains an object, not a texture.
MAX_STRUCTURE_DEVIATION = 10
FULL_GRAIN = 9  # Most backgrounds are smooth, so a patch with less grain than this is often skipped.


def _find_texture_patch(image: np.ndarray, mask: np.ndarray, rng: Generator) -> np.ndarray | None:
    """The object-free square of background with the strongest grain, as float32 RGB."""
    best_patch, min_grain = None, FULL_GRAIN * rng.random() ** 0.5
    for size in np.geomspace(*PATCH_SIZES, ATTEMPT_COUNT).astype(int):
        top, left = (rng.integers(max(length - size, 0) + 1) for length in mask.shape)
        roi = np.s_[top : top + size, left : left + size]
        if mask[roi].any():
            continue
        patch = image[roi].astype(np.float32)
        low_frequencies = blur_image(patch, size / 16)
        high_frequencies = np.abs(patch - low_frequencies).mean(2)
        # Use the minimum, so that a line or a caption is not classified as a texture.
        grain = float(blur_image(high_frequencies, size / 10).min())
        is_uniform = (
            low_frequencies.std((0, 1)).max() < MAX_STRUCTURE_DEVIATION
            and blur_image(high_frequencies, size / 16).max() < 3 * grain
        )
        if is_uniform and grain > min_grain:
            best_patch, min_grain = patch - (low_frequencies - low_frequencies.mean((0, 1))) / 2, 1.2 * grain
    return best_patch


def synthesize_background(
    image: np.ndarray, mask: np.ndarray, size: int, rng: Generator
) -> np.ndarray | None:
    """uint8 RGB (size, size, 3) with the image's background texture, such as grass. None if it has none."""
    if (patch := _find_texture_patch(image, mask, rng)) is None:
        return None
    # Image quilting: irregular tiles, each from a random offset in `patch`, so that no pattern repeats.
    zoom, extent = sample_log_uniform(rng, 0.7, 2.5), np.array(patch.shape[1::-1])
    coordinates = np.indices((size, size))[::-1].transpose(1, 2, 0) / zoom  # (size, size, 2): x and y
    tiles = (
        ((coordinates / extent + 0.08 * sample_smooth_noise(rng, coordinates.shape, 8 * zoom)) * 2)
        .clip(0)
        .astype(int)
    )
    offsets = rng.uniform(0, 0.5, (*tiles.max((0, 1)) + 1, 2))[tiles[..., 0], tiles[..., 1]]
    coordinates += (offsets - tiles / 2) * extent
    background = cv2.remap(
        patch, coordinates.astype(np.float32), None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    )
    illumination = 1 + np.float32(sample_log_uniform(rng, 0.01, 0.15)) * sample_smooth_noise(
        rng, (size, size), size / 2
    )
    return cv2.convertScaleAbs(np.maximum(background * illumination[..., None], 0))


def paste_small_objects(
    image: np.ndarray,
    mask: np.ndarray,
    background: np.ndarray,
    rng: Generator,
    scales: tuple[float, float] = (0.015, 0.15),
) -> tuple[np.ndarray, np.ndarray]:
    """Paste one to three copies of the object onto `background`: uint8 (S, S, 3) and its mask (S, S)."""
    size, roi = len(background), find_roi(mask, 0) or np.s_[:, :]
    scene, scene_mask = background.astype(np.float32), np.zeros((size, size), np.float32)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        scale = size * sample_log_uniform(rng, *scales) / max(mask[roi].shape)
        height, width = (max(round(length * scale * rng.uniform(0.8, 1.25)), 2) for length in mask[roi].shape)
        colors, alpha = (
            cv2.resize(array[roi].astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
            for array in (image, mask / 255)
        )
        top, left = rng.integers(size - height), rng.integers(size - width)
        destination = np.s_[top : top + height, left : left + width]
        scene[destination] = alpha_blend(scene[destination], colors, alpha)
        scene_mask[destination] = np.maximum(scene_mask[destination], alpha)
    return cv2.convertScaleAbs(scene), cv2.convertScaleAbs(scene_mask, alpha=255)
