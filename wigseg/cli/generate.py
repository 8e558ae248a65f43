"""`wigseg generate`."""

import argparse
from pathlib import Path

from wigseg.cli.arguments import parse_positive_int, parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new directory for images/ and masks/")
    parser.add_argument("--count", type=parse_positive_int, default=20, help="(default: 20)")
    parser.add_argument(
        "--size", type=parse_size, default="3840x2160", metavar="WxH", help="(default: 3840x2160)"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--layouts",
        metavar="DATASET",
        help="synthesize from the validation split of DATASET, such as DUTS-TR",
    )
    parser.add_argument(
        "--data", type=Path, default="data", metavar="DIR", help="that dataset's root (default: data)"
    )
    parser.add_argument("--textures", type=Path, metavar="DIR", help="images to sample textures from")
    parser.add_argument(
        "--empty", type=float, default=0.0, metavar="FRACTION", help="the fraction of images with no object"
    )


def run_command(arguments: argparse.Namespace) -> None:
    from wigseg.datasets.layouts import find_dataset
    from wigseg.datasets.split import split_samples
    from wigseg.datasets.synthetic.generate import generate_dataset
    from wigseg.datasets.synthetic.textures import TextureSampler
    from wigseg.datasets.validation import list_validated_samples

    layouts = []
    if arguments.layouts:
        layouts = split_samples(list_validated_samples(find_dataset(arguments.data, arguments.layouts)))[
            "val"
        ]
    textures = TextureSampler(arguments.textures)
    generate_dataset(
        arguments.directory,
        arguments.count,
        arguments.size,
        arguments.seed,
        layouts,
        textures,
        arguments.empty,
    )
