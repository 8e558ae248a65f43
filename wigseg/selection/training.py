"""Training and evaluating a vocabulary on the CLIP embeddings of labeled objects."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from wigseg.errors import WigsegError
from wigseg.selection.clip import Clip
from wigseg.selection.features import Example
from wigseg.selection.gipcol import Gipcol
from wigseg.selection.labels import AttributeObjectPair
from wigseg.selection.scores import PairScores, score_pairs
from wigseg.selection.vocabulary import Vocabulary

PAIR_BATCH_SIZE = 512
OUTLIER_QUANTILE = 0.05  # The fraction of the training examples that count as too far from their centroid.


@dataclass(frozen=True)
class TrainingSettings:
    """The config's `train_cfg`, where each setting is explained."""

    steps: int
    batch_size: int
    prefix_rate: float
    graph_rate: float
    held_out_photos: float
    held_out_pairs: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("steps", "batch_size"):
                if not (isinstance(value, int) and value >= 1):
                    raise WigsegError(f"train_cfg.{name} must be a positive integer, not {value!r}")
            elif not (isinstance(value, int | float) and 0 <= value < 1):
                raise WigsegError(f"train_cfg.{name} must be at least 0 and below 1, not {value!r}")


def select_training_examples(
    examples: Sequence[Example], settings: TrainingSettings, seed: int
) -> list[Example]:
    """`examples` without the held-out images, selected by hash, and the held-out pairs, selected by `seed`.

    Every attribute and every object keeps at least one training pair.
    """
    image_hashes = sorted({example.image_hash for example in examples})
    held_out_hashes = set(image_hashes[: int(settings.held_out_photos * len(image_hashes))])
    remaining = [example for example in examples if example.image_hash not in held_out_hashes]
    pairs = sorted({example.label.pair for example in remaining})
    random.Random(seed).shuffle(pairs)
    attribute_counts, object_counts = (Counter(column) for column in zip(*pairs, strict=True))
    unseen_pairs: set[AttributeObjectPair] = set()
    for pair in pairs:
        is_redundant = attribute_counts[pair.attribute] > 1 and object_counts[pair.object] > 1
        if is_redundant and len(unseen_pairs) < round(settings.held_out_pairs * len(pairs)):
            unseen_pairs.add(pair)
            attribute_counts[pair.attribute] -= 1
            object_counts[pair.object] -= 1
    return [example for example in remaining if example.label.pair not in unseen_pairs]


def fit_vocabulary(
    clip: Clip,
    pairs: Sequence[AttributeObjectPair],
    examples: Sequence[Example],
    embeddings: Tensor,
    settings: TrainingSettings,
    graph_layers: int,
) -> Vocabulary:
    """Train GIPCOL, and encode every combination of an attribute and an object.

    Args:
        pairs: Every pair that is known to exist, once, with or without examples.
        embeddings: (n, D): one for each of `examples`.
    """
    attributes, objects = (sorted(set(column)) for column in zip(*pairs, strict=True))

    def to_indices(names: Iterable[tuple[str, str]]) -> Tensor:
        indices = [(attributes.index(attribute), objects.index(name)) for attribute, name in names]
        return torch.tensor(indices, device=embeddings.device)

    example_pairs = to_indices(example.label.pair for example in examples)
    seen_pairs, targets = example_pairs.unique(dim=0, return_inverse=True)
    model = Gipcol(clip, attributes, objects, to_indices(pairs), graph_layers)
    groups = [([model.prefix], settings.prefix_rate), (model.layers.parameters(), settings.graph_rate)]
    optimizer = torch.optim.Adam([{"params": parameters, "lr": rate} for parameters, rate in groups])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps)
    for _ in (progress := tqdm(range(settings.steps), "GIPCOL", unit="step", disable=None, leave=False)):
        batch = torch.randperm(len(embeddings))[: settings.batch_size]
        logits = embeddings[batch] @ model(seen_pairs).T / clip.temperature
        loss = functional.cross_entropy(logits, targets[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=loss.item())

    pair_batches = to_indices(product(attributes, objects)).split(PAIR_BATCH_SIZE)
    with torch.no_grad():
        pair_embeddings = torch.cat([model(batch) for batch in pair_batches]).cpu().numpy()
    is_seen = np.zeros((len(attributes), len(objects)), bool)
    is_seen[tuple(seen_pairs.cpu().numpy().T)] = True
    return Vocabulary(
        attributes,
        objects,
        pair_embeddings.reshape(*is_seen.shape, -1),
        is_seen,
        *_compute_centroids(embeddings, example_pairs[:, 1], len(objects)),
        photos=sorted({example.image_hash for example in examples}),
        clip=clip.weights_hash,
        temperature=clip.temperature,
    )


def _compute_centroids(
    embeddings: Tensor, object_indices: Tensor, object_count: int
) -> tuple[np.ndarray, float]:
    """Each object's unit centroid (object_count, D), and the minimum cosine similarity of an inlier."""
    sums = embeddings.new_zeros(object_count, embeddings.shape[1]).index_add(0, object_indices, embeddings)
    leave_one_out = functional.cosine_similarity(sums[object_indices] - embeddings, embeddings)
    similarities = leave_one_out[object_indices.bincount()[object_indices] > 1]
    min_similarity = similarities.quantile(OUTLIER_QUANTILE).item() if len(similarities) else -1.0
    return functional.normalize(sums).cpu().numpy(), min_similarity


def evaluate_vocabulary(
    vocabulary: Vocabulary,
    pairs: Sequence[AttributeObjectPair],
    examples: Sequence[Example],
    embeddings: Tensor,
) -> PairScores:
    """Classify `examples`, whose `embeddings` are (n, D), among `pairs` and the seen pairs."""
    is_candidate = vocabulary.seen.copy()
    is_candidate[tuple(np.transpose([vocabulary.get_index(pair) for pair in pairs]))] = True
    class_indices = is_candidate.cumsum().reshape(is_candidate.shape) - 1
    targets = np.array([class_indices[vocabulary.get_index(example.label.pair)] for example in examples])
    similarity = embeddings.cpu().numpy() @ vocabulary.vectors[is_candidate].T
    return score_pairs(similarity, targets, vocabulary.seen[is_candidate])
