"""Arguments that several commands share, and the objects that are built from them."""

import argparse
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from wigseg.checkpoints.model_names import INCLUDED_MODELS
from wigseg.cli.startup import defer_unused_imports, freeze_imported_objects
from wigseg.errors import WigsegError

if TYPE_CHECKING:
    from wigseg.predictor import Predictor


class _LazyDictAction(argparse.Action):
    """mmengine's `DictAction`, imported only when the flag is used."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        from mmengine.config import DictAction

        if invalid_values := [value for value in values if "=" not in value]:
            parser.error(f"{option_string} expects KEY=VALUE, not {invalid_values[0]!r}")
        DictAction(self.option_strings, self.dest)(parser, namespace, values, option_string)


def parse_positive_int(text: str) -> int:
    with suppress(ValueError):
        if int(text) >= 1:
            return int(text)
    raise argparse.ArgumentTypeError(f"expects a positive integer, not {text!r}")


def parse_size(text: str) -> tuple[int, int]:
    """Parse 'WxH' into (height, width)."""
    try:
        width, height = map(parse_positive_int, text.lower().split("x"))
    except ValueError, argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expects WxH in pixels, not {text!r}") from None
    return height, width


def make_coordinate_parser(metavar: str) -> Callable[[str], tuple[float, ...]]:
    """Return a parser for as many comma-separated numbers as `metavar`, such as 'X,Y', has names."""

    def parse_coordinates(text: str) -> tuple[float, ...]:
        try:
            return tuple(float(value) for value, _ in zip(text.split(","), metavar.split(","), strict=True))
        except ValueError:
            raise argparse.ArgumentTypeError(f"expects {metavar} in pixels, not {text!r}") from None

    return parse_coordinates


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """`main` imports these modules before it runs the command."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers custom components; repeatable",
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="such as cpu or cuda:1; for an ONNX file, any execution provider (default: a GPU if available)",
    )


def add_overwrite_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="also replace wigseg's unmodified results of other inputs; other files are never replaced",
    )


def add_cfg_options_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action=_LazyDictAction,
        default={},
        metavar="KEY=VALUE",
        help="override config values, such as crop_size=256 train_cfg.max_epochs=5",
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config file, or the name of an included config")
    parser.add_argument("--data", metavar="DIR", help="the dataset's root directory (default: data)")
    parser.add_argument(
        "--work-dir", metavar="DIR", help="the directory for logs and checkpoints (default: work_dirs/CONFIG)"
    )
    add_cfg_options_argument(parser)
    add_import_argument(parser)
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    parser.add_argument("--local-rank", "--local_rank", type=int, default=0, help=argparse.SUPPRESS)


def load_run_config(arguments: argparse.Namespace) -> Any:
    from wigseg.engine.config.loading import load_config

    os.environ.setdefault("LOCAL_RANK", str(arguments.local_rank))
    return load_config(
        arguments.config, arguments.cfg_options, arguments.data, arguments.work_dir, arguments.launcher
    )


def reject_flags(arguments: argparse.Namespace, names: Iterable[str], model_type: str) -> None:
    """Raise if one of the flags `names`, which `model_type` does not support, is set."""
    for name in names:
        value = getattr(arguments, name)
        if value or (name == "second_look" and value is False):  # False is --no-second-look.
            raise WigsegError(f"--{name.replace('_', '-')} does not apply to model.type={model_type!r}")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--model",
        choices=list(INCLUDED_MODELS),
        help="small and lite are faster and less accurate than the default; lite needs no download",
    )
    group.add_argument("--checkpoint", metavar="FILE", help="a checkpoint from `wigseg train` or `export`")
    parser.add_argument(
        "--encoder-dir", metavar="DIR", help="load pretrained networks from DIR instead of the hub"
    )
    add_import_argument(parser)


def add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dense", action="store_true", help="refine every tile, including those where the mask is confident"
    )
    parser.add_argument(
        "--second-look",
        action=argparse.BooleanOptionalAction,
        help="run a zoom-in pass on each object, as the default model does",
    )
    parser.add_argument(
        "--precision",
        choices=["auto", "bfloat16", "float32"],
        help="auto selects bfloat16 if the device supports it",
    )


def get_inference_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the `test_cfg` values that the flags set."""
    overrides = {
        "dense": arguments.dense or None,
        "second_look": arguments.second_look,
        "precision": arguments.precision,
    }
    return {name: value for name, value in overrides.items() if value is not None}


def build_predictor(arguments: argparse.Namespace) -> Predictor:
    with freeze_imported_objects(), defer_unused_imports():
        from wigseg.predictor import Predictor
        from wigseg.runtime.loading import import_backend

        import_backend(arguments.checkpoint)

    return Predictor(
        arguments.checkpoint,
        arguments.device,
        arguments.encoder_dir,
        model=arguments.model,
        vocabulary=getattr(arguments, "vocabulary", None),
        **get_inference_overrides(arguments),
    )
