"""`wigseg train`."""

import argparse

from wigseg.cli.arguments import add_run_arguments, load_run_config, reject_flags
from wigseg.cli.startup import freeze_imported_objects
from wigseg.config_files import describe_configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, describe_configs()
    add_run_arguments(parser)
    parser.add_argument(
        "--resume", action="store_true", help="resume from the latest checkpoint in --work-dir"
    )
    parser.add_argument("--amp", action="store_true", help="train in mixed precision")


def run_command(arguments: argparse.Namespace) -> None:
    with freeze_imported_objects():
        from wigseg.engine.training import run_training

    config = load_run_config(arguments)
    if config.model["type"] == "Gipcol":
        from wigseg.selection.commands import train_vocabulary

        reject_flags(arguments, ("resume", "amp"), "Gipcol")
        train_vocabulary(config)
    else:
        run_training(config, arguments.resume, arguments.amp)
