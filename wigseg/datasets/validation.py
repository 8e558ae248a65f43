"""Dataset validation: unmatched or unreadable files, size mismatches and inverted masks."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from os import cpu_count
from typing import NamedTuple

import numpy as np

from wigseg.datasets.layouts import DatasetDirectories
from wigseg.datasets.samples import Sample, match_directories, raise_validation_errors
from wigseg.errors import WigsegError
from wigseg.io.images import read_header, read_image
from wigseg.io.masks import MASK_THRESHOLD, infer_mask_orientation, read_mask

SAMPLED_MASK_COUNT = 32  # Masks that are decoded before a run, to detect an inverted dataset.
# Foreground ratios of a mask's border. Of DUTS-TR's 10,553 masks, five exceed 0.5 and none 0.7.
HIGH_BORDER_RATIO, FULL_BORDER_RATIO = 0.6, 0.9
_INVERTED_MESSAGE = "the border is white and the interior is black. Save the object as 255 on 0."


class ValidationReport(NamedTuple):
    samples: list[Sample]
    errors: list[str]
    rotated_mask_count: int  # Masks in their image's stored orientation, before the EXIF rotation.
    empty_mask_count: int  # Masks without an object; counted only if `decode`.
    transparent_image_count: int  # Images with transparency; counted only if `decode`.


@dataclass
class _SampleReport:
    errors: list[str] = field(default_factory=list)
    is_rotated: bool = False
    is_empty: bool = False
    is_transparent: bool = False
    border_ratio: float | None = None  # See `_compute_border_ratio`.


def _compute_border_ratio(mask: np.ndarray) -> float | None:
    """The foreground ratio of the border, or 0 if the full mask's is higher. None for a constant mask."""
    is_object = mask > MASK_THRESHOLD
    overall_ratio = np.count_nonzero(is_object) / mask.size
    border_ratio = float(
        np.concatenate([is_object[0], is_object[-1], is_object[:, 0], is_object[:, -1]]).mean()
    )
    return None if overall_ratio in (0, 1) else border_ratio if border_ratio > overall_ratio else 0


def _is_dataset_inverted(border_ratios: Sequence[float | None]) -> bool:
    """A few foreground borders may be real objects, such as picture frames; many indicate inversion."""
    ratios = np.array([border_ratio for border_ratio in border_ratios if border_ratio is not None])
    high_count, full_count = (ratios > HIGH_BORDER_RATIO).sum(), (ratios > FULL_BORDER_RATIO).sum()
    return bool(high_count > len(ratios) / 2 or full_count > max(len(ratios) / 5, 1))


def _validate_sample(sample: Sample, decode: bool) -> _SampleReport:
    report = _SampleReport()
    try:
        header = read_header(sample.image)
        report.is_rotated = infer_mask_orientation(read_header(sample.mask).shape, header, sample.mask) != 1
    except WigsegError as error:
        report.errors.append(str(error))
    if decode:
        try:
            report.is_transparent = read_image(sample.image).alpha is not None
        except WigsegError as error:
            report.errors.append(str(error))
        try:
            mask = read_mask(sample.mask)
            report.is_empty = bool(mask.max() <= MASK_THRESHOLD)
            report.border_ratio = _compute_border_ratio(mask)
        except WigsegError as error:
            report.errors.append(str(error))
    return report


def _sample_border_ratios(samples: Sequence[Sample]) -> list[float | None]:
    border_ratios = []
    for sample in samples[:: len(samples) // SAMPLED_MASK_COUNT + 1]:
        with suppress(WigsegError):  # Reported when the sample is loaded.
            border_ratios.append(_compute_border_ratio(read_mask(sample.mask)))
    return border_ratios


def validate_dataset(directories: DatasetDirectories, decode: bool) -> ValidationReport:
    """Check names, headers and a subset of the masks, which is cheap. With `decode`, decode every file."""
    matches = match_directories(*directories)
    errors = [
        *matches.duplicate_errors,
        *(f"{path}: has no mask in {directories.masks}" for path in matches.unmatched_images),
        *(f"{path}: has no image in {directories.images}" for path in matches.unmatched_masks),
    ]
    if not matches.samples and not errors:
        errors.append(f"{directories.images}: contains no images")
    with ThreadPoolExecutor(min(cpu_count() or 1, 8) if decode else 1) as pool:
        reports = list(pool.map(lambda sample: _validate_sample(sample, decode), matches.samples))
    errors += [error for report in reports for error in dict.fromkeys(report.errors)]
    ratios = [report.border_ratio for report in reports] if decode else _sample_border_ratios(matches.samples)
    if _is_dataset_inverted(ratios):
        errors.insert(0, f"{directories.masks}: many of its masks look inverted: {_INVERTED_MESSAGE}")
    errors += [
        f"{sample.mask}: looks inverted: {_INVERTED_MESSAGE}"
        for sample, report in zip(matches.samples, reports, strict=True)
        if (report.border_ratio or 0) > FULL_BORDER_RATIO
    ]
    flags = ("is_rotated", "is_empty", "is_transparent")
    counts = (sum(getattr(report, flag) for report in reports) for flag in flags)
    return ValidationReport(matches.samples, errors, *counts)


def list_validated_samples(directories: DatasetDirectories) -> list[Sample]:
    """The dataset's samples. Raises WigsegError if the cheap checks fail."""
    report = validate_dataset(directories, decode=False)
    raise_validation_errors(report.errors, "`wigseg check` lists every error in a dataset.")
    return report.samples
