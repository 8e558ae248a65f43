"""`PartConsensus` decides an uncertain part as a whole, and leaves everything else as it is."""

import numpy as np
import pytest
import torch

from tests.helpers import build_tiny_segmentor
from wigseg.models.heads.part_consensus import PartConsensus

CELL_SIZE = 4


def make_features(labels, seed=0):
    """Integer labels (h, w) -> features (1, 16, h, w), similar within each label."""
    generator = torch.Generator().manual_seed(seed)
    centers = torch.eye(16)[labels]
    return (centers + 0.03 * torch.randn(centers.shape, generator=generator)).permute(2, 0, 1)[None]


def upsample_cells(x):
    return x.repeat_interleave(CELL_SIZE, 0).repeat_interleave(CELL_SIZE, 1)[None, None]


@pytest.mark.parametrize("offset", [-0.7, 0.7])
def test_part_consensus_torn_part_follows_its_majority(offset):
    labels = torch.zeros(20, 20, dtype=torch.long)
    labels[2:8, 5:15], labels[8:, 7:13] = 1, 2  # An object, and an arm below it.
    cells = torch.where(labels == 1, 8.0, -8.0)
    cells[8:, 7:13] = torch.linspace(2, -2, 12)[:, None] + offset
    logits, is_arm = upsample_cells(cells), upsample_cells(labels == 2)
    assert 0.2 < (logits[is_arm] > 0).float().mean() < 0.8
    result = PartConsensus()(make_features(labels), logits)
    assert ((result[is_arm] > 0) == (offset > 0)).float().mean() > 0.97
    assert torch.equal(result[~is_arm] > 0, logits[~is_arm] > 0)


@pytest.mark.parametrize("seed", range(5))
def test_part_consensus_sharp_mask_is_unchanged(seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((20 * CELL_SIZE,) * 2) - rng.uniform(30, 50, (2, 1, 1))
    logits = torch.from_numpy(3 * (rng.uniform(10, 25) - np.hypot(rows, columns))).float()[None, None]
    features = make_features(torch.from_numpy(rng.integers(16, size=(20, 20))), seed)
    assert torch.equal(PartConsensus()(features, logits), logits)


def test_compute_affinities_matches_definition():
    features = torch.randn(2, 5, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    actual = PartConsensus(temperature=0.3, radius=0.5).compute_affinities(features)
    for image, affinities in zip(features.numpy(), actual.numpy(), strict=True):
        tokens = (image - image.mean((1, 2), keepdims=True)).reshape(5, 12).T
        tokens /= np.linalg.norm(tokens, axis=1, keepdims=True)
        positions = np.array(list(np.ndindex(3, 4))) / (3, 4)
        distances = np.linalg.norm(positions[:, None] - positions, axis=2)
        weights = np.exp(tokens @ tokens.T / 0.3 - distances**2 / (2 * 0.5**2)) * (1 - np.eye(12))
        np.testing.assert_allclose(affinities, weights / weights.sum(1, keepdims=True), atol=1e-6)


def test_extract_feat_applies_consensus_in_inference_only():
    plain, model = build_tiny_segmentor().eval(), build_tiny_segmentor(part_consensus={}).eval()
    model.load_state_dict(plain.state_dict())
    image = torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8)
    with torch.no_grad():
        assert not torch.allclose(model.extract_feat(image).logits, plain.extract_feat(image).logits)
        assert torch.equal(model.train().extract_feat(image).logits, plain.train().extract_feat(image).logits)
