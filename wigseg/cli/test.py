"""`wigseg test`."""

import argparse
from typing import Any

from wigseg.cli.arguments import (
    add_inference_arguments,
    add_overwrite_argument,
    add_run_arguments,
    get_inference_overrides,
    load_run_config,
    reject_flags,
)
from wigseg.cli.evaluate import add_metric_arguments
from wigseg.cli.startup import freeze_imported_objects
from wigseg.errors import WigsegError
from wigseg.io.provenance import Provenance, hash_values
from wigseg.io.results import check_output_path, write_json_result

# The flags that apply to saliency models only.
SALIENCY_FLAGS = ("sets", "dense", "weighted_f", "hce", "matting", "tta_scales")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("checkpoint", help="a file, or the URL of an included model, such as wigseg://lite")
    parser.add_argument("--sets", nargs="+", metavar="NAME", help="the test sets, such as UHRSD-TE ECSSD")
    parser.add_argument("--out", metavar="DIR", help="save the masks as DIR/SET/NAME.png")
    parser.add_argument("--json", metavar="FILE", help="save the scores and the inference settings")
    add_metric_arguments(parser)
    parser.add_argument(
        "--show-dir", metavar="DIR", help="save visualizations: image, ground truth, prediction, errors"
    )
    parser.add_argument("--show", action="store_true", help="show the visualizations in a window")
    parser.add_argument(
        "--wait-time", type=float, default=2, metavar="SECONDS", help="the display time of each"
    )
    parser.add_argument(
        "--tta", action="store_true", help="average with the prediction for the flipped image"
    )
    parser.add_argument(
        "--tta-scales",
        nargs="+",
        type=float,
        metavar="SCALE",
        help="as --tta, at each of these scales of the context branch's input, such as 0.75 1 1.25",
    )
    add_overwrite_argument(parser)
    add_inference_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    source_hash = hash_values(arguments.config, arguments.checkpoint, arguments.data, arguments.sets)
    provenance = Provenance(source_hash, "test_scores")
    if arguments.json:
        check_output_path(arguments.json, provenance, arguments.overwrite)
    scores = _compute_scores(arguments)
    if scores and arguments.json:
        write_json_result(arguments.json, scores, provenance, arguments.overwrite)


def _compute_scores(arguments: argparse.Namespace) -> dict[str, Any] | None:
    """Return the scores as a JSON document in the main process, and None in the others."""
    with freeze_imported_objects():
        from wigseg.engine.config.loading import is_saliency_config
        from wigseg.engine.testing import run_testing

    config = load_run_config(arguments)
    if config.model["type"] == "Gipcol":
        from wigseg.selection.commands import score_vocabulary

        reject_flags(arguments, (*SALIENCY_FLAGS, "out", "show", "show_dir", "tta"), "Gipcol")
        return score_vocabulary(config, arguments.checkpoint, arguments.precision)
    overrides = {key: value for key, value in arguments.cfg_options.items() if key.startswith("model.")}
    if is_saliency_config(config):
        _apply_saliency_flags(config, arguments)
        settings = get_inference_overrides(arguments) | ({"flip": True} if arguments.tta else {})
        if arguments.tta_scales:
            settings |= {"flip": True, "scales": arguments.tta_scales}
        overrides |= {f"model.test_cfg.{name}": value for name, value in settings.items()}
    else:
        _apply_mmseg_flags(config, arguments)
    return run_testing(config, arguments.checkpoint, overrides)


def _apply_saliency_flags(config: Any, arguments: argparse.Namespace) -> None:
    from wigseg.engine.loaders import find_saliency_datasets
    from wigseg.evaluation.scores import OPTIONAL_KEYS

    if arguments.sets:
        if not (datasets := find_saliency_datasets(config.test_dataloader)):
            raise WigsegError("--sets needs a SaliencyDataset in test_dataloader, and this config has none")
        config.test_dataloader.dataset = {**datasets[0], "sets": arguments.sets}
    evaluator = config.test_evaluator
    metric = evaluator[0] if isinstance(evaluator, list) else evaluator
    settings = {
        "output_dir": arguments.out,
        **{option: getattr(arguments, option) for option in OPTIONAL_KEYS},
        "overwrite": arguments.out and arguments.overwrite,
    }
    metric.update({name: value for name, value in settings.items() if value})
    if arguments.show or arguments.show_dir:
        names = ("show_dir", "show", "wait_time", "overwrite")
        hook_config = {name: getattr(arguments, name) for name in names}
        config.merge_from_dict({"default_hooks.pictures": {"type": "PictureHook", **hook_config}})


def _apply_mmseg_flags(config: Any, arguments: argparse.Namespace) -> None:
    """For mmseg's built-in models, the flags have the same meaning as in mmseg's tools/test.py."""
    reject_flags(arguments, (*SALIENCY_FLAGS, "second_look", "precision"), config.model["type"])
    if arguments.out:
        config.merge_from_dict({"test_evaluator.output_dir": arguments.out})
        if arguments.overwrite and config.test_evaluator["type"] == "IoUMetric":
            config.test_evaluator.update(type="GuardedIoUMetric", overwrite=True)
    if arguments.show or arguments.show_dir:
        hook_config = {"draw": True, "show": arguments.show, "wait_time": arguments.wait_time}
        config.merge_from_dict({"default_hooks.visualization": hook_config})
    if arguments.show_dir:
        config.merge_from_dict({"visualizer.save_dir": arguments.show_dir})
        for backend in config.visualizer.get("vis_backends", []):
            if backend["type"] == "LocalVisBackend":
                backend["type"] = "GuardedLocalVisBackend"
    if arguments.tta:
        config.test_dataloader.dataset.pipeline = config.tta_pipeline
        config.model = {**config.tta_model, "module": config.model}
