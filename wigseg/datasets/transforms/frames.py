"""Crop a sample, and track the crop's box in the original image."""

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS
from numpy.random import Generator

from wigseg.datasets.transforms.crops import resize_image
from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import find_roi

EMPTY_FRAME = (0.0, 0.0, 0.0, 0.0)  # The frame of a composited sample.
ROI_MARGINS = (0.04, 0.25)  # As fractions of the object's size. The global pass's box is not exact.
MIN_ROI_FRACTION = 0.15  # An ROI's minimum size, as a fraction of the image's.


@TRANSFORMS.register_module()
class KeepWhole(BaseTransform):
    """Store the image as `whole`, resized to `size`², before later transforms change it.

    `frame` is then the sample's box in that image: left, top, right and bottom, as fractions. In a flipped
    sample, left is greater than right. `Reframe` and `VaryView` update it.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def transform(self, sample: dict) -> dict:
        full_image = resize_image(sample["img"], self.size, self.size)
        return sample | {"whole": full_image, "frame": (0.0, 0.0, 1.0, 1.0)}


def crop_and_flip(sample: dict, region: tuple[slice, ...], flip: bool) -> dict:
    """Crop `sample` to `region`, and flip it horizontally if `flip`. No pixels are copied."""
    arrays = {key: sample[key][region] for key in ("img", "mask", "alpha") if key in sample}
    result = sample | {key: array[:, :: -1 if flip else 1] for key, array in arrays.items()}
    if "frame" in sample:
        left, top, right, bottom = sample["frame"]
        (top, bottom), (left, right) = (
            np.interp(span.indices(length)[:2], (0, length), ends).tolist()
            for span, length, ends in zip(
                region, sample["mask"].shape, [(top, bottom), (left, right)], strict=True
            )
        )
        result["frame"] = (right, top, left, bottom) if flip else (left, top, right, bottom)
    return result


def sample_object_roi(mask: np.ndarray, rng: Generator) -> tuple[slice, ...]:
    """The object's bounding box with random margins, like the ROI of a zoom-in pass."""
    box = []
    for axis, length in enumerate(mask.shape):
        # Projecting `mask` onto the axis first is up to three times as fast as thresholding all of it.
        projection = mask.max(1 - axis, keepdims=True) > MASK_THRESHOLD
        span = (find_roi(projection) or np.s_[0:length, 0:length])[axis]
        size = span.stop - span.start
        before, after = rng.uniform(*ROI_MARGINS, 2) * size + max(MIN_ROI_FRACTION * length - size, 0) / 2
        box.append(slice(max(int(span.start - before), 0), int(span.stop + after) + 1))
    return tuple(box)
