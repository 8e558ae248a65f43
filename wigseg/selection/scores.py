"""The metrics of generalized compositional zero-shot learning, over seen and unseen pairs."""

from typing import NamedTuple

import numpy as np


class PairScores(NamedTuple):
    """Metrics from 0 to 1, over all values of a calibration bias that is added to the unseen pairs."""

    seen: float  # The maximum accuracy on objects of seen pairs.
    unseen: float
    harmonic_mean: float  # The maximum harmonic mean of both accuracies at one bias.
    auc: float  # The area under the curve of seen against unseen accuracy.
    bias: float  # The bias that maximizes the harmonic mean.


def score_pairs(similarity: np.ndarray, targets: np.ndarray, seen: np.ndarray) -> PairScores:
    """Score n objects against P pairs.

    Args:
        similarity: (n, P)
        targets: (n,): the index of each object's pair. Both seen and unseen pairs must occur.
        seen: bool (P,)
    """
    seen_scores, unseen_scores = (np.where(group, similarity, -np.inf) for group in (seen, ~seen))
    is_seen = seen[targets]
    is_correct = np.where(is_seen, seen_scores.argmax(1), unseen_scores.argmax(1)) == targets  # In its group.
    # A prediction switches to an unseen pair once the bias exceeds its margin, and is constant in between.
    margins = seen_scores.max(1) - unseen_scores.max(1)
    steps = np.unique(margins)
    biases = np.concatenate([steps[:1] - 1e-3, (steps[:-1] + steps[1:]) / 2, steps[-1:] + 1e-3])
    lost, gained = (
        np.sort(margins[is_correct & group]).searchsorted(biases) for group in (is_seen, ~is_seen)
    )
    seen_accuracy, unseen_accuracy = (lost[-1] - lost) / is_seen.sum(), gained / (~is_seen).sum()
    harmonic_mean = 2 * seen_accuracy * unseen_accuracy / np.maximum(seen_accuracy + unseen_accuracy, 1e-12)
    auc = np.trapezoid(seen_accuracy, unseen_accuracy)
    metrics = seen_accuracy[0], unseen_accuracy[-1], harmonic_mean.max(), auc, biases[harmonic_mean.argmax()]
    return PairScores(*map(float, metrics))
