"""Compare GIPCOL with its baselines, on a dataset from `python -m benchmarks.garments`."""

import argparse
import random
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from benchmarks.selection import compute_iou
from benchmarks.selection_data import create_instance
from wigseg import Predictor
from wigseg.engine.config.loading import load_config
from wigseg.io.masks import MASK_THRESHOLD, read_mask
from wigseg.selection import Prompt
from wigseg.selection.features import Example, build_examples, encode_examples
from wigseg.selection.labels import AttributeObjectPair, read_labels
from wigseg.selection.selector import Selector
from wigseg.selection.training import (
    TrainingSettings,
    evaluate_vocabulary,
    fit_vocabulary,
    select_training_examples,
)
from wigseg.selection.vocabulary import Vocabulary

PHRASE_IMAGE_COUNT = 30


def build_zero_shot_vocabulary(vocabulary: Vocabulary, selector: Selector) -> Vocabulary:
    """The zero-shot baseline: CLIP's text embeddings of 'a photo of ATTRIBUTE OBJECT' for the same pairs."""
    clip = selector.clip
    sentences = [f"a photo of {a} {o}" for a in vocabulary.attributes for o in vocabulary.objects]
    vectors = torch.cat([clip.encode_tokens(clip.embed_tokens(sentence)[None]) for sentence in sentences])
    return replace(vocabulary, vectors=vectors.cpu().numpy().reshape(vocabulary.vectors.shape))


def print_pair_scores(selector: Selector, examples: list[Example], seeds: list[int], cache: Path) -> None:
    config, clip = load_config("gipcol"), selector.clip
    schedule = TrainingSettings(**config.train_cfg)
    pairs = sorted({example.label.pair for example in examples})
    print(
        "| Seed | Prompt | Seen | Unseen | Harmonic mean | AUC |\n| --- | --- | ---: | ---: | ---: | ---: |"
    )
    for seed in seeds:
        training = select_training_examples(examples, schedule, seed)
        training_image_ids = {
            example.image_hash
            for example in select_training_examples(examples, replace(schedule, held_out_pairs=0), 0)
        }
        validation_examples = [
            example for example in examples if example.image_hash not in training_image_ids
        ]
        vectors, validation_vectors = (
            encode_examples(clip, split, cache) for split in (training, validation_examples)
        )
        vocabularies = {}
        for name, layers in (("The prefix alone", 0), ("GIPCOL", config.model.graph_layers)):
            torch.manual_seed(seed)
            vocabularies[name] = fit_vocabulary(clip, pairs, training, vectors, schedule, layers)
        for name, vocabulary in {
            "'a photo of'": build_zero_shot_vocabulary(vocabularies["GIPCOL"], selector),
            **vocabularies,
        }.items():
            scores = evaluate_vocabulary(vocabulary, pairs, validation_examples, validation_vectors)[:4]
            print(f"| {seed} | {name} | {' | '.join(f'{value:.3f}' for value in scores)} |", flush=True)


def print_phrase_scores(selector: Selector, examples: list[Example], vocabulary: Vocabulary) -> None:
    """Prompt for one garment per validation image, with its label and with a wrong color."""
    training_image_ids, scores = set(vocabulary.photos), defaultdict(list)
    examples_by_image = {
        example.image_hash: example for example in random.Random(0).sample(examples, len(examples))
    }
    labels = [
        examples_by_image[image_id].label
        for image_id in sorted(examples_by_image)
        if image_id not in training_image_ids
    ]
    for label in tqdm(labels[:PHRASE_IMAGE_COUNT], disable=None):
        ground_truth = create_instance("", read_mask(label.mask_path) > MASK_THRESHOLD)
        other_colors = [color for color in vocabulary.attributes if color != label.pair.attribute]
        wrong_label = AttributeObjectPair(
            random.Random(label.mask_path.name).choice(other_colors), label.pair.object
        )
        for name, used in (("with the vocabulary", vocabulary), ("without", None)):
            selector.vocabulary = used
            selection = selector.open(label.image_path)
            scores[f"IoU above .5, {name}"].append(
                compute_iou(selection.mask(Prompt(phrase=str(label.pair))), ground_truth) > 0.5
            )
            scores[f"Empty for a wrong color, {name}"].append(
                not selection.mask(Prompt(phrase=str(wrong_label))).any()
            )
    for name, values in scores.items():
        print(f"{name}: {np.mean(values):.3f} of {len(values)}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.vocabulary", description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cache", type=Path, metavar="DIR", help="cache CLIP's embeddings here")
    parser.add_argument("--phrases", metavar="FILE", help="instead, score --phrase with this vocabulary")
    arguments = parser.parse_args()

    selector = Predictor().selector
    examples = build_examples(
        read_labels(*(arguments.directory / name for name in ("labels.csv", "images", "masks")))
    )
    if arguments.phrases:
        print_phrase_scores(selector, examples, Vocabulary.load(arguments.phrases))
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_pair_scores(selector, examples, arguments.seeds, arguments.cache or Path(temporary_directory))


if __name__ == "__main__":
    main()
