"""matting_vectors.npz has pairs of mattes, and their errors by MMagic 0a560bba with an all-unknown trimap."""

import json

import cv2
import numpy as np
import py_sod_metrics as oracle
import pytest
from skimage.morphology import skeletonize

from tests.helpers import ROOT, make_scene, run_cli, save_image
from wigseg.evaluation import score_image
from wigseg.evaluation.correction_effort import compute_correction_effort
from wigseg.evaluation.matting_errors import compute_matting_errors
from wigseg.evaluation.skeleton import compute_skeleton

EXTRA_KEYS = ["HCE", "SAD", "MSE", "Grad", "Conn"]


def make_region(rng, shape):
    """Noise, blobs or a constant."""
    field = cv2.GaussianBlur(rng.normal(size=shape), (0, 0), rng.choice([0.1, 1, 3, 8]))
    return field > field.std() * rng.choice([-99, -0.8, -0.3, 0, 0, 0.5, 99])


def test_skeleton_equals_scikit_image():
    rng = np.random.default_rng(0)
    regions = [make_region(rng, rng.integers(1, 60, 2)) for _ in range(100)]
    for region in [*regions, rng.random((150, 150)) > 0.5]:  # The last has every neighborhood code.
        np.testing.assert_array_equal(compute_skeleton(region), skeletonize(region))


def test_correction_effort_equals_pysodmetrics():
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = rng.integers(1, 80, 2)
        mask = make_region(rng, shape)
        prediction = np.roll(mask, rng.integers(8), 1) if rng.random() < 0.5 else make_region(rng, shape)
        expected = oracle.HumanCorrectionEffortMeasure().cal_hce(prediction.astype(float), mask)
        # 128 is background and 129 foreground, as in the authors' script.
        assert compute_correction_effort(*(x.astype(np.uint8) + 128 for x in (prediction, mask))) == expected


def test_matting_errors_match_mmagic():
    vectors = np.load(ROOT / "tests/matting_vectors.npz")
    actual = [list(compute_matting_errors(*pair).values()) for pair in vectors["pairs"]]
    np.testing.assert_allclose(
        actual, vectors["errors"], rtol=1e-5, atol=1e-9
    )  # Grad is computed in float32.


def test_extra_metrics_of_single_pixel_are_finite():
    values = score_image(np.uint8([[255]]), np.uint8([[0]]), hce=True, matting=True).values
    assert [values[key] for key in EXTRA_KEYS] == pytest.approx([1, 0.001, 1, 0, 0.001])


@pytest.mark.parametrize("flags", [["--hce", "--matting"], ["--metrics", "hce", "sad"]])
def test_evaluate_reports_extra_metrics_with_lowest_as_best(flags, tmp_path):
    alpha = cv2.blur(make_scene()[1], (5, 5))
    prediction = np.roll(alpha, 9, 1)
    for name, pixels in (("shifted", prediction), ("exact", alpha), ("masks", alpha)):
        save_image(tmp_path / name / "a.png", pixels)
    outputs = [f"--{name}={tmp_path / name}" for name in ("json", "latex")]
    assert run_cli("evaluate", *(tmp_path / x for x in ("shifted", "exact", "masks")), *outputs, *flags) == 0
    shifted, exact = (row["scores"] for row in json.loads((tmp_path / "json").read_text())["results"])
    expected = score_image(prediction, alpha, hce=True, matting=True).values
    for key in EXTRA_KEYS:
        assert shifted[key] == expected[key] > exact[key] == 0, key
    assert r"SAD$\downarrow$" in (table := (tmp_path / "latex").read_text()) and r"\textbf{0.0}" in table
