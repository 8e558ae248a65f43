"""A batch's report as CSV, JSON or an HTML contact sheet, with the worst results first."""

import json
import os
from base64 import b64encode
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from html import escape
from io import BytesIO
from pathlib import Path
from string import Template
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from PIL import Image

from wigseg.errors import WigsegError, escape_control_characters, is_out_of_memory
from wigseg.evaluation.tables import format_csv
from wigseg.io.color import convert_color_profile
from wigseg.io.images import join_alpha, read_image
from wigseg.io.provenance import Provenance, hash_values
from wigseg.io.results import check_output_path, write_verbatim_result
from wigseg.jobs.job_results import JobResult, summarize_results
from wigseg.jobs.output_paths import STREAM
from wigseg.jobs.video_paths import is_video

REPORT_VERSION = 1
REPORT_SUFFIXES = (".csv", ".json", ".html", ".htm")
THUMBNAIL_SIZE, THUMBNAIL_QUALITY = 400, 75
THREAD_COUNT = 4  # As many decoded images as a batch keeps in memory.


class _Row(NamedTuple):
    image: str
    confidence: float | None
    flag: str
    status: str
    output: str
    message: str


def _format_path(path: Path) -> str:
    """Relative to the working directory, if `path` is in it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _to_row(result: JobResult) -> _Row:
    job = result.job
    image, output = map(_format_path, (job.source, job.target)) if job else ("", "")
    message = result.message.removeprefix(f"{job.source}: ") if job else result.message
    output = "" if result.status == "failed" else output
    return _Row(image, result.confidence, result.flag, result.status, output, message)


def _compute_sort_key(result: JobResult) -> tuple:
    """Failures, then rising confidence, then the results that have none."""
    return result.status != "failed", result.confidence is None, result.confidence, _to_row(result)


def _format_thumbnail(path: Path, label: str) -> str:
    """An HTML image with its data inline, or a placeholder if `path` is not a readable image file."""
    placeholder = '<span class="missing"></span>'
    if path == STREAM or is_video(path) or not path.is_file():  # A pipe cannot be read again.
        return placeholder
    try:
        image = read_image(path)
    except Exception as error:  # The batch has reported these.
        if isinstance(error, WigsegError) or is_out_of_memory(error):
            return placeholder
        raise
    thumbnail, encoded = Image.fromarray(join_alpha(image.rgb, image.alpha)), BytesIO()
    thumbnail.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    pixels = np.array(thumbnail)
    pixels[..., :3] = convert_color_profile(pixels[..., :3].copy(), image.profile)
    Image.fromarray(pixels).save(encoded, "webp", quality=THUMBNAIL_QUALITY, method=1)
    return f'<img alt="{label}" src="data:image/webp;base64,{b64encode(encoded.getvalue()).decode()}">'


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))


class Report:
    """The report at `path`, of a batch from `inputs` to `output`. Construction checks the path."""

    def __init__(self, path: Path, inputs: Sequence[Path], output: Path, overwrite: bool = False) -> None:
        if path.suffix.lower() not in REPORT_SUFFIXES:
            raise WigsegError(f"{path}: a report must be a .csv, .json or .html file")
        self._path, self._output, self._overwrite = path, output, overwrite
        paths = [*sorted(str(x.resolve()) for x in inputs), str(output.resolve())]
        self._provenance = Provenance(hash_values(paths), "report")
        check_output_path(path, self._provenance, overwrite)

    def write_results(self, results: Sequence[JobResult]) -> None:
        results, suffix = sorted(results, key=_compute_sort_key), self._path.suffix.lower()
        if suffix == ".csv":
            content = format_csv([_Row._fields, *map(_to_row, results)])
        elif suffix == ".json":
            rows = [_to_row(result)._asdict() for result in results]
            content = json.dumps({"format_version": REPORT_VERSION, "results": rows}, indent=2) + "\n"
        else:
            content = self._format_contact_sheet(results)
        write_verbatim_result(self._path, content, self._provenance, self._overwrite)

    def _format_contact_sheet(self, results: Sequence[JobResult]) -> str:
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            figures = "\n".join(pool.map(self._format_figure, results))
        # Jinja is not among the requirements of prediction with an ONNX file.
        template = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
        summary = summarize_results(results, str(self._output))
        return template.substitute(summary=_escape_text(summary), figures=figures)

    def _format_figure(self, result: JobResult) -> str:
        row, job = _to_row(result), result.job
        thumbnails = _format_thumbnail(job.source, "Input") if job else ""
        if job and result.status != "failed" and job.target.is_file():
            relative_path = os.path.relpath(job.target.resolve(), self._path.resolve().parent)
            link = quote(os.fsencode(Path(relative_path).as_posix()))
            thumbnails += f'<a href="{link}">{_format_thumbnail(job.target, "Result")}</a>'
        label = "failed" if result.status == "failed" else result.flag
        score = "" if row.confidence is None else f"{row.confidence:.2f}"
        note = row.message or ("Skipped: the result exists." if result.status == "skipped" else "")
        return (
            f'<figure class="{label}"><div>{thumbnails}</div><figcaption><b>{score} {label}</b> '
            f"<bdi>{_escape_text(row.image)}</bdi><small>{_escape_text(note)}</small>"
            "</figcaption></figure>"
        )
