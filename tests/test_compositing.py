"""Transforms that add thin parts, small objects and generated scenes."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import save_image
from wigseg import WigsegError
from wigseg.datasets.synthetic.priors import simulate_prior
from wigseg.datasets.transforms import AddThinParts, PasteObjects, ReplayScenes, SplitPhoto

Y, X = np.indices((240, 320))
DISK = np.hypot(Y - 120, X - 230) < 45
GREEN = (0, 200, 0)


def make_sample():
    """A red disk on green."""
    return {
        "img": np.where(DISK[..., None], (255, 0, 0), GREEN).astype(np.uint8),
        "mask": np.uint8(255) * DISK,
    }


@given(st.integers(0, 999))
def test_add_thin_parts_attaches_painted_parts_and_keeps_object(seed):
    np.random.seed(seed)
    original, result = make_sample(), AddThinParts(p=1)(make_sample())
    image, mask = result["img"].astype(int), result["mask"]
    interior = cv2.erode(original["mask"], np.ones((9, 9), np.uint8)) > 0
    assert (mask >= original["mask"]).all() and (image[interior] == (255, 0, 0)).all()
    is_added = (mask > 200) & ~DISK
    assert (mask > 0).sum() > DISK.sum()
    assert (np.abs(image[is_added] - GREEN).max(1) > 30).sum() >= 0.95 * is_added.sum()
    _, labels = cv2.connectedComponents((mask > 0).view(np.uint8))
    assert (labels[mask > 0] == labels[120, 230]).mean() > 0.95


def test_add_thin_parts_empty_mask_stays_empty():
    sample = make_sample() | {"mask": np.zeros(DISK.shape, np.uint8)}
    assert not AddThinParts(p=1)(sample)["mask"].any()


@pytest.mark.parametrize("seed", range(8))
def test_paste_objects_mask_lies_on_pasted_pixels(seed, tmp_path):
    np.random.seed(seed)
    save_image(tmp_path / "blue.png", np.full((300, 500, 3), (0, 0, 255), np.uint8))
    result = PasteObjects(str(tmp_path), p=1, empty=0)(make_sample())
    assert 0 < (result["mask"] > 128).mean() < 0.6
    assert np.abs(result["img"][..., 2].astype(int) + result["mask"] - 255).mean() < 1


def test_paste_objects_background_from_other_sample_excludes_its_object():
    step = PasteObjects(p=0, empty=1)
    assert step(make_sample())["mask"].any()  # No background is known yet.
    result = step(make_sample())
    assert not result["mask"].any() and (result["img"] == GREEN).all()


def test_paste_objects_skips_background_with_large_structure():
    sample, step = make_sample(), PasteObjects(p=0, empty=1)
    sample["img"][60:180, 20:140] = 255, 255, 255
    assert all(step(dict(sample))["mask"].any() for _ in range(2))


def test_replay_scenes_reuses_a_fixed_number_of_scenes():
    step = ReplayScenes(p=1, count=3)
    assert len({step(make_sample())["img"].tobytes() for _ in range(12)}) == 3


def test_replay_scenes_replaces_image_and_mask():
    np.random.seed(0)
    step = ReplayScenes(p=0.5)
    replaced = [result for _ in range(12) if (result := step(make_sample()))["mask"].shape != DISK.shape]
    assert 2 <= len(replaced) <= 10
    assert all(
        x["img"].shape[:2] == x["mask"].shape and 0.02 < x["mask"].mean() / 255 < 0.8 for x in replaced
    )


def test_compositing_after_split_photo_is_rejected():
    with pytest.raises(WigsegError, match="before SplitPhoto"):
        AddThinParts()(SplitPhoto(32, crops=0)(make_sample()))


def test_simulate_prior_often_leaves_trace_of_thin_part():
    mask = np.uint8(255) * DISK
    mask[119:122, :200] = 255
    priors = [simulate_prior(mask, np.random.default_rng(seed)) for seed in range(40)]
    contrasts = np.array([prior[120, 40:120].mean() - prior[40, 40:120].mean() for prior in priors])
    assert 0.5 < (contrasts > 1.5).mean() < 1
