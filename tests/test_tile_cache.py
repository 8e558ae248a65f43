"""The cache of decoded training samples, and the lazy images that read it."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose

from tests.helpers import make_scene, run_short_job, save_image
from wigseg import WigsegError
from wigseg.datasets import tile_cache, tiled_images
from wigseg.datasets.synthetic.noise import sample_smooth_noise
from wigseg.datasets.tiled_images import LazyImage, TiledLevel, split_tiles
from wigseg.datasets.transforms import LoadPair, loading
from wigseg.engine.loaders import enable_tile_cache


@pytest.fixture(autouse=True)
def cache_small_images(monkeypatch):
    monkeypatch.setattr(loading, "MIN_CACHED_PIXELS", 0)
    monkeypatch.setattr(tile_cache, "MIN_FREE_BYTES", 0)
    monkeypatch.setattr(tiled_images, "MIN_LEVEL_SIZE", 16)


def write_pair(directory, seed=0, has_alpha=False):
    image, mask = make_scene((301, 415), seed)
    image = np.dstack([image, np.maximum(mask, 100)]) if has_alpha else image
    paths = save_image(directory / f"{seed}.tif", image), save_image(directory / f"{seed}_mask.png", mask)
    return dict(zip(("img_path", "seg_map_path"), map(str, paths), strict=True))


@given(st.lists(st.integers(0, 299), min_size=4, max_size=4, unique=True), st.booleans())
def test_lazy_image_slices_like_array(bounds, flip):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 310), np.uint8)
    image = LazyImage.from_levels([TiledLevel(split_tiles(pixels))], pixels.shape)
    for region in (np.s_[:, :: -1 if flip else 1], (slice(*sorted(bounds[:2])), slice(*sorted(bounds[2:])))):
        image, pixels = image[region], pixels[region]
    assert image.shape == pixels.shape and np.array_equal(image, pixels)
    assert np.array_equal(image.max(1, keepdims=True), pixels.max(1, keepdims=True))


@pytest.mark.parametrize("has_alpha", [False, True])
def test_load_pair_reads_cache_without_decoding_until_file_changes(has_alpha, tmp_path, monkeypatch):
    source, load = write_pair(tmp_path, has_alpha=has_alpha), LoadPair(tmp_path / "cache", 10**8)
    expected = load(source)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "read_image_and_mask", None)
        cached = load(source)
    np.testing.assert_equal(cached, expected)
    assert ("alpha" in cached) == has_alpha and cached["img"].flags.writeable
    next((tmp_path / "cache").iterdir()).write_bytes(b"truncated")
    np.testing.assert_equal(load(source), expected)
    save_image(Path(source["seg_map_path"]), expected["mask"][::-1])
    assert np.array_equal(load(source)["mask"], expected["mask"][::-1])


def test_tile_cache_stays_within_max_bytes_and_tolerates_unwritable_directory(tmp_path):
    sources = [write_pair(tmp_path, seed) for seed in range(3)]
    for source in sources:
        LoadPair(tmp_path / "cache", 3 * 10**6)(source)
    sizes = [path.stat().st_size for path in (tmp_path / "cache").iterdir()]
    assert len(sizes) == 2 and sum(sizes) <= 3 * 10**6
    assert LoadPair(tmp_path / "0.tif/cache", 10**8)(sources[0])["mask"].any()


def build_pipeline(*steps, cache_directory=None, gigabytes=1):
    split = {"type": "SplitPhoto", "view_size": 32, "crops": 4, "crop_size": 32}
    dataloader = {"dataset": {"pipeline": [{"type": "LoadPair"}, *steps, split]}}
    if cache_directory:
        enable_tile_cache(dataloader, cache_directory, gigabytes)
    return Compose(dataloader["dataset"]["pipeline"])


def test_lazy_pipeline_matches_decoded_one_and_does_not_depend_on_cache_state(tmp_path):
    source, reframe, differences = write_pair(tmp_path), {"type": "Reframe", "closer": 0.5}, []
    decoded, cached, uncached = (
        build_pipeline(reframe, cache_directory=directory, gigabytes=gigabytes)
        for directory, gigabytes in [(None, 0), (tmp_path / "cache", 1), (tmp_path / "cache", 0)]
    )

    def list_arrays(pipeline, seed):
        np.random.seed(seed)
        sample = pipeline(dict(source))
        return [
            sample["view"],
            sample["view_mask"],
            *(x for crop in sample["crops"] for x in (crop.image, crop.mask)),
        ]

    for seed in range(8):
        arrays = list_arrays(cached, seed)
        np.testing.assert_equal(arrays, list_arrays(uncached, seed))
        differences.append(
            [
                np.abs(x - y.astype(int)).mean()
                for x, y in zip(arrays, list_arrays(decoded, seed), strict=True)
            ]
        )
    assert 0 < np.mean(np.array(differences)[:, :2]) < 2


def test_enable_tile_cache_gives_arrays_to_other_transforms(tmp_path):
    assert build_pipeline({"type": "Reframe"}, cache_directory=tmp_path).transforms[0].is_lazy
    assert not build_pipeline({"type": "VaryView"}, cache_directory=tmp_path).transforms[0].is_lazy
    with pytest.raises(WigsegError, match="cache_gigabytes"):
        build_pipeline(cache_directory=tmp_path, gigabytes="20GB")


def test_training_decodes_each_pair_once_and_removes_cache(first_release, monkeypatch):
    paths, write = [], tile_cache.TileCache.write_planes
    monkeypatch.setattr(
        tile_cache.TileCache, "write_planes", lambda self, path, x: paths.append(path) or write(self, path, x)
    )
    assert run_short_job("train", options=["train_cfg.max_epochs=2", "train_dataloader.num_workers=0"]) == 0
    assert paths and len(paths) == len(set(paths)) and not paths[0].parent.exists()


@pytest.mark.parametrize("period", [3, 20, 500])
def test_sample_smooth_noise_matches_bicubic_resize(period):
    coarse = np.random.default_rng(0).standard_normal((90 // period + 2, 130 // period + 2), np.float32)
    expected = cv2.resize(coarse, (130, 90), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(
        sample_smooth_noise(np.random.default_rng(0), (90, 130), period), expected, atol=1e-5
    )
