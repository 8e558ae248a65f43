"""Vary the training images to match the context branch's inputs in inference."""

import zlib

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from wigseg.datasets.synthetic.backgrounds import paste_small_objects, synthesize_background
from wigseg.datasets.transforms.crops import create_rng
from wigseg.datasets.transforms.frames import EMPTY_FRAME, crop_and_flip, sample_object_roi
from wigseg.errors import WigsegError

BACKGROUND_SIZE = 448


@TRANSFORMS.register_module()
class VaryView(BaseTransform):
    """Output the full image, its object's ROI, its background alone, or that with small copies of the object.

    Args:
        closer, bare, tiny: The probabilities of the last three. `bare` and `tiny` apply only to an image
            with a uniform background texture.
        flip: The probability of a horizontal flip.
        seed: If set, an image always gets the same variant, so that its cached features are reused.
    """

    def __init__(
        self,
        closer: float = 0.4,
        bare: float = 0.0,
        tiny: float = 0.0,
        flip: float = 0.5,
        seed: int | None = None,
    ) -> None:
        self.closer, self.bare, self.tiny, self.flip, self.seed = closer, bare, tiny, flip, seed

    def transform(self, sample: dict) -> dict:
        if "view" in sample:
            raise WigsegError("VaryView must come before SplitPhoto in the pipeline")
        name_hash = zlib.crc32(sample["name"].encode(errors="surrogateescape"))
        rng = create_rng() if self.seed is None else np.random.default_rng([self.seed, name_hash])
        image, mask, random_value = sample["img"], sample["mask"], rng.random()
        needs_background = random_value < self.bare + self.tiny
        background = synthesize_background(image, mask, BACKGROUND_SIZE, rng) if needs_background else None
        sample = {key: value for key, value in sample.items() if key != "alpha"}
        region: tuple[slice, ...] = np.s_[:, :]
        if background is not None:
            if random_value < self.bare:
                sample["img"], sample["mask"] = background, np.zeros_like(background[..., 0])
            else:
                sample["img"], sample["mask"] = paste_small_objects(image, mask, background, rng)
            if "frame" in sample:
                sample["frame"] = EMPTY_FRAME
        elif rng.random() < self.closer:
            region = sample_object_roi(mask, rng)
        return crop_and_flip(sample, region, flip=rng.random() < self.flip)
