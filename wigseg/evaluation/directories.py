"""Scoring directories of predictions against directories of masks, in parallel."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from wigseg.datasets.layouts import find_dataset, list_datasets_in
from wigseg.datasets.samples import match_directories, raise_validation_errors
from wigseg.errors import WigsegError
from wigseg.evaluation.scores import ImageScores, Scores, Summary, score_image
from wigseg.evaluation.tables import ScoreRow
from wigseg.io.images import read_header, read_image, to_model_input
from wigseg.io.masks import MASK_THRESHOLD, infer_mask_orientation, read_mask, read_prediction
from wigseg.io.orientation import apply_exif_orientation
from wigseg.io.provenance import read_provenance

MAX_SERIAL_IMAGES = 8  # Starting workers would take longer than scoring these.
MAX_CHUNK_SIZE = 32  # Images per task of a worker.


class EvaluationSample(NamedTuple):
    name: str
    prediction: Path
    mask: Path
    image: Path | None


@dataclass
class Evaluation:
    """One method on one dataset. `samples` is empty if the method has no predictions for that dataset."""

    dataset: str
    method: str
    samples: list[EvaluationSample]
    summary: Summary = field(default_factory=Summary)
    per_image: list[Scores] = field(default_factory=list)
    resized_count: int = 0

    def to_row(self, keys: Sequence[str]) -> ScoreRow:
        scores = self.summary.scores() if self.samples else dict.fromkeys(keys)
        return ScoreRow(
            self.dataset, self.method, self.summary.image_count, {key: scores[key] for key in keys}
        )


def list_methods(evaluations: Sequence[Evaluation]) -> list[str]:
    return list(dict.fromkeys(evaluation.method for evaluation in evaluations))


def group_by_dataset(evaluations: Sequence[Evaluation]) -> dict[str, list[Evaluation]]:
    names = dict.fromkeys(evaluation.dataset for evaluation in evaluations)
    return {name: [e for e in evaluations if e.dataset == name] for name in names}


def locate_masks(root: Path, dataset: str | None = None) -> tuple[Path, Path | None]:
    """Return the mask directory and its sibling image directory, if any. `root` may also be a dataset."""
    directory = root / dataset if dataset else root
    if dataset and not directory.is_dir():
        images, masks = find_dataset(root, dataset)
        return masks, images
    if not directory.is_dir():
        raise WigsegError(f"{directory}: no such directory")
    if len(nested_datasets := list_datasets_in(directory)) == 1:
        return nested_datasets[0].masks, nested_datasets[0].images
    siblings = list_datasets_in(directory.absolute().parent)
    return directory, next(
        (sibling.images for sibling in siblings if sibling.masks.samefile(directory)), None
    )


def find_samples(predictions: Path, masks: Path, images: Path | None = None) -> list[EvaluationSample]:
    """Return one sample per mask. A mask without a prediction is an error."""
    matching = match_directories(predictions, masks)
    raise_validation_errors(
        [
            *matching.duplicate_errors,
            *(f"{mask}: has no prediction in {predictions}" for mask in matching.unmatched_masks),
        ]
    )
    if not matching.samples:
        raise WigsegError(f"{masks}: contains no masks")
    image_by_mask = (
        {sample.mask: sample.image for sample in match_directories(images, masks).samples} if images else {}
    )
    return [EvaluationSample(*sample, image_by_mask.get(sample.mask)) for sample in matching.samples]


def plan_evaluations(
    methods: dict[str, Path], masks: Path, datasets: Sequence[str] | None, images: Path | None = None
) -> tuple[list[Evaluation], list[str]]:
    """Return an unscored evaluation per dataset and method, and a note on each omission.

    Args:
        methods: The prediction directory by method name.
        datasets: The subdirectories to score. None selects the directories themselves, and an empty list
            each subdirectory of `masks` that at least one method also has.
    """
    if missing := [directory for directory in methods.values() if not directory.is_dir()]:
        raise WigsegError(f"{missing[0]}: no such directory")
    names = [""] if datasets is None else list(dict.fromkeys(datasets or _list_subdirectories(masks)))
    evaluations, notes = [], []
    for name in names:
        # A dangling symlink is an error to report, not a dataset that the method lacks.
        present_methods = {
            method for method, directory in methods.items() if os.path.lexists(directory / name)
        }
        if not present_methods:
            if datasets:
                raise WigsegError(f"{name}: no prediction directory has a subdirectory of this name")
            notes.append(f"{masks / name}: is skipped, since no method has predictions for it")
            continue
        mask_directory, sibling_images = locate_masks(masks, name)
        for method, directory in methods.items():
            samples = []
            if method in present_methods:
                samples = find_samples(
                    directory / name, mask_directory, images / name if images else sibling_images
                )
            else:
                notes.append(f"{directory / name}: no such directory, so {method} has no scores on {name}")
            evaluations.append(Evaluation(name or masks.absolute().name, method, samples))
    if unscored_methods := [
        method for method in methods if not any(e.samples for e in evaluations if e.method == method)
    ]:
        raise WigsegError(
            f"{methods[unscored_methods[0]]}: has a subdirectory for none of the datasets {', '.join(names)}"
        )
    return evaluations, notes


def _list_subdirectories(directory: Path) -> list[str]:
    names = sorted(
        path.name for path in directory.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))
    )
    if not names:
        raise WigsegError(f"{directory}: has no subdirectories to use as datasets")
    return names


def load_sample(
    sample: EvaluationSample, allow_any_aspect_ratio: bool = False
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the prediction at the mask's size, the mask, and whether the prediction had to be resized."""
    prediction, mask = read_prediction(sample.prediction), read_mask(sample.mask)
    # Other tools save a binary mask as 0 and 1, or 0 and 128. wigseg's own masks are always probabilities.
    if (max_value := int(prediction.max())) <= MASK_THRESHOLD and read_provenance(sample.prediction) is None:
        binary_mask: np.ndarray = cv2.threshold(prediction, 0, 255, cv2.THRESH_BINARY)[1]
        prediction = binary_mask if np.array_equal(binary_mask & max_value, prediction) else prediction
    if prediction.shape != mask.shape and sample.image:
        header = read_header(sample.image)
        mask = apply_exif_orientation(mask, infer_mask_orientation(mask.shape, header, sample.mask))
        if prediction.shape == header.stored_shape != header.shape:
            prediction = apply_exif_orientation(prediction, header.orientation)
    if prediction.shape == mask.shape:
        return prediction, mask, False
    (rows, columns), (height, width) = prediction.shape, mask.shape
    sizes = f"{sample.prediction}: is {columns}×{rows}, but {sample.mask} is {width}×{height}"
    if (rows, columns) == (width, height):
        raise WigsegError(f"{sizes}. Pass the images with --photos, so that their EXIF orientation applies.")
    if (
        abs(rows * width - columns * height) > max(height, width, rows, columns)
        and not allow_any_aspect_ratio
    ):
        raise WigsegError(f"{sizes}, another aspect ratio. To resize it regardless, pass --resize.")
    return cv2.resize(prediction, (width, height), interpolation=cv2.INTER_LINEAR), mask, True


