"""Score a model, its cheaper variants and simple baselines on datasets."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from wigseg import Predictor
from wigseg.datasets.layouts import find_dataset
from wigseg.datasets.split import split_samples
from wigseg.datasets.validation import list_validated_samples
from wigseg.evaluation import Summary, score_image
from wigseg.evaluation.tables import ScoreRow, format_markdown_table
from wigseg.io.images import read_header, read_image
from wigseg.io.masks import MASK_THRESHOLD, read_mask

VARIANT_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "dense": {"dense": True},
    "shrunk": {"resize": 1024, "passes": ()},
    "one-pass": {"passes": ()},
    "one-look": {"second_look": False},
    "no-cnn": {"cnn_side": 0},
    "coarse": {"coarse_only": True},
}
OTHER_VARIANTS = ("float32", "guided", "constant", "ellipse")


def apply_guided_filter(image: np.ndarray, mask: np.ndarray, radius: int, epsilon: float) -> np.ndarray:
    """He, Sun and Tang's fast guided filter, with `image` as the color guide."""
    step = max(radius // 4, 1)
    size = (mask.shape[1] // step, mask.shape[0] // step)
    guide, target = (
        np.atleast_3d(cv2.resize(x, size, interpolation=cv2.INTER_AREA) / 255) for x in (image, mask)
    )

    def apply_box_filter(x: np.ndarray) -> np.ndarray:
        return cv2.blur(x.reshape(*x.shape[:2], -1), (2 * (radius // step) + 1,) * 2).reshape(x.shape)

    guide_mean, target_mean = apply_box_filter(guide), apply_box_filter(target)
    covariance = (
        apply_box_filter(guide[..., None] * guide[..., None, :])
        - guide_mean[..., None] * guide_mean[..., None, :]
    )
    slope = np.linalg.solve(
        covariance + epsilon * np.eye(3),
        (apply_box_filter(guide * target) - guide_mean * target_mean)[..., None],
    )[..., 0]
    offset = target_mean[..., 0] - (slope * guide_mean).sum(-1)
    slope, offset = (
        cv2.resize(apply_box_filter(x).astype(np.float32), mask.shape[::-1]) for x in (slope, offset)
    )
    return (np.einsum("yxc,yxc->yx", slope, image) + 255 * offset).round().clip(0, 255).astype(np.uint8)


def is_framed(mask: np.ndarray) -> bool:
    """Whether the object fills 2 to 70% of the image and touches at most one border."""
    foreground = mask > MASK_THRESHOLD
    border_count = sum(
        edge.any() for edge in (foreground[0], foreground[-1], foreground[:, 0], foreground[:, -1])
    )
    return bool(0.02 <= foreground.mean() <= 0.7 and border_count <= 1)


def count_small_components(mask: np.ndarray) -> int:
    """The foreground and background components that cover less than 0.1% of the image."""
    foreground = mask > MASK_THRESHOLD
    component_stats = (
        cv2.connectedComponentsWithStats(region.view(np.uint8))[2][1:] for region in (foreground, ~foreground)
    )
    return sum(int((stats[:, cv2.CC_STAT_AREA] < mask.size / 1000).sum()) for stats in component_stats)


def make_variant_predictor(
    predictor: Predictor, image: np.ndarray, guided: tuple[float, float]
) -> Callable[[str], np.ndarray]:
    """A function from a variant's name to its mask of `image`. The variants share one context encoding."""
    (height, width), context = image.shape[:2], predictor.encode_context(image)

    def predict_variant(name: str) -> np.ndarray:
        blank = np.zeros((height, width), np.uint8)
        if name == "constant":
            return blank
        if name == "ellipse":
            return cv2.ellipse(
                blank, (width // 2, height // 2), (width // 3, height // 3), 0, 0, 360, (255,), -1
            )
        if name == "float32":
            return predictor(image, precision=name)
        if name == "guided":
            return apply_guided_filter(
                image, predict_variant("coarse"), max(round(guided[0] * max(height, width)), 1), guided[1]
            )
        return predictor(image, context=None if name == "one-look" else context, **VARIANT_OPTIONS[name])

    return predict_variant


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="SET")
    parser.add_argument("--data", type=Path, default="data", metavar="DIR")
    parser.add_argument("--checkpoint", metavar="FILE")
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=[*VARIANT_OPTIONS, *OTHER_VARIANTS],
        default=["default", "shrunk", "coarse"],
    )
    parser.add_argument(
        "--guided",
        nargs=2,
        type=float,
        default=(0.032, 1e-5),
        metavar=("RADIUS", "EPSILON"),
        help="the radius is a fraction of the long edge",
    )
    parser.add_argument("--holdout", action="store_true", help="only the validation split of each dataset")
    parser.add_argument("--framed", action="store_true", help=(is_framed.__doc__ or "").replace("%", "%%"))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth sample")
    arguments = parser.parse_args()

    predictor, rows = Predictor(arguments.checkpoint), []
    for name in arguments.sets:
        samples = list_validated_samples(find_dataset(arguments.data, name))
        samples = split_samples(samples)["val"] if arguments.holdout else samples
        summaries = {variant: Summary() for variant in arguments.variants}
        extra_scores: dict[str, list] = {variant: [] for variant in arguments.variants}
        for sample in tqdm(samples[:: arguments.every], disable=None):
            ground_truth = read_mask(sample.mask, read_header(sample.image))
            if arguments.framed and not is_framed(ground_truth):
                continue
            masks = list(
                map(
                    make_variant_predictor(predictor, read_image(sample.image).rgb, arguments.guided),
                    summaries,
                )
            )
            for (variant, summary), mask in zip(summaries.items(), masks, strict=True):
                summary.add(score_image(mask, ground_truth))
                extra_scores[variant].append(
                    (count_small_components(mask), cv2.absdiff(mask, masks[0]).mean() / 255)
                )
        for variant, summary in summaries.items():
            all_scores = summary.scores()
            scores = {key: all_scores[key] for key in ("MAE", "Sm", "Em", "BDE", "mBA")}
            scores["Small components"], scores["MAE from the first"] = np.mean(extra_scores[variant], axis=0)
            rows.append(ScoreRow(name, variant, summary.image_count, scores))
    # Remove the bold type, which would mark the highest component count as the best.
    print(format_markdown_table(rows).replace("**", ""))


if __name__ == "__main__":
    main()
