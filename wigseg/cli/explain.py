"""`wigseg explain`."""

import argparse
import sys
from pathlib import Path

from wigseg.cli.arguments import (
    add_device_argument,
    add_inference_arguments,
    add_model_arguments,
    add_overwrite_argument,
    build_predictor,
    make_coordinate_parser,
    parse_positive_int,
)
from wigseg.errors import escape_control_characters

FIGURE_NAMES = ("graph", "attention", "passes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("-o", "--out", type=Path, default="figures", metavar="DIR", help="(default: figures)")
    parser.add_argument(
        "--point",
        type=make_coordinate_parser("X,Y"),
        action="append",
        metavar="X,Y",
        help="a pixel to explain, after EXIF rotation; repeatable (default: three on the object's boundary)",
    )
    parser.add_argument(
        "--pass",
        dest="pass_number",
        type=parse_positive_int,
        default=1,
        metavar="N",
        help="the pass whose graph and attention are drawn (default: 1)",
    )
    parser.add_argument(
        "--truth", type=Path, metavar="FILE", help="the ground-truth mask, to compare with the attention"
    )
    parser.add_argument(
        "--type", nargs="+", choices=["png", "pdf", "jpg"], default=["png"], help="one or more (default: png)"
    )
    add_overwrite_argument(parser)
    add_model_arguments(parser)
    add_inference_arguments(parser)
    add_device_argument(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from wigseg.io.images import read_image
    from wigseg.io.masks import read_image_and_mask
    from wigseg.io.provenance import Provenance, compute_hash, hash_values
    from wigseg.io.results import check_output_path
    from wigseg.selection import Prompt

    if arguments.truth:
        image, truth = read_image_and_mask(arguments.image, arguments.truth)
    else:
        image, truth = read_image(arguments.image), None
    Prompt(points=arguments.point).validate_bounds(image.rgb.shape)
    source_hash = compute_hash(arguments.image)
    is_default = not arguments.point and arguments.pass_number == 1
    variant = "" if is_default else hash_values(arguments.point, arguments.pass_number)
    outputs = {
        arguments.out / f"{arguments.image.stem}.{name}.{file_type}": Provenance(
            source_hash, name, variant=variant
        )
        for name in FIGURE_NAMES
        for file_type in arguments.type
    }
    for path, provenance in outputs.items():  # Before the model loads, which takes seconds.
        check_output_path(path, provenance, arguments.overwrite)

    predictor = build_predictor(arguments)
    from wigseg.explain import explain
    from wigseg.visualization.figures import write_figure

    figures, points, notes = explain(predictor, image, arguments.point, arguments.pass_number, truth)
    for note in notes:
        print(note, file=sys.stderr)
    print("Points:", *(f"{x:g},{y:g}" for x, y in points))
    for path, provenance in outputs.items():
        if provenance.kind in figures:
            write_figure(path, figures[provenance.kind], provenance, arguments.overwrite)
            print(escape_control_characters(f"Wrote {path}"))
