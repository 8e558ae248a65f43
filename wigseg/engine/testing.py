"""Testing a checkpoint with a loaded config."""

import copy
from dataclasses import asdict
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from wigseg.checkpoints.formats import extract_inference_model, read_checkpoint, to_portable_config
from wigseg.datasets.dataset import collect_sample_hashes
from wigseg.engine.config.loading import is_saliency_config
from wigseg.engine.config.overrides import apply_overrides, translate_build_errors
from wigseg.engine.loaders import find_dataset_directories, find_saliency_datasets
from wigseg.engine.runner import SafeRunner
from wigseg.errors import WigsegError
from wigseg.evaluation.tables import build_results_document
from wigseg.models import Refiner

_TRAINING_ONLY_KEYS = ("losses", "train_cfg")


def run_testing(config: Config, checkpoint: str, overrides: dict | None = None) -> dict[str, Any] | None:
    """Return the results as a JSON document, in the main process.

    Args:
        overrides: Dotted keys such as `model.test_cfg.dense`, which override the checkpoint's settings.
    """
    config.load_from, config.resume = checkpoint, False
    with translate_build_errors(config):
        if is_saliency_config(config):
            document = _test_saliency(config, checkpoint, overrides or {})
        else:
            metric = config.test_evaluator
            if isinstance(metric, dict) and metric.get("output_dir") and metric["type"] == "IoUMetric":
                metric["type"] = "GuardedIoUMetric"
            scores = {key: float(value) for key, value in SafeRunner.from_cfg(config).test().items()}
            document = build_results_document([], checkpoint=checkpoint, scores=scores)
    return document if is_main_process() else None


def _test_saliency(config: Config, source: str, overrides: dict) -> dict[str, Any]:
    checkpoint = read_checkpoint(source)
    model_config, checkpoint["state_dict"] = extract_inference_model(checkpoint, source)
    trained_on = set(checkpoint["meta"].get("trained_on", []))
    # A copy, since the run saves its config, which should list no sample hashes.
    dataloader = copy.deepcopy(config.test_dataloader)
    notes = _exclude_training_images(dataloader, trained_on)
    _apply_checkpoint_model(config, model_config, overrides, source)

    runner = SafeRunner.from_cfg(config)
    runner._test_dataloader = dataloader
    runner.apply_checkpoint(checkpoint, source)
    refiner = Refiner(runner.unwrapped_model)
    inference = asdict(refiner.settings) | {"precision": str(refiner.dtype).removeprefix("torch.")}
    runner.logger.info(f"Inference: {refiner.describe_settings()}")
    runner.test()
    if overlap_count := len(trained_on & collect_sample_hashes(runner.test_dataloader.dataset)):
        notes.append(
            f"The model was trained on {overlap_count} of these images, so the scores are optimistic."
        )
    for note in notes:
        runner.logger.info(note)
    rows = [row for metric in runner.test_evaluator.metrics for row in getattr(metric, "rows", [])]
    return build_results_document(rows, checkpoint=source, inference=inference, notes=notes)


def _apply_checkpoint_model(config: Config, stored_model: dict, overrides: dict, source: str) -> None:
    """Replace `config.model` by the checkpoint's model config, which its weights depend on."""
    # The encoder's local directory is not stored in a checkpoint.
    configured_backbone, stored_backbone = (
        model.get("context", {}).get("backbone", {}) for model in (config.model, stored_model)
    )
    if configured_backbone.get("folder") and configured_backbone.get("name") == stored_backbone.get("name"):
        stored_backbone["folder"] = configured_backbone["folder"]
    overrides = {
        key: value for key, value in overrides.items() if key.split(".")[1] not in _TRAINING_ONLY_KEYS
    }
    original, config.model = Config({"model": config.model}), stored_model
    for target in (original, config):
        apply_overrides(target, overrides)
    configured_settings, stored_settings = (
        to_portable_config(target.model) | dict.fromkeys(_TRAINING_ONLY_KEYS) for target in (original, config)
    )
    if configured_settings != stored_settings:
        print(f"The model's settings are taken from {source}; the config has others.")


def _exclude_training_images(dataloader: dict, trained_on: set[str]) -> list[str]:
    """Where `DIR` serves as both `DIR/train` and `DIR/test`, exclude the training images. Return notes."""
    notes = []
    for dataset in find_saliency_datasets(dataloader):
        directories = find_dataset_directories(dataset).get("test")
        if not directories or "split" in dataset or directories != _find_training_directories(dataset):
            continue
        if trained_on:
            dataset["leave_out"] = sorted(trained_on)
            subset = "the images that the model was not trained on are"
        else:
            dataset["split"], subset = "val", "its validation split is"
        notes.append(
            f"{dataset['data_root']} has no test directory, so only {subset} scored. "
            "For all images, add --cfg-options test_dataloader.dataset.split=all."
        )
    return notes


def _find_training_directories(dataset: dict) -> Any:
    try:
        return find_dataset_directories({**dataset, "sets": "train"})["train"]
    except WigsegError:
        return None