def load_oriented_sample(
    sample: EvaluationSample, with_image: bool = True
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """Return the image (if any), the mask and the prediction for display: EXIF-oriented, of one size."""
    prediction, mask, _ = load_sample(sample, allow_any_aspect_ratio=True)
    if not sample.image:
        return None, mask, prediction
    header = read_header(sample.image)
    if mask.shape == header.stored_shape != header.shape:  # Scoring did not need to rotate them.
        mask, prediction = (apply_exif_orientation(image, header.orientation) for image in (mask, prediction))
    if not with_image:
        return None, mask, prediction
    image = to_model_input(read_image(sample.image))
    return cv2.resize(image, mask.shape[::-1], interpolation=cv2.INTER_AREA), mask, prediction


def _score_sample(
    sample: EvaluationSample, options: Sequence[str], allow_any_aspect_ratio: bool
) -> tuple[ImageScores, bool] | str:
    try:
        prediction, mask, resized = load_sample(sample, allow_any_aspect_ratio)
    except WigsegError as error:
        return str(error)
    return score_image(prediction, mask, **dict.fromkeys(options, True)), resized


def _map_in_processes(function: partial, samples: Sequence[EvaluationSample], worker_count: int) -> Iterator:
    if worker_count == 1 or len(samples) <= MAX_SERIAL_IMAGES:
        yield from map(function, samples)
        return
    # Spawned, since threads that the caller has started would not survive a fork.
    with ProcessPoolExecutor(
        worker_count, multiprocessing.get_context("spawn"), cv2.setNumThreads, (1,)
    ) as pool:
        chunk_size = min(max(len(samples) // (16 * worker_count), 1), MAX_CHUNK_SIZE)
        yield from pool.map(function, samples, chunksize=chunk_size, buffersize=16 * worker_count)


def run_evaluations(
    evaluations: Sequence[Evaluation],
    options: Sequence[str] = (),
    allow_any_aspect_ratio: bool = False,
    worker_count: int | None = None,
) -> None:
    """Fill in the scores. All files that cannot be scored are reported together.

    Args:
        options: The boolean options of `score_image` to enable.
    """
    worker_count = worker_count or os.process_cpu_count() or 1
    samples = [sample for evaluation in evaluations for sample in evaluation.samples]
    sample_evaluations = (evaluation for evaluation in evaluations for _ in evaluation.samples)
    results = _map_in_processes(
        partial(_score_sample, options=options, allow_any_aspect_ratio=allow_any_aspect_ratio),
        samples,
        worker_count,
    )
    errors = []
    if len(samples) > MAX_SERIAL_IMAGES:  # Loading the progress bar would take longer than scoring a few.
        from tqdm import tqdm

        results = iter(tqdm(results, total=len(samples), unit="image", disable=None, leave=False))
    for result, evaluation in zip(results, sample_evaluations, strict=True):
        if isinstance(result, str):
            errors.append(result)
            continue
        evaluation.summary.add(result[0])
        evaluation.per_image.append(result[0].values)
        evaluation.resized_count += result[1]
    raise_validation_errors(list(dict.fromkeys(errors)))
