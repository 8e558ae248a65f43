"""One image's scores, and their mean over a dataset. docs/metrics.md defines each key."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from wigseg.errors import WigsegError
from wigseg.evaluation.boundary import compute_boundary_accuracy, compute_boundary_displacement
from wigseg.evaluation.correction_effort import compute_correction_effort
from wigseg.evaluation.matting_errors import compute_matting_errors
from wigseg.evaluation.region import (
    Curves,
    compute_f_measure,
    compute_region_scores,
    compute_weighted_f_measure,
)

STANDARD_KEYS = (
    *("MAE", "Sm", "Em", "BDE", "mBA", "Em_max", "Em_adaptive"),
    *("Fm_max", "Fm_max_pooled", "Fm_adaptive"),
)
# The keys that each option of `score_image` adds.
OPTIONAL_KEYS = {"weighted_f": ("Fm_weighted",), "hce": ("HCE",), "matting": ("SAD", "MSE", "Grad", "Conn")}
METRIC_KEYS = sum(OPTIONAL_KEYS.values(), start=STANDARD_KEYS)
LOWER_IS_BETTER = ("MAE", "BDE", "HCE", *OPTIONAL_KEYS["matting"])
DATASET_LEVEL_KEYS = ("Em_max", "Fm_max", "Fm_max_pooled")  # Undefined for a single image.
Scores = dict[str, float | None]


@dataclass
class ImageScores:
    values: Scores  # Those that are averaged over images; None where one is undefined.
    curves: Curves


def score_image(
    prediction: np.ndarray,
    mask: np.ndarray,
    edges: bool = True,
    weighted_f: bool = False,
    hce: bool = False,
    matting: bool = False,
) -> ImageScores:
    """Score a uint8 prediction (H, W) against a uint8 mask, whose object is above 128.

    Args:
        edges: Include BDE and mBA.
        weighted_f: Include the weighted F-measure, which takes far longer than the standard metrics.
        hce: Include the human correction effort, which does too.
        matting: Include SAD, MSE, Grad and Conn, which read both arrays as alpha mattes.
    """
    for image in (prediction, mask):
        if image.dtype != np.uint8 or image.ndim != 2 or image.shape != mask.shape or not image.size:
            raise WigsegError(
                "prediction and mask must be uint8 arrays of the same shape (H, W), "
                f"not {prediction.dtype} {prediction.shape} and {mask.dtype} {mask.shape}"
            )
    region_scores, curves = compute_region_scores(prediction, mask)
    values: Scores = {**region_scores, "Em": float(curves.e_measure.mean())}
    if edges:
        values |= {
            "BDE": compute_boundary_displacement(prediction, mask),
            "mBA": compute_boundary_accuracy(prediction, mask),
        }
    if weighted_f:
        values["Fm_weighted"] = compute_weighted_f_measure(prediction, mask)
    if hce:
        values["HCE"] = compute_correction_effort(prediction, mask)
    if matting:
        values |= compute_matting_errors(prediction, mask)
    return ImageScores(values, curves)


class Summary:
    """Running means over a dataset, in constant memory."""

    def __init__(self) -> None:
        self.image_count = 0
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._curve_sums = np.zeros((len(Curves._fields), 256))

    def add(self, image: ImageScores) -> None:
        self.image_count += 1
        self._curve_sums += image.curves
        for key, value in image.values.items():
            self._sums[key] += value or 0
            self._counts[key] += value is not None

    def compute_curves(self) -> Curves:
        return Curves(*self._curve_sums / self.image_count)

    def scores(self) -> Scores:
        curves = self.compute_curves()
        means: Scores = {
            key: self._sums[key] / count if count else None for key, count in self._counts.items()
        }
        means["Em_max"], means["Fm_max"] = float(curves.e_measure.max()), float(curves.f_measure.max())
        means["Fm_max_pooled"] = float(compute_f_measure(curves.precision, curves.recall).max())
        return {key: means[key] for key in METRIC_KEYS if key in means}
