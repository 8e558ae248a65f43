import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import wigseg
from benchmarks import confidence as benchmark
from wigseg.rendering.confidence import DOUBTFUL_THRESHOLD, estimate_confidence, measure_uncertainty


def make_mask(uncertain_width=0):
    """A rectangle with a soft boundary, and an uncertain part beside it."""
    mask = np.zeros((300, 400), np.uint8)
    mask[80:220, 100:200] = 255
    mask[80:220, 200 : 200 + uncertain_width] = 100
    return cv2.GaussianBlur(mask, (0, 0), 0.7)


def test_estimate_confidence_falls_with_uncertain_area():
    confidences = [wigseg.estimate_confidence(make_mask(width)) for width in (0, 8, 20, 50, 150)]
    assert (np.diff(confidences) < 0).all() and confidences[0] > 0.9 and confidences[3] < DOUBTFUL_THRESHOLD


def test_estimate_confidence_long_soft_boundary_stays_high():
    spokes = make_mask()
    for x in range(10, 390, 16):
        spokes[20:280, x : x + 7] = 255
    mask = cv2.GaussianBlur(spokes, (0, 0), 0.7)
    assert measure_uncertainty(mask, min_width=1) > 0.4 and estimate_confidence(mask) > 0.85


@pytest.mark.parametrize("scale", [0.75, 8])
def test_estimate_confidence_is_independent_of_resolution(scale):
    mask = make_mask(20)
    resized = cv2.resize(mask, None, fx=scale, fy=scale)
    assert estimate_confidence(resized) == pytest.approx(estimate_confidence(mask), abs=0.03)


@given(arrays(np.uint8, st.tuples(st.integers(1, 12), st.sampled_from([1, 9, 700]))))
def test_estimate_confidence_is_in_range_and_zero_only_if_empty(mask):
    confidence = estimate_confidence(mask)
    assert 0 <= confidence <= 1 and (confidence == 0) == (mask.max() < 128)


@pytest.mark.parametrize("mask", [make_mask() / 255, np.dstack([make_mask()] * 3), "mask.png"])
def test_estimate_confidence_invalid_mask_raises(mask):
    with pytest.raises(wigseg.WigsegError, match="uint8"):
        estimate_confidence(mask)


def test_benchmark_fit_and_auc_match_scikit_learn():
    rng = np.random.default_rng(0)
    uncertainties = np.exp(rng.normal(-3, 1, (300, len(benchmark.CANDIDATES))))
    ious = 1 - uncertainties[:, 4] * np.exp(rng.normal(0.3, 0.5, 300))
    model = LogisticRegression(C=1e9, tol=1e-8).fit(np.log(uncertainties[:, 4:5]), ious >= 0.9)
    slope, is_bad = -model.coef_[0, 0], ious < 0.7
    expected = np.exp(model.intercept_[0] / slope), slope
    assert benchmark.fit_curve(uncertainties[:, 4], ious) == pytest.approx(expected, rel=0.01)
    confidences = benchmark.cross_validate(uncertainties, ious)
    assert benchmark.compute_auc(confidences, is_bad) == pytest.approx(roc_auc_score(is_bad, -confidences))
    assert benchmark.compute_recall(confidences, is_bad) > 0.8 and not benchmark.compute_recall(
        0 * ious, is_bad
    )
