"""The box, point and text prompt flags of `wigseg predict`."""

import argparse
from pathlib import Path

from wigseg.checkpoints.model_names import is_onnx_file
from wigseg.cli.arguments import make_coordinate_parser
from wigseg.errors import WigsegError
from wigseg.selection.extra import require_select_extra
from wigseg.selection.prompt import Prompt


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "prompts", "These need the extra 'select'. Coordinates are pixels of the image after EXIF rotation."
    )
    for flag, metavar, description in (
        ("--box", "X0,Y0,X1,Y1", "the object's bounding box: left, top, right, bottom"),
        ("--point", "X,Y", "a foreground point; repeatable"),
        ("--exclude", "X,Y", "a background point; repeatable"),
    ):
        parse_coordinates = make_coordinate_parser(metavar)
        group.add_argument(
            flag, type=parse_coordinates, action="append", default=[], metavar=metavar, help=description
        )
    group.add_argument(
        "--phrase", action="append", default=[], metavar="TEXT", help="a text prompt, such as 'red car'"
    )
    group.add_argument(
        "--vocabulary", type=Path, metavar="FILE", help="a custom vocabulary from `wigseg train gipcol`"
    )
    group.add_argument(
        "--describe",
        action="store_true",
        help="write the vocabulary's best attribute-object pair to a file beside each result",
    )


def build_prompt(arguments: argparse.Namespace) -> Prompt:
    """Build the prompt from the flags, with the validation that needs neither an image nor a model."""
    if len(arguments.box) > 1 or len(arguments.phrase) > 1:
        raise WigsegError(
            f"Expected at most one --box and one --phrase, not {len(arguments.box)} and "
            f"{len(arguments.phrase)}. For several objects, run the command once for each."
        )
    box, phrase = (values[0] if values else None for values in (arguments.box, arguments.phrase))
    prompt = Prompt(box, arguments.point, arguments.exclude, phrase)
    if arguments.describe and not arguments.vocabulary:
        raise WigsegError("--describe needs --vocabulary FILE, which provides the labels")
    if arguments.vocabulary and not (prompt.phrase or arguments.describe):
        raise WigsegError("--vocabulary needs --phrase or --describe")
    if prompt or arguments.describe:
        require_select_extra(uses_torch=not is_onnx_file(arguments.checkpoint))
    return prompt
