"""Compare tracked masks with per-frame masks, on sequences of DAVIS 2016."""

import argparse
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from wigseg import Predictor
from wigseg.datasets.samples import match_directories
from wigseg.io.masks import MASK_THRESHOLD, read_image_and_mask

COLUMNS = ("IoU", "IoU change", "flicker", "s / frame")


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    union = np.count_nonzero(first | second)
    return np.count_nonzero(first & second) / union if union else 1


def compute_metrics(masks: Iterable[np.ndarray], ground_truths: list[np.ndarray]) -> list[float]:
    """The `COLUMNS`. Flicker is the area that changes while the ground truth does not, over the object's."""
    start = time.perf_counter()
    predicted = np.array([mask > MASK_THRESHOLD for mask in masks])
    seconds_per_frame = (time.perf_counter() - start) / len(predicted)
    expected = np.array(ground_truths) > MASK_THRESHOLD
    ious = [_compute_iou(*pair) for pair in zip(predicted, expected, strict=True)]
    flicker_area = np.count_nonzero((predicted[1:] != predicted[:-1]) & (expected[1:] == expected[:-1]))
    flicker = flicker_area / np.count_nonzero(expected[1:])
    return [float(np.mean(ious)), float(np.abs(np.diff(ious)).mean()), flicker, seconds_per_frame]


def _print_row(name: str, values: Iterable[float]) -> None:
    print(f"{name:20}", *(f"{value:10.4f}" for value in values), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.video", description=__doc__)
    parser.add_argument("directory", type=Path, help="contains JPEGImages/480p and Annotations/480p")
    parser.add_argument("--sequences", nargs="+", metavar="NAME", help="(default: all)")
    parser.add_argument("--frames", type=int, metavar="N", help="only the first N of each sequence")
    parser.add_argument("--checkpoint")
    arguments = parser.parse_args()
    image_directory, mask_directory = (
        arguments.directory / name / "480p" for name in ("JPEGImages", "Annotations")
    )
    predictor, rows = Predictor(arguments.checkpoint), []
    print(f"{'':20} {'Per frame':>43} {'Tracked':>43}\n{'':20}", *(f"{name:>10}" for name in 2 * COLUMNS))
    for name in arguments.sequences or sorted(path.name for path in image_directory.iterdir()):
        paths = match_directories(image_directory / name, mask_directory / name).samples[: arguments.frames]
        samples = [read_image_and_mask(sample.image, sample.mask) for sample in paths]
        images, ground_truths = (list(column) for column in zip(*samples, strict=True))
        predictor(images[0])  # Warm up.
        rows.append(
            compute_metrics(map(predictor, images), ground_truths)
            + compute_metrics(predictor.track(images), ground_truths)
        )
        _print_row(name, rows[-1])
    _print_row("mean", np.mean(rows, axis=0))


if __name__ == "__main__":
    main()
