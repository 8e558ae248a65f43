"""Batch prediction, with concurrent reading and writing."""

import json
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from wigseg.errors import ResultConflictError, WigsegError, is_out_of_memory, require_package
from wigseg.io.decoders import open_image
from wigseg.io.files import remove_partial_files
from wigseg.io.images import DecodedImage, decode_image, get_header
from wigseg.io.masks import MASK_THRESHOLD, read_mask, read_oriented_input_mask
from wigseg.io.provenance import Provenance, compute_hash, hash_values, read_provenance
from wigseg.io.results import check_output_path, is_absent_or_empty, write_result
from wigseg.jobs.job_results import JobResult
from wigseg.jobs.output_paths import STREAM, Job
from wigseg.jobs.video_paths import format_frame_path, is_video_conversion, resolve_output_type
from wigseg.rendering.confidence import estimate_confidence
from wigseg.rendering.options import RenderOptions
from wigseg.rendering.render import render_image
from wigseg.runtime.image_segmenter import ModelInput
from wigseg.runtime.pipeline import run_pipeline
from wigseg.selection import Prompt
from wigseg.selection.provider import ModelProvider
from wigseg.tracking.keyframe_segmenter import KeyframeSegmenter


class _JobInput(NamedTuple):
    image: DecodedImage
    mask: np.ndarray | None
    provenance: Provenance


class _Task(NamedTuple):
    job: Job
    job_input: _JobInput | JobResult  # A skipped job has its result already.
    model_input: ModelInput | None = None  # Of a job that can share a batch.


def _to_failed_result(job: Job, error: Exception) -> JobResult:
    """The result for an `error` that one input can cause. Any other is raised again."""
    if isinstance(error, ResultConflictError):
        return JobResult(job, "failed", f"{error} --overwrite would replace it.")
    if isinstance(error, WigsegError):
        starts_with_path = str(error).startswith(tuple(str(path) for path in job if path))
        return JobResult(job, "failed", str(error) if starts_with_path else f"{job.source}: {error}")
    if is_out_of_memory(error):
        return JobResult(job, "failed", f"{job.source}: not enough memory")
    raise error


def _wait_for_result(job: Job, future: Future[JobResult]) -> JobResult:
    try:
        return future.result()
    except Exception as error:
        return _to_failed_result(job, error)


