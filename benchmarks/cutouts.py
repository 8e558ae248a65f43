"""Score cut-outs for visible artifacts, and masks that were refined from low-resolution ones."""

import argparse
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from wigseg import Predictor
from wigseg.datasets.layouts import find_dataset
from wigseg.datasets.validation import list_validated_samples
from wigseg.evaluation.boundary import compute_boundary_accuracy
from wigseg.io.masks import MASK_THRESHOLD, read_image_and_mask
from wigseg.regions import compute_distance_to, find_boundary
from wigseg.rendering.matting import estimate_alpha_matte
from wigseg.runtime.matting import run_matting_network

TRANSPARENT, OPAQUE = 16, 240
MIN_ARTIFACT_DISTANCE = 1 / 400  # As a fraction of the long edge.
BOUNDARY_BAND_RADIUS = 8  # Pixels.
INTERPOLATIONS = {
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "nearest": cv2.INTER_NEAREST_EXACT,
}


def is_clean(alpha: np.ndarray) -> bool:
    """Whether `alpha` is one component, with no semi-transparent spot apart from a transparent region."""
    component_count = cv2.connectedComponents((alpha > TRANSPARENT).view(np.uint8))[0] - 1
    count, gaps = cv2.connectedComponents((alpha < OPAQUE).view(np.uint8))
    return component_count == 1 and len(np.unique(gaps[alpha <= TRANSPARENT])) == count - 1


def compute_artifact_ratio(alpha: np.ndarray) -> float:
    """The semi-transparent pixels far from the boundary, as a fraction of the object's area."""
    foreground = alpha > MASK_THRESHOLD
    is_far = compute_distance_to(find_boundary(foreground)) > MIN_ARTIFACT_DISTANCE * max(alpha.shape)
    return int((is_far & (alpha > TRANSPARENT) & (alpha < OPAQUE)).sum()) / max(int(foreground.sum()), 1)


def compute_alpha_error(alpha: np.ndarray, ground_truth: np.ndarray) -> float:
    """The mean error near the ground truth's boundary and its semi-transparent pixels."""
    transition_region = ((ground_truth > 0) & (ground_truth < 255)) | find_boundary(
        ground_truth > MASK_THRESHOLD
    )
    return float(
        cv2.absdiff(alpha, ground_truth)[
            compute_distance_to(transition_region) <= BOUNDARY_BAND_RADIUS
        ].mean()
        / 255
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cutouts", description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="SET")
    parser.add_argument("--data", type=Path, default="data", metavar="DIR")
    parser.add_argument("--checkpoint", metavar="FILE")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth sample")
    parser.add_argument(
        "--given",
        nargs="+",
        type=int,
        default=[],
        metavar="SIZE",
        help="also refine the ground truth after downsampling it to this size",
    )
    parser.add_argument(
        "--enlarged",
        nargs="+",
        choices=list(INTERPOLATIONS),
        default=[],
        help="also refine each --given mask after upsampling it to the image's size with these methods",
    )
    arguments = parser.parse_args()

    predictor = Predictor(arguments.checkpoint)
    print(
        "| Set | Result | Images | Clean | Semi-transparent | Median alpha error | mBA |\n| --- | --- |"
        + " ---: |" * 5
    )
    for name in arguments.sets:
        scores: dict[str, list] = {}
        for sample in tqdm(
            list_validated_samples(find_dataset(arguments.data, name))[:: arguments.every], disable=None
        ):
            image, ground_truth = read_image_and_mask(sample.image, sample.mask)
            context = predictor.encode_context(image)
            results = {"probability": predictor(image, context=context)}
            results["alpha"] = estimate_alpha_matte(image, results["probability"], run_matting_network)
            for size in arguments.given:
                downsampled = cv2.resize(ground_truth, (size, size), interpolation=cv2.INTER_AREA)
                results[f"{size}², upsampled"] = cv2.resize(downsampled, ground_truth.shape[::-1])
                results[f"{size}², refined"] = predictor(image, mask=downsampled, context=context)
                for method in arguments.enlarged:
                    upsampled = cv2.resize(
                        downsampled, ground_truth.shape[::-1], interpolation=INTERPOLATIONS[method]
                    )
                    binary = cv2.threshold(upsampled, MASK_THRESHOLD, 255, cv2.THRESH_BINARY)[1]
                    for label, mask in ((method, upsampled), (f"{method}, thresholded", binary)):
                        results[f"{size}², {label}"] = mask
                        results[f"{size}², {label}, refined"] = predictor(image, mask=mask, context=context)
            for result_name, x in results.items():
                row = (
                    is_clean(x),
                    compute_artifact_ratio(x),
                    compute_alpha_error(x, ground_truth),
                    compute_boundary_accuracy(x, ground_truth),
                )
                scores.setdefault(result_name, []).append(row)
        for result_name, rows in scores.items():
            (clean_ratio, artifact_ratio, _, mba), error = np.mean(rows, axis=0), np.median(rows, axis=0)[2]
            print(
                f"| {name} | {result_name} | {len(rows)} "
                f"| {clean_ratio:.0%} | {artifact_ratio:.2%} | {error:.3f} | {mba:.3f} |"
            )


if __name__ == "__main__":
    main()
