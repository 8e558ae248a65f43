"""Transforms that add what the public datasets lack: thin parts and small objects."""

from collections import deque
from pathlib import Path

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS
from numpy.random import Generator

from wigseg.datasets.synthetic.backgrounds import paste_small_objects
from wigseg.datasets.synthetic.noise import sample_log_uniform
from wigseg.datasets.synthetic.scenes import generate_layout, synthesize_scene
from wigseg.datasets.synthetic.textures import TextureSampler
from wigseg.datasets.synthetic.thin_parts import add_thin_parts
from wigseg.datasets.transforms.crops import create_rng
from wigseg.datasets.transforms.frames import EMPTY_FRAME
from wigseg.errors import WigsegError
from wigseg.regions import downsample_to_long_edge, find_roi

CANVAS_SIZE = 448
MAX_BACKGROUND_SIZE = 2048
MIN_STRIP_SIZE = 96
MAX_BLOCK_DEVIATION = 24  # In gray levels.
REPLAY_SIZE = 320
OBJECT_SCALES = (0.018, 0.5)  # The pasted object's long edge, as a fraction of the canvas.


def _is_texture(image: np.ndarray) -> bool:
    """Whether the mean color is uniform. Otherwise the image may contain a salient object."""
    step = max(min(image.shape[:2]) // 32, 1)
    block_means = cv2.resize(image[::step, ::step], (6, 6), interpolation=cv2.INTER_AREA)
    return bool(block_means.std((0, 1)).max() < MAX_BLOCK_DEVIATION)


def _get_pixels(sample: dict) -> tuple[np.ndarray, np.ndarray]:
    if "view" in sample:
        raise WigsegError("AddThinParts, PasteObjects and ReplayScenes must come before SplitPhoto")
    return sample["img"], sample["mask"]


def _replace_pixels(sample: dict, image: np.ndarray, mask: np.ndarray) -> dict:
    sample = {key: value for key, value in sample.items() if key != "alpha"} | {"img": image, "mask": mask}
    return sample | {"frame": EMPTY_FRAME} if "frame" in sample else sample


@TRANSFORMS.register_module()
class AddThinParts(BaseTransform):
    """With probability `p`, attach generated straps, rods, fringes, wheels or meshes to the object."""

    def __init__(self, p: float = 0.2) -> None:
        self.p = p

    def transform(self, sample: dict) -> dict:
        rng, (image, mask) = create_rng(), _get_pixels(sample)
        if rng.random() >= self.p:
            return sample
        image, mask = np.ascontiguousarray(image), np.ascontiguousarray(mask)
        return _replace_pixels(sample, *add_thin_parts(image, mask, rng)) | {"has_thin_parts": True}


@TRANSFORMS.register_module()
class PasteObjects(BaseTransform):
    """Replace a sample by a real background, with or without its object pasted small onto that.

    A background is a crop of an image in `backgrounds`, or of what lies beside another sample's object.

    Args:
        backgrounds: A directory of images that show no salient object, such as landscapes.
        p: The probability of a background with the object.
        empty: The probability of a background alone.
    """

    def __init__(self, backgrounds: str | None = None, p: float = 0.08, empty: float = 0.04) -> None:
        self.p, self.empty = p, empty
        images = TextureSampler(Path(backgrounds)).images if backgrounds else []
        self.backgrounds = [downsample_to_long_edge(image, MAX_BACKGROUND_SIZE) for image in images]
        self.strips: deque[np.ndarray] = deque(maxlen=512)

    def _store_background_strip(self, image: np.ndarray, mask: np.ndarray) -> None:
        if roi := find_roi(np.ascontiguousarray(mask), 8):
            rows, columns = roi
            strips = (
                image[: rows.start],
                image[rows.stop :],
                image[:, : columns.start],
                image[:, columns.stop :],
            )
            strip = max(strips, key=lambda strip: min(strip.shape[:2]))
            if min(strip.shape[:2]) >= MIN_STRIP_SIZE and _is_texture(strip):
                self.strips.append(downsample_to_long_edge(strip, CANVAS_SIZE))

    def _sample_background(self, rng: Generator) -> np.ndarray:
        """uint8 RGB (CANVAS_SIZE, CANVAS_SIZE, 3)."""
        if self.backgrounds and (not self.strips or rng.random() < 0.45):
            image = self.backgrounds[rng.integers(len(self.backgrounds))]
            size = (image.shape[:2] * rng.uniform(0.7, 1, 2) * sample_log_uniform(rng, 0.1, 1)).astype(
                int
            ) + 1
        else:
            image = self.strips[rng.integers(len(self.strips))]
            # Reflection padding keeps the fine texture that upsampling would blur.
            rows, columns = (int(rng.random() * max(320 - length, 0)) for length in image.shape[:2])
            image = cv2.copyMakeBorder(image, 0, rows, 0, columns, cv2.BORDER_REFLECT)
            size = np.array(image.shape[:2])
        top, left = rng.integers(np.maximum(image.shape[:2] - size, 0) + 1)
        crop = downsample_to_long_edge(image[top : top + size[0], left : left + size[1]], 2 * CANVAS_SIZE)
        return cv2.resize(crop, (CANVAS_SIZE, CANVAS_SIZE))

    def transform(self, sample: dict) -> dict:
        rng, (image, mask) = create_rng(), _get_pixels(sample)
        random_value = rng.random()
        if random_value >= self.p + self.empty or not (self.backgrounds or self.strips):
            self._store_background_strip(image, mask)
            return sample
        background = self._sample_background(rng)
        if random_value < self.empty:
            return _replace_pixels(sample, background, np.zeros_like(background[..., 0]))
        return _replace_pixels(sample, *paste_small_objects(image, mask, background, rng, OBJECT_SCALES))


@TRANSFORMS.register_module()
class ReplayScenes(BaseTransform):
    """With probability `p`, replace a sample by a generated scene of unfamiliar objects, all salient.

    Fine-tuned on a few objects alone, a model learns that nothing else is salient.

    Args:
        count: Each worker generates this many scenes and then reuses them, so that a feature cache has them.
    """

    def __init__(self, p: float = 0.5, count: int = 64) -> None:
        self.p, self.count, self.textures = p, count, TextureSampler()
        self.scenes: list[tuple[np.ndarray, np.ndarray]] = []

    def _generate_scene(self, image: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        # With shuffled channels, the user's images give real textures that are not the user's objects.
        self.textures.add_recent_image(
            downsample_to_long_edge(image, REPLAY_SIZE)[..., rng.permutation(3)].copy()
        )
        image, mask = generate_layout((REPLAY_SIZE, REPLAY_SIZE), rng)
        for _ in range(rng.integers(3)):
            object_image, object_mask = generate_layout(mask.shape, rng)
            image, mask = np.where(object_mask[..., None], object_image, image), np.maximum(mask, object_mask)
        image, mask = synthesize_scene(image, mask, 2, self.textures, rng, keep_color_probability=0.3)
        if rng.random() < 0.4:
            image, mask = add_thin_parts(image, mask, rng)
        return image, mask

    def transform(self, sample: dict) -> dict:
        rng, (image, _) = create_rng(), _get_pixels(sample)
        if rng.random() >= self.p:
            return sample
        if len(self.scenes) < self.count:
            self.scenes.append(scene := self._generate_scene(image, rng))
        else:
            scene = self.scenes[rng.integers(self.count)]
        return _replace_pixels(sample, *scene)
