"""`wigseg export`."""

import argparse
from importlib import import_module
from pathlib import Path

from wigseg.checkpoints.model_names import is_onnx_file, resolve_checkpoint
from wigseg.cli.arguments import add_model_arguments, add_overwrite_argument
from wigseg.cli.startup import freeze_imported_objects
from wigseg.errors import WigsegError, require_package


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the output path: .onnx or .safetensors")
    parser.add_argument(
        "--precision",
        choices=["float32", "float16", "int8"],
        help="of an ONNX file's context branch, which is most of its size (default: float32)",
    )
    add_overwrite_argument(parser)
    add_model_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    if arguments.file.suffix not in (".onnx", ".safetensors"):
        raise WigsegError(f"{arguments.file}: must end in .onnx or .safetensors")
    if is_onnx_file(arguments.checkpoint):
        raise WigsegError(
            f"{arguments.checkpoint}: an ONNX file cannot be exported again. Use its checkpoint."
        )
    checkpoint = resolve_checkpoint(arguments.model, arguments.checkpoint)
    if is_onnx_file(arguments.file):
        for name in ("onnx", "onnxruntime"):
            require_package(name, "ONNX export")
        with freeze_imported_objects():
            from wigseg.export.onnx_export import export_onnx
            from wigseg.runtime.zoo import load_model

        model = load_model(checkpoint, arguments.encoder_dir)
        export_onnx(model, arguments.file, arguments.precision or "float32", arguments.overwrite)
    elif arguments.precision:
        raise WigsegError("--precision applies only to an .onnx file")
    else:
        import_module("wigseg.models")  # Registers the types that the checkpoint names.
        from wigseg.checkpoints.formats import write_weights

        write_weights(checkpoint, arguments.file, arguments.overwrite)
    print(f"Wrote {arguments.file}")
