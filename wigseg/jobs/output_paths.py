"""Expands a command's inputs to files, and assigns each its output path."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from wigseg.datasets.samples import filter_images, list_files, match_directories
from wigseg.errors import WigsegError
from wigseg.io.provenance import read_provenance
from wigseg.io.video.animation import is_animation
from wigseg.jobs.video_paths import VIDEO_SUFFIXES, is_video

STREAM = Path("-")  # Standard input or output.


class Job(NamedTuple):
    source: Path
    target: Path
    mask: Path | None = None  # An input mask to refine.


class JobPlan(NamedTuple):
    jobs: list[Job]
    errors: list[str]  # One for each input that gets no job.
    warnings: list[str]  # About ignored files.


def _normalize_path(path: Path) -> str:
    """Equal for paths that are the same file on some file system."""
    return unicodedata.normalize("NFC", str(path.resolve())).casefold()


def _list_candidate_names(source: Path, root: Path, suffix: str) -> list[Path]:
    """The four relative output paths for `source` under `root`, from the shortest to the most specific."""
    if is_video(source) and suffix not in VIDEO_SUFFIXES:  # Its frames get a directory.
        return [
            name.with_suffix("") / f"%06d{suffix}" for name in _list_candidate_names(source, root, ".mp4")
        ]
    relative_path, root_name = source.relative_to(root), root.absolute().name.strip(".")
    short_name = relative_path.with_suffix(suffix)
    long_name = relative_path.with_name(relative_path.name + suffix)
    return [short_name, long_name, root_name / short_name, root_name / long_name]


def _is_derived(path: Path) -> bool:
    """Whether wigseg made this file from another input. A generated scene is an input itself."""
    provenance = read_provenance(path)
    return provenance is not None and provenance.kind != "scene"


def _list_inputs(
    directory: Path, output_directory: Path, is_video_run: bool, warnings: list[str]
) -> list[Path]:
    """The images or the videos in `directory`. Earlier results count only if there is nothing else."""
    files = list_files(directory)
    if is_video_run:
        inputs = [path for path in files if is_video(path) or is_animation(path)]
    else:
        inputs = filter_images(files)
    ignored_by_suffix: dict[str, list[Path]] = {}
    for path in sorted(set(files) - set(inputs)):
        ignored_by_suffix.setdefault(path.suffix.lower(), []).append(path)
    for first, *others in ignored_by_suffix.values():
        warnings.append(f"{first}: is ignored" + (f", like {len(others)} more of its type" if others else ""))
    originals = [path for path in inputs if not _is_derived(path)]
    return originals or [
        path for path in inputs if not path.resolve().is_relative_to(output_directory.resolve())
    ]


def _reject_input_overwrites(jobs: Sequence[Job], errors: list[str]) -> list[Job]:
    """`jobs` without those whose target is an input. Appends an error for each of those."""
    inputs = {
        _normalize_path(path) for job in jobs for path in (job.source, job.mask) if path and path != STREAM
    }
    rejected = {job for job in jobs if job.target != STREAM and _normalize_path(job.target) in inputs}
    errors += [
        f"{job.source}: its result would replace the input {job.target}. Choose another output."
        for job in sorted(rejected)
    ]
    return [job for job in jobs if job not in rejected]


def _assign_masks(
    jobs: Sequence[Job], inputs: Sequence[Path], mask: Path | None, errors: list[str]
) -> list[Job]:
    """`mask` is one image's mask file, or a directory whose masks are named as in a dataset."""
    if mask is None:
        return list(jobs)
    if not mask.is_dir():
        if len(jobs) > 1:
            raise WigsegError(
                f"--mask {mask} is one file, for {len(jobs)} inputs. Name a directory of masks."
            )
        return [job._replace(mask=mask) for job in jobs]
    mask_by_image = {
        sample.image.absolute(): sample.mask
        for directory in {path if path.is_dir() else path.parent for path in inputs}
        for sample in match_directories(directory, mask).samples
    }
    jobs = [job._replace(mask=mask_by_image.get(job.source.absolute())) for job in jobs]
    errors += [f"{job.source}: has no mask in {mask}" for job in jobs if job.mask is None]
    return [job for job in jobs if job.mask]


def plan_output(inputs: Sequence[Path], target: Path, mask: Path | None = None) -> JobPlan:
    """The plan for one input, whose result is the file `target`."""
    if len(inputs) > 1 or (inputs[0] != STREAM and inputs[0].is_dir()):
        raise WigsegError(
            f"-o {target} takes the result of one image or video. For several, name a directory."
        )
    if inputs[0] != STREAM and not inputs[0].exists():
        raise WigsegError(f"{inputs[0]}: no such file or directory")
    errors: list[str] = []
    jobs = _assign_masks([Job(inputs[0], target)], inputs, mask, errors)
    return JobPlan(_reject_input_overwrites(jobs, errors), errors, [])


def plan_outputs(
    inputs: Sequence[Path], output_directory: Path, suffix: str = ".png", mask: Path | None = None
) -> JobPlan:
    """The plan for files and directories. Each result gets a unique path in `output_directory`.

    Args:
        suffix: Of the results. With a video suffix, a directory expands to its videos instead of its images.
    """
    candidate_names: dict[Path, list[Path]] = {}
    errors: list[str] = []
    warnings: list[str] = []
    is_video_run = suffix in VIDEO_SUFFIXES
    for path in inputs:
        if path.is_dir():
            if not (sources := _list_inputs(path, output_directory, is_video_run, warnings)):
                errors.append(f"{path}: contains no {'videos' if is_video_run else 'images'}")
            new_names = {source.absolute(): _list_candidate_names(source, path, suffix) for source in sources}
            candidate_names = new_names | candidate_names
        elif path.exists():
            candidate_names.setdefault(path.absolute(), _list_candidate_names(path, path.parent, suffix))
        else:
            errors.append(f"{path}: no such file or directory")

    targets: dict[Path, Path] = {}
    used_keys: set[str] = set()
    for index in range(4):
        candidates = {
            source: output_directory / names[index]
            for source, names in candidate_names.items()
            if source not in targets
        }
        keys = {source: _normalize_path(target) for source, target in candidates.items()}
        unique_keys = {key for key, count in Counter(keys.values()).items() if count == 1} - used_keys
        targets |= {source: target for source, target in candidates.items() if keys[source] in unique_keys}
        used_keys |= unique_keys
    errors += [
        f"{source}: its output path collides with another input's. Process it in a separate run."
        for source in sorted(candidate_names.keys() - targets)
    ]
    jobs = _assign_masks([Job(*item) for item in sorted(targets.items())], inputs, mask, errors)
    return JobPlan(_reject_input_overwrites(jobs, errors), errors, warnings)
