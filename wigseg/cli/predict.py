"""`wigseg predict`."""

import argparse
import os
import sys
import threading
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from wigseg.cli.arguments import (
    add_device_argument,
    add_inference_arguments,
    add_model_arguments,
    add_overwrite_argument,
    build_predictor,
)
from wigseg.cli.prompt_arguments import add_prompt_arguments, build_prompt
from wigseg.errors import WigsegError, escape_control_characters

if TYPE_CHECKING:
    from wigseg.jobs.output_paths import JobPlan
    from wigseg.rendering.options import RenderOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="images, videos, directories, or - for standard input",
    )
    group = parser.add_argument_group("output")
    group.add_argument(
        "-o", "--out", metavar="PATH", help="a directory, a file, or - for standard output (default: masks)"
    )
    group.add_argument("--format", choices=["mask", "alpha", "cutout", "overlay"], help="(default: mask)")
    group.add_argument(
        "--type", help="png, webp, jpeg, tiff, webm, mov or mp4 (default: the extension of -o, or png)"
    )
    group.add_argument(
        "--quality", type=int, default=95, metavar="N", help="JPEG and WebP quality (default: 95)"
    )
    group.add_argument(
        "--background",
        metavar="BACKGROUND",
        help="composite onto a color such as white, an image file, or blur",
    )
    group.add_argument(
        "--crop",
        nargs="?",
        const=True,
        metavar="MARGIN",
        help="crop to the object, with a margin such as 20 or 5%%",
    )
    group.add_argument(
        "--size",
        metavar="WxH",
        help="scale and center the object on this canvas, within --crop's margin or 5%%",
    )
    group.add_argument(
        "--shadow",
        choices=["drop", "original"],
        help="add a contact shadow, or keep that on a plain backdrop",
    )
    group.add_argument("--keep", choices=["largest"], help="remove all other objects")
    group.add_argument(
        "--keep-metadata",
        action="store_true",
        help="copy the creator, copyright and caption; never the location",
    )
    group.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="list the results, least confident first: .csv, .json or .html",
    )
    group.add_argument("--skip-existing", action="store_true", help="resume an interrupted batch")
    add_overwrite_argument(group)
    parser.add_argument(
        "--mask", type=Path, metavar="FILE", help="a coarse mask to refine, or a directory of them"
    )
    add_device_argument(parser)
    add_model_arguments(parser)
    add_inference_arguments(parser)
    add_prompt_arguments(parser)


def _get_output_extension(output: str) -> str | None:
    """Return the extension of the `-o` value `output`, or None if it is a directory."""
    from wigseg.datasets.samples import UNREADABLE_SUFFIXES
    from wigseg.io.decoders import IMAGE_SUFFIXES
    from wigseg.jobs.video_paths import VIDEO_SUFFIXES

    suffix = Path(output).suffix.lower()
    is_directory = output.endswith(("/", os.sep)) or os.path.isdir(output)
    is_media_suffix = suffix in IMAGE_SUFFIXES | UNREADABLE_SUFFIXES | VIDEO_SUFFIXES
    return suffix[1:] if is_media_suffix and not is_directory else None


def _plan_jobs(arguments: argparse.Namespace, output: str) -> tuple[RenderOptions, JobPlan]:
    from wigseg.io.video.animation import is_animation
    from wigseg.jobs.output_paths import STREAM, plan_output, plan_outputs
    from wigseg.jobs.video_paths import VIDEO_SUFFIXES, is_video_conversion, resolve_output_type
    from wigseg.rendering.options import FILE_TYPES, RenderOptions, read_background

    extension = _get_output_extension(output)
    file_types = {FILE_TYPES.get(name.lower(), name.lower()) for name in (extension, arguments.type) if name}
    if len(file_types) > 1:
        raise WigsegError(f"-o {output} and --type {arguments.type} specify different file types")
    file_type = file_types.pop() if file_types else "png"
    suffix = {"jpeg": ".jpg", "tiff": ".tif"}.get(file_type, f".{file_type}")
    options = RenderOptions(
        arguments.format or ("cutout" if arguments.background or arguments.shadow else "mask"),
        read_background(arguments.background),
        arguments.crop,
        "png" if suffix in VIDEO_SUFFIXES else file_type,
        arguments.quality,
        arguments.size,
        arguments.shadow,
        arguments.keep,
        arguments.keep_metadata,
    )
    if extension or output == "-":
        plan = plan_output(arguments.inputs, Path(output), arguments.mask)
    elif STREAM in arguments.inputs:
        raise WigsegError("Standard input has no name to derive an output path from. Use -o FILE or -o -")
    else:
        plan = plan_outputs(arguments.inputs, Path(output), suffix, arguments.mask)
    for job in plan.jobs:  # Before the model is loaded.
        if is_video_conversion(job.source, job.target):
            resolve_output_type(job.source, job.target, options)
            if arguments.describe:
                raise WigsegError(f"{job.source}: --describe supports images, not videos")
        elif suffix in VIDEO_SUFFIXES:
            raise WigsegError(f"{job.source}: is not a video, so its output cannot be {suffix}")
        elif is_animation(job.source):
            plan.warnings.append(
                f"{job.source}: only its first frame is used. To process all, write .webp or .webm."
            )
    return options, plan


def _run_batch(arguments: argparse.Namespace, output: str, stream: BinaryIO | None) -> int:
    from tqdm import tqdm

    from wigseg.jobs.job_results import JobResult, summarize_results
    from wigseg.jobs.report import Report

    tqdm.set_lock(threading.RLock())  # The default lock starts multiprocessing's resource tracker process.

    def print_message(message: str) -> None:
        tqdm.write(f"wigseg: {escape_control_characters(message)}", file=sys.stderr)

    prompt = build_prompt(arguments)
    prompt.reject_input_mask(arguments.mask)
    if arguments.describe and stream:
        raise WigsegError("--describe writes a second file, so it cannot be combined with -o -")
    options, plan = _plan_jobs(arguments, output)
    report = arguments.report and Report(
        arguments.report, arguments.inputs, Path(output), arguments.overwrite
    )
    for message in (*plan.warnings, *plan.errors):
        print_message(message)
    results, settings_summary = [JobResult(None, "failed", error) for error in plan.errors], ""
    if plan.jobs:
        predictor = build_predictor(arguments)  # Before other imports, since it imports torch faster.
        from wigseg.jobs.batch import Batch

        settings_summary = f" ({predictor.backend.describe_settings()}, {predictor.device})"
        batch = Batch(
            predictor,
            options,
            prompt,
            arguments.describe,
            arguments.skip_existing,
            arguments.overwrite,
            stream,
        )
        for result in tqdm(batch.run(plan.jobs), total=len(plan.jobs), unit="file", disable=None):
            results.append(result)
            if result.message:
                print_message(result.message)
    destination = "standard output" if stream else escape_control_characters(output)
    print(summarize_results(results, destination + settings_summary))
    if report:
        report.write_results(results)
    return int(any(result.status == "failed" for result in results))


def run_command(arguments: argparse.Namespace) -> int:
    output = arguments.out or ("-" if arguments.inputs == [Path("-")] else "masks")
    if output != "-":
        return _run_batch(arguments, output, None)
    if sys.stdout.isatty():
        raise WigsegError("Standard output is a terminal. Use -o FILE, or redirect the output.")
    stream = sys.stdout.buffer
    with redirect_stdout(sys.stderr):  # Standard output must contain only the encoded image.
        return _run_batch(arguments, output, stream)
