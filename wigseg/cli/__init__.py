"""The `wigseg` command.

Each subcommand's module defines `add_arguments` and `run_command`, and defers slow imports to `run_command`.
"""

import argparse
import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from importlib.util import find_spec

from wigseg import __version__
from wigseg.errors import ResultConflictError, WigsegError, escape_control_characters, is_out_of_memory
from wigseg.user_modules import import_modules

COMMANDS = {
    "predict": "Write the mask, cut-out or overlay of each image or video.",
    "serve": "Serve cut-outs over HTTP, with a web page.",
    "train": "Train or fine-tune a model.",
    "test": "Evaluate a checkpoint on test sets, at full resolution.",
    "evaluate": "Evaluate and compare directories of predictions from any method.",
    "explain": "Visualize the model's graph, attention and intermediate masks for one image.",
    "check": "Validate a dataset and list every error.",
    "export": "Export a model as ONNX, or as compact weights for `predict`.",
    "download": "Download the pretrained networks that a model needs, for offline use.",
    "profile": "Measure the parameters, FLOPs, time and memory of each module of a model.",
    "generate": "Generate synthetic high-resolution images with exact masks.",
    "demo": "Generate a small dataset, train and test on it, and run the default model on a real image.",
}


def build_parser(requested_commands: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """Add arguments only for `requested_commands`, since importing each command's module takes time."""
    parser = argparse.ArgumentParser("wigseg", description="Salient object masks at native resolution.")
    parser.add_argument("--version", action="version", version=f"wigseg {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in requested_commands:
            module = import_module(f"wigseg.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run_command=module.run_command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0, 1 for an invalid file or setting, or 130 after Ctrl-C."""
    argv = sys.argv[1:] if argv is None else argv
    arguments = build_parser(argv[:1]).parse_args(argv)
    try:
        import_modules(getattr(arguments, "imports", []))
        return arguments.run_command(arguments) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if is_out_of_memory(error):
            message = "Not enough memory. Free some, or reduce the batch size, crop size or image size."
        elif isinstance(error, WigsegError | OSError):
            # An error from a DataLoader worker has its message at the end of a traceback.
            message = str(error).rpartition("wigseg.errors.WigsegError: ")[2].rstrip()
            if isinstance(error, ResultConflictError) and "overwrite" in arguments:
                message += " --overwrite would replace it."
        elif isinstance(error, ModuleNotFoundError) and find_spec("torch") is None:
            message = (
                f"This command needs the full installation, since {error.name} is missing. Run: pip install ."
            )
        else:
            raise
    print("wigseg:", "\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr)
    return 1
