"""`wigseg train` and `wigseg test` for a GIPCOL config."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from wigseg.accelerate.precision import has_bfloat16
from wigseg.errors import WigsegError, escape_control_characters
from wigseg.evaluation.tables import build_results_document
from wigseg.selection.clip import Clip
from wigseg.selection.extra import require_select_extra
from wigseg.selection.features import Example, build_examples, encode_examples
from wigseg.selection.labels import AttributeObjectPair, read_labels
from wigseg.selection.pretrained import NetworkRuntime
from wigseg.selection.scores import PairScores
from wigseg.selection.training import (
    TrainingSettings,
    evaluate_vocabulary,
    fit_vocabulary,
    select_training_examples,
)
from wigseg.selection.vocabulary import Vocabulary

VOCABULARY_FILE_NAME = "vocabulary.safetensors"
CACHE_DIRECTORY_NAME = "clip_vectors"


def _read_section(section: dict, name: str, keys: Sequence[str]) -> list[Any]:
    """The values of `keys`. Raises unless the config section `name` has exactly those keys."""
    if mismatched := sorted(set(section) ^ set(keys)):
        raise WigsegError(f"{name} has the settings {', '.join(keys)}; {mismatched[0]} is missing or unknown")
    return [section[key] for key in keys]


def _read_examples(config: Config, loader_name: str) -> list[Example]:
    keys = ("data_root", "labels", "photos", "masks")
    root, *paths = map(str, _read_section(config[loader_name].dataset, f"{loader_name}.dataset", keys))
    return build_examples(read_labels(*(Path(root).expanduser() / path for path in paths)))


def _load_clip(config: Config, precision: str | None = None) -> Clip:
    if config.launcher != "none":
        raise WigsegError(f"GIPCOL runs in one process, so launcher must be 'none', not {config.launcher!r}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    is_bfloat16 = has_bfloat16(device) if precision in (None, "auto") else precision == "bfloat16"
    return Clip(NetworkRuntime(device, torch.bfloat16 if is_bfloat16 else torch.float32))


def _list_pairs(examples: Sequence[Example]) -> list[AttributeObjectPair]:
    return sorted({example.label.pair for example in examples})


def _evaluate_held_out(
    vocabulary: Vocabulary, examples: Sequence[Example], clip: Clip, config: Config
) -> PairScores | None:
    """Score and print the examples outside the training images. None unless seen and unseen pairs occur."""
    known = [example for example in examples if vocabulary.has_pair(example.label.pair)]
    if unknown_count := len(examples) - len(known):
        print(f"{unknown_count} objects are excluded: their attribute or object is not in the vocabulary.")
    training_hashes = set(vocabulary.photos)
    held_out = [example for example in known if example.image_hash not in training_hashes]
    seen_count = sum(vocabulary.seen[vocabulary.get_index(example.label.pair)] for example in held_out)
    if not 0 < seen_count < len(held_out):
        return None
    embeddings = encode_examples(clip, held_out, Path(config.work_dir, CACHE_DIRECTORY_NAME))
    scores = evaluate_vocabulary(vocabulary, _list_pairs(known), held_out, embeddings)
    print(
        f"In held-out images, {seen_count} objects of seen pairs and {len(held_out) - seen_count} of unseen:"
    )
    print("seen {:.4f}  unseen {:.4f}  harmonic mean {:.4f}  AUC {:.4f}".format(*scores))
    return scores


def train_vocabulary(config: Config) -> None:
    require_select_extra()
    if (output_path := Path(config.work_dir, VOCABULARY_FILE_NAME)).exists():
        raise WigsegError(
            f"{output_path}: is the result of an earlier run. Move it, or choose another --work-dir."
        )
    setting_names = [field.name for field in fields(TrainingSettings)]
    settings = TrainingSettings(*_read_section(config.train_cfg, "train_cfg", setting_names))
    _, graph_layers = _read_section(config.model, "model", ("type", "graph_layers"))
    if not isinstance(graph_layers, int) or graph_layers < 0:
        raise WigsegError(f"model.graph_layers must be a non-negative integer, not {graph_layers!r}")
    examples = _read_examples(config, "train_dataloader")
    training_examples = select_training_examples(examples, settings, config.randomness.seed)
    pairs, seen_count = _list_pairs(examples), len(_list_pairs(training_examples))
    if seen_count < 2:
        raise WigsegError(f"Training needs at least 2 pairs that are not held out, and there is {seen_count}")
    print(
        f"Training on {len(training_examples)} of {len(examples)} objects, "
        f"in {seen_count} of {len(pairs)} pairs."
    )
    clip = _load_clip(config)
    embeddings = encode_examples(clip, training_examples, Path(config.work_dir, CACHE_DIRECTORY_NAME))
    torch.manual_seed(config.randomness.seed)
    vocabulary = fit_vocabulary(clip, pairs, training_examples, embeddings, settings, graph_layers)
    scores = _evaluate_held_out(vocabulary, examples, clip, config)
    replace(vocabulary, bias=scores.bias if scores else 0.0).save(output_path)
    print(f"The vocabulary is in {escape_control_characters(str(output_path))}")


def score_vocabulary(config: Config, checkpoint: str, precision: str | None) -> dict[str, Any]:
    """Print the scores, and return them as a JSON document."""
    require_select_extra()
    vocabulary, examples = Vocabulary.load(checkpoint), _read_examples(config, "test_dataloader")
    clip = _load_clip(config, precision)
    vocabulary.validate_clip_hash(clip.weights_hash)
    if not (scores := _evaluate_held_out(vocabulary, examples, clip, config)):
        raise WigsegError(
            "A test needs objects of both seen and unseen pairs, in images that were not trained on. "
            "Add some, or train with higher train_cfg.held_out_photos and train_cfg.held_out_pairs."
        )
    return build_results_document([], checkpoint=checkpoint, scores=scores._asdict())
