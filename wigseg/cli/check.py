"""`wigseg check`."""

import argparse
from pathlib import Path

from wigseg.errors import WigsegError, escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="a dataset, or a directory to search for datasets"
    )


def run_command(arguments: argparse.Namespace) -> int:
    from wigseg.datasets.layouts import list_datasets_recursively
    from wigseg.datasets.validation import validate_dataset

    datasets = list_datasets_recursively(arguments.directory)
    if not datasets:
        raise WigsegError(
            f"{arguments.directory}: contains no dataset. Expected images/x.jpg and masks/x.png in it."
        )
    error_count = 0
    for dataset in datasets:
        report = validate_dataset(dataset, decode=True)
        error_count += len(report.errors)
        summary = (
            f"{dataset.images} and {dataset.masks.name}: "
            f"{len(report.samples)} samples, {len(report.errors)} errors; "
            f"{report.empty_mask_count} masks are empty, and "
            f"{report.rotated_mask_count} are rotated with their image; "
            f"{report.transparent_image_count} images have transparency"
        )
        print("\n".join(map(escape_control_characters, [*report.errors, summary])))
    return int(error_count > 0)
