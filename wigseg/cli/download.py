"""`wigseg download`."""

import argparse

from wigseg.checkpoints import hub
from wigseg.checkpoints.model_names import INCLUDED_MODELS
from wigseg.errors import escape_control_characters

SELECTION_NAME = "select"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        choices=[*INCLUDED_MODELS, SELECTION_NAME, *hub.REVISIONS],
        default=["default"],
        metavar="MODEL",
        help=f"an included model ({', '.join(INCLUDED_MODELS)}); {SELECTION_NAME}, for boxes, points, "
        f"phrases and vocabularies; or a backbone that training starts from ({', '.join(hub.REVISIONS)}) "
        "(default: default)",
    )
    parser.add_argument(
        "--encoder-dir",
        metavar="DIR",
        help=f"also copy the files to DIR, for use on another machine (default: ${hub.DIRECTORY_VARIABLE})",
    )


def run_command(arguments: argparse.Namespace) -> None:
    for name in dict.fromkeys(arguments.models):
        sources = list_sources(name)
        if not sources:
            print(f"{name}: needs no download")
        for source in sources:
            directory = hub.download_model(source, arguments.encoder_dir)
            print(
                f"{name}: {source.repository} is in {escape_control_characters(str(directory))}", flush=True
            )


def list_sources(name: str) -> list[hub.HubSource]:
    """Return the hub repositories that the MODEL argument `name` needs."""
    if name == SELECTION_NAME:
        return [hub.SAM, hub.DETECTOR, hub.CLIP]
    if name not in INCLUDED_MODELS:
        return [hub.get_timm_source(name)]
    from wigseg.checkpoints.formats import read_checkpoint

    model_config = read_checkpoint(INCLUDED_MODELS[name].url)["meta"]["model"]
    return [hub.get_timm_source(timm_name) for timm_name in hub.find_external_backbones(model_config)]
