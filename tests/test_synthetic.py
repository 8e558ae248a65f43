"""`VaryView` and the synthetic crops that the included models train on."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import make_scene
from wigseg.datasets.synthetic.backgrounds import synthesize_background
from wigseg.datasets.synthetic.hair import generate_fur
from wigseg.datasets.synthetic.scenes import recomposite_scene
from wigseg.datasets.synthetic.textures import TextureSampler
from wigseg.datasets.transforms import VaryView
from wigseg.models.losses.matting import compute_transition_mask

Y, X = np.indices((240, 320))
DEPTH = (40 - np.hypot(Y - 70, X - 250)).astype(np.float32)  # The signed distance to a disk's boundary.


def make_red_disk_sample(name="image"):
    grass = np.random.default_rng(0).normal((60, 140, 50), 20, (240, 320, 3)).clip(0, 255).astype(np.uint8)
    grass[DEPTH > 0] = 255, 0, 0
    return {"name": name, "img": grass, "mask": np.uint8(255) * (DEPTH > 0)}


@given(st.integers(0, 999), st.sampled_from([{}, {"closer": 1}, {"tiny": 1}, {"bare": 1}]))
def test_vary_view_mask_stays_aligned_with_object(seed, options):
    result = VaryView(seed=seed, **{"closer": 0} | options)(make_red_disk_sample())
    is_red = result["img"][..., 0].astype(int) - result["img"][..., 1] > 120
    area_ratio = result["mask"].mean() / 255
    assert is_red[result["mask"] > 250].all() and not is_red[result["mask"] == 0].any()
    low, high = {"closer": (0.3, 0.75), "tiny": (1e-5, 0.06), "bare": (0, 0), "": (0.06, 0.07)}[
        "".join(options)
    ]
    assert low <= area_ratio <= high


def test_vary_view_with_seed_is_deterministic_per_image():
    def get_shape(name, seed):
        return VaryView(closer=1, seed=seed)(make_red_disk_sample(name))["mask"].shape

    assert len({get_shape("a", 0) for _ in range(5)}) == 1
    assert (
        len({get_shape(name, 0) for name in "abcde"}) > 1
        and len({get_shape("a", None) for _ in range(5)}) > 1
    )


def test_synthesize_background_without_uniform_texture_returns_none():
    objects = cv2.resize(np.random.default_rng(0).integers(256, size=(8, 10, 3), dtype=np.uint8), (320, 240))
    assert (
        synthesize_background(objects, np.zeros((240, 320), np.uint8), 100, np.random.default_rng(0)) is None
    )
    assert synthesize_background(*make_scene((3, 5)), 100, np.random.default_rng(0)) is None


def test_recomposite_scene_moves_image_edge_to_dilated_label():
    image, label, errors = np.dstack([np.uint8(200) * (DEPTH > 0)] * 3), np.uint8(255) * (DEPTH > -2), []
    for seed in range(15):
        scene, mask = recomposite_scene(image, label, 2, TextureSampler(), np.random.default_rng(seed))
        errors.append(((scene[..., 1] > 100) != (mask > 127)).sum())
    assert np.median(errors) < 0.25 * ((DEPTH > 0) != (label > 0)).sum()


@pytest.mark.parametrize("seed", range(5))
def test_transition_mask_covers_fur_and_excludes_sharp_edge(seed):
    fur, _ = generate_fur(DEPTH, 0.5, np.random.default_rng(seed))
    fur_transition, sharp_transition = (
        compute_transition_mask(torch.from_numpy(x)[None, None])[0, 0]
        for x in (fur, (DEPTH + 0.5).clip(0, 1))
    )
    assert fur_transition[np.abs(DEPTH[::2, ::2]) < 1].mean() > 0.8 and not sharp_transition.any()
    assert not fur[DEPTH < -150].any()
