"""Transforms that synthesize a crop's pixels, or simulate the errors of an earlier pass."""

from functools import partial
from pathlib import Path

import cv2
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from wigseg.datasets.synthetic.priors import (
    compute_hair_weight,
    simulate_binarized_prior,
    simulate_prior,
    simulate_uncertainty,
)
from wigseg.datasets.synthetic.scenes import recomposite_scene, synthesize_scene
from wigseg.datasets.synthetic.textures import TextureSampler
from wigseg.datasets.transforms.crops import create_rng


@TRANSFORMS.register_module()
class RedrawCrops(BaseTransform):
    """Replace upsampled crops with synthetic scenes of the same layout, whose masks are exact.

    Args:
        above_zoom: Crops with a larger zoom are always replaced, the others with probability `p`.
        textures: A directory of images to sample textures from, in addition to the training images.
        stitch, stitch_zoom: Up to the zoom `stitch_zoom`, the fraction `stitch` of the replaced crops keep
            their pixels, and are only re-composited along the boundary.
        hair: The fraction of the synthetic crops that have hair or fur.
        matte: Use the true alpha, including the camera's blur, as the mask.
        tighten: Erode the other crops' masks by this many image pixels, for labels that are too large.
    """

    def __init__(
        self,
        above_zoom: float = 2.5,
        p: float = 0.2,
        textures: str | None = None,
        stitch: float = 0.0,
        stitch_zoom: float = 4.0,
        hair: float = 0.3,
        matte: bool = False,
        tighten: float = 0.0,
    ) -> None:
        self.above_zoom, self.p, self.stitch, self.stitch_zoom = above_zoom, p, stitch, stitch_zoom
        self.tighten = tighten
        self.synthesize_scene = partial(synthesize_scene, hair=hair, matte=matte)
        self.textures = TextureSampler(Path(textures) if textures else None)

    def transform(self, sample: dict) -> dict:
        rng = create_rng()
        self.textures.add_recent_image(sample["view"])
        # Re-compositing and erosion would erase generated thin parts, whose masks are exact already.
        stitch, tighten = (0, 0) if sample.get("has_thin_parts") else (self.stitch, self.tighten)
        for crop in sample["crops"]:
            if crop.zoom > self.above_zoom or rng.random() < self.p:
                is_recomposited = crop.zoom <= self.stitch_zoom and rng.random() < stitch
                generate = recomposite_scene if is_recomposited else self.synthesize_scene
                crop.image, crop.mask = generate(crop.image, crop.mask, crop.zoom, self.textures, rng)
            elif blend_weight := min(tighten * crop.zoom, 1):
                eroded = cv2.erode(crop.mask, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
                crop.mask = cv2.addWeighted(crop.mask, 1 - blend_weight, eroded, blend_weight, 0)
        return sample


@TRANSFORMS.register_module()
class SimulatePriors(BaseTransform):
    """Replace a crop's coarse mask with a simulated result of an earlier, lower-resolution pass.

    Args:
        above_side: Crops of images with a longer edge always get one, the others with probability `p`.
        on_hair: That probability for a crop with synthetic hair, which the coarse mask does not include.
    """

    def __init__(self, above_side: float = 1536, p: float = 0.4, on_hair: float | None = None) -> None:
        self.above_side, self.p, self.on_hair = above_side, p, on_hair

    def transform(self, sample: dict) -> dict:
        rng = create_rng()
        for crop in sample["crops"]:
            p = self.on_hair if self.on_hair and compute_hair_weight(crop.mask).max() > 0.5 else self.p
            if crop.long_edge > self.above_side or rng.random() < p:
                crop.prior = simulate_prior(crop.mask, rng)
        return sample


@TRANSFORMS.register_module()
class SimulateDecisions(BaseTransform):
    """Set each crop's prior to a simulated binarized mask, which is the matting network's input."""

    def transform(self, sample: dict) -> dict:
        rng = create_rng()
        for crop in sample["crops"]:
            crop.prior = simulate_binarized_prior(crop.mask, rng)
        return sample


@TRANSFORMS.register_module()
class SimulateDoubt(BaseTransform):
    """Make the prior uncertain over large regions, in the fraction `p` of the crops.

    A context branch is rarely uncertain on its training images. A detail branch that is trained without
    uncertain regions treats them as boundaries, and copies the image's texture into the mask.
    """

    def __init__(self, p: float = 0.2) -> None:
        self.p = p

    def transform(self, sample: dict) -> dict:
        rng = create_rng()
        for crop in sample["crops"]:
            if rng.random() < self.p:
                crop.logit_bounds, crop.mask = simulate_uncertainty(crop.mask, rng)
        return sample
