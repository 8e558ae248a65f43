"""Random augmentation of an image and its mask."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from wigseg.datasets.transforms.crops import create_rng
from wigseg.datasets.transforms.frames import crop_and_flip, sample_object_roi
from wigseg.errors import WigsegError


@TRANSFORMS.register_module()
class Reframe(BaseTransform):
    """Randomly crop and flip the image. Unlike `Augment`, it copies no pixels.

    Args:
        trim: The probability of cropping each border.
        most: The maximum that is cropped from each border, as a fraction of the image's size.
        flip: The probability of a horizontal flip.
        closer: The probability of cropping to the object's ROI instead, as the zoom-in pass does.
    """

    def __init__(self, trim: float = 0.75, most: float = 0.1, flip: float = 0.5, closer: float = 0.0) -> None:
        if not 0 <= most < 0.5:
            raise WigsegError(f"Reframe's `most` must be at least 0 and less than 0.5, not {most}")
        self.trim, self.most, self.flip, self.closer = trim, most, flip, closer

    def transform(self, sample: dict) -> dict:
        if "view" in sample:
            raise WigsegError("Reframe must come before SplitPhoto in the pipeline")
        rng, (height, width) = create_rng(), sample["mask"].shape
        fractions = rng.uniform(0, self.most, (2, 2)) * (rng.random() < self.trim)
        (top, left), (bottom, right) = (fractions * (height, width)).astype(int)
        region: tuple[slice, ...] = np.s_[top : height - bottom, left : width - right]
        if self.closer and rng.random() < self.closer:
            region = sample_object_roi(sample["mask"], rng)
        return crop_and_flip(sample, region, flip=rng.random() < self.flip)


@TRANSFORMS.register_module()
class Augment(BaseTransform):
    """Albumentations' transforms, each given as `dict(type=its class name, ...)`.

    After `SplitPhoto`, the context input and all crops get the same parameters, which is much cheaper than
    augmenting the full image. Geometric transforms must come before `SplitPhoto`.
    """

    def __init__(self, transforms: Sequence[dict]) -> None:
        import albumentations  # Takes a second, and testing and prediction do not need it.

        def build_transform(config: dict) -> Any:
            options = {key: value for key, value in config.items() if key != "type"}
            if "transforms" in options:
                options["transforms"] = [build_transform(child) for child in options["transforms"]]
            if not (transform_class := getattr(albumentations, config["type"], None)):
                raise WigsegError(f"Albumentations has no transform {config['type']!r}")
            # Albumentations would only warn of an unknown argument, and ignore it.
            if unknown_names := options.keys() - {*inspect.signature(transform_class).parameters, "p"}:
                raise WigsegError(f"{config['type']} has no parameter {min(unknown_names)!r}")
            return transform_class(**options)

        def has_geometric_transform(step: Any) -> bool:
            if isinstance(step, albumentations.DualTransform):
                return True
            return any(map(has_geometric_transform, getattr(step, "transforms", [])))

        self.compose = albumentations.Compose(
            [build_transform(config) for config in transforms], additional_targets={"alpha": "mask"}
        )
        self.is_geometric = has_geometric_transform(self.compose)

    def transform(self, sample: dict) -> dict:
        seed = np.random.randint(2**31)

        def apply_transforms(**targets: np.ndarray) -> dict:
            self.compose.set_random_seed(seed)
            return self.compose(**targets)

        if self.is_geometric and "frame" in sample:
            raise WigsegError("Geometric Augment transforms must come before KeepWhole in the pipeline")
        if "view" not in sample:
            masks = {key: sample[key] for key in ("mask", "alpha") if key in sample}
            result = apply_transforms(image=sample["img"], **masks)
            return sample | {"img": result["image"]} | {key: result[key] for key in masks}
        if self.is_geometric:
            raise WigsegError("Geometric Augment transforms must come before SplitPhoto in the pipeline")
        sample["view"] = apply_transforms(image=sample["view"])["image"]
        for crop in sample["crops"]:
            crop.image = apply_transforms(image=crop.image)["image"]
        return sample
