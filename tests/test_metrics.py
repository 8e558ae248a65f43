import json
import warnings

import cv2
import numpy as np
import py_sod_metrics as oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from tests.helpers import make_scene, run_cli
from wigseg import WigsegError
from wigseg.evaluation import Summary, boundary, score_image

PATTERNS = ["empty", "full", "pixel", "noise", "flat", "levels", "box", "faint"]


def make_image(pattern, shape, rng):
    image = np.zeros(shape, np.uint8)
    y, x = (rng.integers(size) for size in shape)
    if pattern in ("full", "flat"):
        image[:] = 255 if pattern == "full" else rng.integers(256)
    elif pattern in ("noise", "levels", "faint"):
        image[:] = rng.choice(
            {"noise": 256, "levels": [0, 51, 128, 129, 255], "faint": [3, 4, 9]}[pattern], shape
        )
    elif pattern == "pixel":
        image[y, x] = 255
    elif pattern == "box":
        image[y // 2 : y + 1, x // 2 : x + 1] = 255
    return image


@st.composite
def draw_sample(draw, min_size=2, max_size=40):
    shape = draw(st.tuples(st.integers(min_size, max_size), st.integers(min_size, 4 * max_size)))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    return tuple(make_image(draw(st.sampled_from(PATTERNS)), shape, rng) for _ in range(2))


def compute_scores(samples):
    summary = Summary()
    for sample in samples:
        summary.add(score_image(*sample, weighted_f=True))
    return summary.scores()


def compute_oracle_scores(samples):
    with warnings.catch_warnings(action="ignore"):
        metrics = [
            oracle.MAE(),
            oracle.Smeasure(),
            oracle.Emeasure(),
            oracle.Fmeasure(),
            oracle.WeightedFmeasure(),
        ]
        for metric in metrics:
            for sample in samples:
                metric.step(*sample)
    results = {key: value for metric in metrics for key, value in metric.get_results().items()}
    precision, recall = results["pr"]["p"], results["pr"]["r"]
    return {
        "MAE": results["mae"],
        "Sm": results["sm"],
        "Em": results["em"]["curve"].mean(),
        "Em_max": results["em"]["curve"].max(),
        "Em_adaptive": results["em"]["adp"],
        "Fm_max": results["fm"]["curve"].max(),
        "Fm_max_pooled": (1.3 * precision * recall / np.maximum(0.3 * precision + recall, 1e-30)).max(),
        "Fm_adaptive": results["fm"]["adp"],
        "Fm_weighted": results["wfm"],
    }


@settings(max_examples=400)
@given(st.lists(draw_sample(), min_size=1, max_size=2))
def test_region_metrics_equal_pysodmetrics(samples):
    actual = compute_scores(samples)
    for key, expected in compute_oracle_scores(samples).items():
        # With the centroid in the last row or column, the oracle's S-measure is NaN.
        assert (
            0 <= actual[key] <= 1 if np.isnan(expected) else actual[key] == pytest.approx(expected, abs=1e-6)
        ), key


def find_boundary(binary):
    padded = np.pad(binary, 1, "edge")
    edge = (padded[2:, 1:-1] != padded[:-2, 1:-1]) | (padded[1:-1, 2:] != padded[1:-1, :-2])
    if not edge.any():
        edge[[0, -1]] = edge[:, [0, -1]] = True
    return np.argwhere(edge)


@pytest.mark.parametrize("use_kd_tree", [False, True])
@given(sample=draw_sample(min_size=1, max_size=20))
def test_bde_equals_brute_force(use_kd_tree, sample):
    distances = cdist(find_boundary(sample[0] > 127), find_boundary(sample[1] > 128))
    with pytest.MonkeyPatch.context() as patch:
        if use_kd_tree:
            patch.setattr(boundary, "SMALL_IMAGE_PIXELS", 0)
            patch.setattr(boundary, "MAX_PIXELS_PER_BOUNDARY_POINT", 0)
        actual = boundary.compute_boundary_displacement(*sample)
    assert actual == pytest.approx((distances.min(0).mean() + distances.min(1).mean()) / 2, abs=1e-9)


def test_bde_known_shapes_equal_hand_computed_values():
    def make_half_plane(start):
        return np.tile(np.uint8(255) * (np.arange(32) >= start), (32, 1))

    displacements = [
        boundary.compute_boundary_displacement(make_half_plane(16 + step), make_half_plane(16))
        for step in (1, 2, 5)
    ]
    assert displacements == [0.5, 1.5, 4.5]
    square = np.pad(np.full((16, 16), 255, np.uint8), 8)
    assert boundary.compute_boundary_displacement(0 * square, square) == pytest.approx(7.582763, abs=1e-6)


def compute_oracle_mba(prediction, mask):
    truth, accuracies = (mask > 128).astype(np.uint8), []
    for step in range(5):
        radius = 1 + int((sum(mask.shape) / 300 - 1) / 5 * step)
        disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
        band = cv2.morphologyEx(truth, cv2.MORPH_GRADIENT, disk) > 0
        if not band.any():
            return None
        accuracies.append(((prediction > 128) == truth)[band].mean())
    return pytest.approx(np.mean(accuracies), abs=1e-12)


@given(draw_sample(min_size=1))
def test_mba_equals_opencv_morphology(sample):
    assert boundary.compute_boundary_accuracy(*sample) == compute_oracle_mba(*sample)


@pytest.mark.parametrize("shape", [(700, 1920), (1500, 1023), (5, 3000)])
def test_mba_large_radii_equal_opencv_morphology(shape):
    mask = np.roll(make_scene(shape)[1], (shape[0] // 2, shape[1] // 2), (0, 1))  # It touches every border.
    prediction = np.roll(mask, 3, axis=1)
    assert boundary.compute_boundary_accuracy(prediction, mask) == compute_oracle_mba(prediction, mask)


def test_mba_excludes_constant_mask():
    mask = make_scene()[1]
    assert compute_scores([(mask, mask), (mask, 0 * mask)])["mBA"] == 1
    assert compute_scores([(mask, 0 * mask)])["mBA"] is None


def test_score_image_counts_exactly_beyond_float32_range():
    mask = np.zeros((4321, 7681), np.uint8)
    mask[0, 0] = 255
    assert score_image(255 - mask, mask, edges=False).values["MAE"] == 1


def test_score_image_rejects_floats():
    with pytest.raises(WigsegError, match="uint8"):
        score_image(np.zeros((4, 4)), np.zeros((4, 4), np.uint8))


def test_evaluate_reference_data_gives_expected_scores(reference_data_root, tmp_path):
    directory = reference_data_root / "data/sod-scores"
    assert (
        run_cli(
            "evaluate",
            directory / "predictions",
            directory / "masks",
            "--weighted-f",
            "--json",
            tmp_path / "s.json",
        )
        == 0
    )
    actual, expected = (
        json.loads(path.read_text()) for path in (tmp_path / "s.json", directory / "expected.json")
    )
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-6)