@dataclass
class Batch:
    """Runs jobs that share their models, render options and prompt.

    Args:
        describe: Write the vocabulary's most probable pair next to each result, as JSON.
        skip_existing: Skip a job whose result exists, with the same source and settings hash.
        overwrite: Also replace a result of another input, format, prompt or background.
        stream: Receives the result whose target is `-`.
    """

    models: ModelProvider
    options: RenderOptions
    prompt: Prompt = field(default_factory=Prompt)
    describe: bool = False
    skip_existing: bool = False
    overwrite: bool = False
    stream: BinaryIO | None = None

    def __post_init__(self) -> None:
        if self.prompt or self.describe:
            self.models.selector.load_networks(self.prompt, self.describe)
        self._settings_key = (
            f"{self.models.compute_hash()} {self.options.compute_hash()} {self.prompt} {self.describe}"
        )
        self._variant_options = self.options.describe_variant()

    def run(self, jobs: Sequence[Job]) -> Iterator[JobResult]:
        """Yield one result for each job."""
        for directory in {job.target.parent for job in jobs if job.target != STREAM}:
            remove_partial_files(directory)
        video_jobs = {job for job in jobs if is_video_conversion(job.source, job.target)}
        yield from self._run_image_jobs([job for job in jobs if job not in video_jobs])
        for job in (job for job in jobs if job in video_jobs):
            try:
                yield self.convert_video(job)
            except Exception as error:
                yield _to_failed_result(job, error)

    def convert_video(self, job: Job) -> JobResult:
        """Raises the errors that `run` reports as failed results."""
        require_package("av", "Video")
        from wigseg.jobs.video_conversion import convert_video  # An image job does not import PyAV.

        is_frame_sequence = resolve_output_type(job.source, job.target, self.options) is None
        provenance = self.build_provenance(job, job.source)
        if is_frame_sequence:  # Never skipped: the first frame can exist without the last.
            check_output_path(format_frame_path(job.target, 1), provenance, self.overwrite)
        elif skipped := self._check_existing_result(job, provenance):
            return skipped
        tracker = KeyframeSegmenter(self.models, self.prompt, read_mask(job.mask) if job.mask else None)
        run_matting_network = self.models.backend.run_matting_network
        convert_video(
            job.source,
            job.target,
            tracker.track_frames,
            run_matting_network,
            self.options,
            provenance,
            self.overwrite,
        )
        warning = tracker.get_warning()
        return JobResult(job, "written", f"{job.source}: {warning}" if warning else "")

    def build_provenance(self, job: Job, source: Path | bytes) -> Provenance:
        mask_hash = compute_hash(job.mask) if job.mask else ""
        settings_hash = compute_hash((self._settings_key + mask_hash).encode(errors="replace"))
        variant_values = self.prompt, mask_hash, *self._variant_options
        variant = hash_values(*variant_values) if any(variant_values) else ""
        return Provenance(compute_hash(source), self.options.format, settings_hash, variant)

    def _check_existing_result(self, job: Job, provenance: Provenance) -> JobResult | None:
        """A 'skipped' result, or None if the target is to be written. Raises if it may not be replaced."""
        target = job.target
        if self.skip_existing and not is_absent_or_empty(target):
            existing = read_provenance(target)
            if existing is None:
                return JobResult(
                    job, "skipped", f"{target}: is not an unchanged result of wigseg, and is kept"
                )
            if (existing.source, existing.recipe) == (provenance.source, provenance.recipe):
                return JobResult(job, "skipped", confidence=existing.confidence)
        check_output_path(target, provenance, self.overwrite)
        return None

    def _run_image_jobs(self, jobs: Sequence[Job]) -> Iterator[JobResult]:
        futures = run_pipeline(
            jobs, self._read_task, self._predict_tasks, self._write_task, self.models.segmenter
        )
        with closing(futures):
            yield from map(_wait_for_result, jobs, futures)

    def _read_task(self, job: Job) -> _Task:
        job_input = self._read_input(job)
        if isinstance(job_input, JobResult) or self.prompt or self.describe or job.mask:
            return _Task(job, job_input)
        return _Task(job, job_input, self.models.segmenter.prepare_input(job_input.image))

    def _predict_tasks(self, tasks: list[_Task]) -> list[tuple]:
        """The arguments of `_write_output` that the model computes. A skipped job has none."""
        inputs = [task.model_input for task in tasks if task.model_input]
        masks = iter(self.models.segmenter.predict_masks(inputs) if inputs else ())
        predictions: list[tuple] = []
        for _, job_input, model_input in tasks:
            if isinstance(job_input, JobResult):
                predictions.append(())
            else:
                predictions.append((next(masks), None) if model_input else self._predict_mask(job_input))
        return predictions

    def _write_task(self, task: _Task, prediction: tuple) -> JobResult:
        job, job_input, _ = task
        return (
            job_input if isinstance(job_input, JobResult) else self._write_output(job, job_input, *prediction)
        )

    def _read_input(self, job: Job) -> _JobInput | JobResult:
        try:  # Read once, because the source may be a pipe.
            content = sys.stdin.buffer.read() if job.source == STREAM else job.source.read_bytes()
        except OSError as error:
            raise WigsegError(f"{job.source}: cannot be read: {error.strerror}") from error
        provenance = self.build_provenance(job, content)
        if job.target != STREAM and (skipped := self._check_existing_result(job, provenance)):
            return skipped
        with open_image(content, str(job.source)) as handle:
            image = decode_image(handle)
        mask = read_oriented_input_mask(job.mask, get_header(handle)) if job.mask else None
        return _JobInput(image, mask, provenance)

    def _predict_mask(self, job_input: _JobInput) -> tuple[np.ndarray, dict[str, Any] | None]:
        """The mask, and with `describe` its JSON description."""
        selection = self.models.selector.open(job_input.image) if self.prompt or self.describe else None
        if selection and self.prompt:
            mask = selection.mask(self.prompt)
        elif job_input.mask is None:
            mask = self.models.segmenter(job_input.image)
        else:
            mask = self.models.segmenter.refine_mask(job_input.image, job_input.mask)
        if not (selection and self.describe):
            return mask, None
        attribute, name, probability = selection.describe(mask) or (None, None, None)
        return mask, {"format_version": 1, "attribute": attribute, "object": name, "probability": probability}

    def _write_output(
        self, job: Job, job_input: _JobInput, mask: np.ndarray, description: dict[str, Any] | None
    ) -> JobResult:
        rendered = render_image(job_input.image, mask, self.options, self.models.backend.run_matting_network)
        content = rendered.encode(self.options.file_type, self.options.quality)
        confidence, warning = estimate_confidence(mask), rendered.warning
        if description:  # Written first, so that an existing image implies a complete job.
            provenance = job_input.provenance._replace(kind="description")
            write_result(
                job.target.with_suffix(".json"), json.dumps(description).encode(), provenance, self.overwrite
            )
        if job.target == STREAM:
            assert self.stream is not None
            self.stream.write(content)
            self.stream.flush()
        else:
            write_result(
                job.target, content, job_input.provenance._replace(confidence=confidence), self.overwrite
            )
        if mask.max() <= MASK_THRESHOLD:
            warning = self.prompt.get_empty_mask_warning(mask) or "no object was found"
        return JobResult(job, "written", f"{job.source}: {warning}" if warning else "", confidence)
