"""Score how well the confidence finds a model's bad masks, and refit its constants."""

import argparse
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from tqdm import tqdm

from wigseg.checkpoints.model_names import INCLUDED_MODELS
from wigseg.datasets.layouts import find_dataset
from wigseg.datasets.split import split_samples
from wigseg.datasets.validation import list_validated_samples
from wigseg.io.images import read_header, write_png
from wigseg.io.masks import MASK_THRESHOLD, read_mask, read_prediction
from wigseg.rendering import confidence

BAD_IOU, GOOD_IOU = 0.7, 0.9
FOLD_COUNT = 10
CANDIDATES = list(product((12, 25, 64), (1, 3, 5)))  # `margin` and `min_width` of `measure_uncertainty`.
BASELINE = (confidence.CERTAINTY_MARGIN, 1)  # All uncertain pixels, with the boundary's.


def compute_recall(confidences: np.ndarray, is_bad: np.ndarray) -> float:
    """The fraction of the bad masks that the least confident fifth holds. Ties count against it."""
    return is_bad[np.lexsort((is_bad, confidences))[: len(is_bad) // 5]].sum() / is_bad.sum()


def compute_auc(confidences: np.ndarray, is_bad: np.ndarray) -> float:
    return (np.sign(confidences[~is_bad] - confidences[is_bad, None]).mean() + 1) / 2


def fit_curve(uncertainties: np.ndarray, ious: np.ndarray) -> tuple[float, float]:
    """The midpoint and the slope of the logistic regression of a good IoU on log(`uncertainties`)."""
    signs = np.where(ious >= GOOD_IOU, 1, -1)
    log_midpoint, slope = minimize(
        lambda x: np.logaddexp(0, signs * x[1] * (np.log(uncertainties) - x[0])).mean(), (-2, 1)
    ).x
    return np.exp(log_midpoint), slope


def select_candidate(uncertainties: np.ndarray, ious: np.ndarray) -> int:
    """The column of `uncertainties` (N, len(CANDIDATES)) that best separates the bad masks."""
    return int(np.argmax([compute_auc(-column, ious < BAD_IOU) for column in uncertainties.T]))


def cross_validate(uncertainties: np.ndarray, ious: np.ndarray) -> np.ndarray:
    """Each mask's confidence, with the candidate and the curve that the other folds give."""
    folds, confidences = np.arange(len(ious)) % FOLD_COUNT, np.empty(len(ious))
    for is_test in (folds == fold for fold in range(FOLD_COUNT)):
        column = uncertainties[:, select_candidate(uncertainties[~is_test], ious[~is_test])]
        midpoint, slope = fit_curve(column[~is_test], ious[~is_test])
        confidences[is_test] = expit(-slope * np.log(column[is_test] / midpoint))
    return confidences


def _load_mask(
    image: Path, cache_path: Path | None, predict_mask: Callable[[Path], np.ndarray]
) -> np.ndarray:
    if cache_path and cache_path.exists():
        return read_prediction(cache_path)
    mask = predict_mask(image)
    if cache_path:
        write_png(cache_path, mask)
    return mask


def print_scores(names: np.ndarray, values: np.ndarray) -> None:
    """`values` has a row for each mask of the dataset in `names`: IoU, confidence, and the candidates."""
    ious, current, uncertainties = values[:, 0], values[:, 1], values[:, 2:]
    methods = {
        "current constants": current,
        "cross-validated": cross_validate(uncertainties, ious),
        "all uncertain pixels": -uncertainties[:, CANDIDATES.index(BASELINE)],
    }
    is_bad, is_doubtful = ious < BAD_IOU, current < confidence.DOUBTFUL_THRESHOLD
    for name in (*dict.fromkeys(names), "all"):
        rows = (names == name) | (name == "all")
        print(
            f"{name}: {rows.sum()} images, {is_bad[rows].sum()} bad, {is_doubtful[rows].sum()} doubtful, "
            f"{(is_bad & is_doubtful)[rows].sum()} both"
        )
        for method, scores in methods.items() if is_bad[rows].any() else ():
            recall, auc = (score(scores[rows], is_bad[rows]) for score in (compute_recall, compute_auc))
            print(f"    {method}: {recall:.0%} of the bad masks in the least confident fifth, AUC {auc:.3f}")
    for index in dict.fromkeys(
        (
            CANDIDATES.index((confidence.CERTAINTY_MARGIN, confidence.MIN_REGION_WIDTH)),
            select_candidate(uncertainties, ious),
        )
    ):
        (margin, min_width), (midpoint, slope) = CANDIDATES[index], fit_curve(uncertainties[:, index], ious)
        print(f"Fit for {margin=}, {min_width=}: midpoint {midpoint:.3f}, slope {slope:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.confidence", description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET")
    parser.add_argument(
        "--holdout", nargs="+", default=[], metavar="SET", help="use only their validation split"
    )
    parser.add_argument("--data", type=Path, default="data", metavar="DIR")
    parser.add_argument("--model", choices=list(INCLUDED_MODELS))
    parser.add_argument("--checkpoint", metavar="FILE")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="reuse or store this model's masks")
    arguments = parser.parse_args()

    @cache
    def load_predictor() -> Callable[[Path], np.ndarray]:
        from wigseg import Predictor

        return Predictor(arguments.checkpoint, model=arguments.model)

    names, values = [], []
    for name in (*arguments.holdout, *arguments.sets):
        samples = list_validated_samples(find_dataset(arguments.data, name))
        for sample in tqdm(
            split_samples(samples)["val"] if name in arguments.holdout else samples, disable=None
        ):
            cache_path = arguments.cache and arguments.cache / name / f"{sample.name}.png"
            mask = _load_mask(sample.image, cache_path, lambda image: load_predictor()(image))
            predicted, expected = (
                x > MASK_THRESHOLD for x in (mask, read_mask(sample.mask, read_header(sample.image)))
            )
            union_area = (predicted | expected).sum()
            iou = (predicted & expected).sum() / union_area if union_area else 1
            uncertainties = (confidence.measure_uncertainty(mask, *candidate) for candidate in CANDIDATES)
            names.append(name)
            values.append([iou, confidence.estimate_confidence(mask), *uncertainties])
    print_scores(np.array(names), np.array(values))


if __name__ == "__main__":
    main()
