import unicodedata
from contextlib import nullcontext

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from tests.helpers import make_scene, run_cli, run_python, save_image, write_samples
from wigseg import WigsegError
from wigseg.datasets.dataset import SaliencyDataset
from wigseg.datasets.layouts import find_dataset
from wigseg.datasets.samples import match_directories
from wigseg.datasets.split import compute_validation_size
from wigseg.datasets.synthetic.priors import simulate_prior, simulate_uncertainty
from wigseg.datasets.synthetic.scenes import synthesize_scene
from wigseg.datasets.synthetic.textures import TextureSampler
from wigseg.datasets.transforms import Augment, SplitPhoto
from wigseg.io.masks import read_mask
from wigseg.ops.sampling import sample_boxes

IMAGE, MASK = make_scene()


@pytest.mark.parametrize(
    ("name", "images", "masks"),
    [
        ("UHRSD-TR", "UHRSD_TR/image", "UHRSD_TR/mask"),
        ("UHRSD-TE-2K", "UHRSD/UHRSD_TE_2K/image", "UHRSD/UHRSD_TE_2K/mask"),
        ("HRSOD-TE", "HRSOD_release/HRSOD_test", "HRSOD_release/HRSOD_test_mask"),
        ("HRSOD-TR", "HRSOD_train", "HRSOD_train_mask"),
        ("DUTS-TE", "DUTS/DUTS-TE/DUTS-TE-Image", "DUTS/DUTS-TE/DUTS-TE-Mask"),
        ("DIS-TE2", "DIS5K/DIS-TE2/im", "DIS5K/DIS-TE2/gt"),
        ("ECSSD", "images", "ground_truth_mask"),
        ("DAVIS-S", "DAVIS-S/Imgs", "DAVIS-S/Mask"),
        ("DAVIS-S", "DAVIS-SOD/Imgs", "DAVIS-SOD/Mask"),
        ("UHRSD-TR", "uhrsd/uhrsd-tr/Image", "uhrsd/uhrsd-tr/GT"),
        ("HRSOD-TE", "HRSOD-TE/im", "HRSOD-TE/gt"),
        ("train", "images", "masks"),
        ("test", "test/image", "test/mask"),
    ],
)
def test_find_dataset_accepts_downloaded_layouts(tmp_path, name, images, masks):
    write_samples(tmp_path / images, tmp_path / masks, 2)
    assert find_dataset(tmp_path, name) == (tmp_path / images, tmp_path / masks)
    assert len(SaliencyDataset(tmp_path, name)) == 2


@pytest.mark.parametrize("root", ["", "UHRSD_TE"])
def test_find_dataset_missing_training_set_does_not_return_test_set(tmp_path, root):
    write_samples(tmp_path / "UHRSD_TE/image", tmp_path / "UHRSD_TE/mask", 2)
    with pytest.raises(WigsegError, match=r"(?s)UHRSD_TR/image.*iCVTEAM/PGNet"):
        find_dataset(tmp_path / root, "UHRSD-TR")


def test_match_directories_matches_by_name(tmp_path):
    names = {
        "a.b.JPG": "a.b.png",
        "c #1.jpg": "c #1_mask.png",
        "sub/猫.png": "sub/猫.gif",
        "d_mask.jpg": "d_mask.png",
    }
    names[unicodedata.normalize("NFD", "é.jpg")] = "é.png"
    for image, mask in names.items():
        save_image(tmp_path / "i" / image, IMAGE)
        save_image(tmp_path / "m" / mask, MASK)
    for metadata_name in (".DS_Store", "._a.jpg", "Thumbs.db"):
        (tmp_path / "i" / metadata_name).write_text("junk")
    samples, *errors = match_directories(tmp_path / "i", tmp_path / "m")
    assert {(p.image, p.mask) for p in samples} == {
        (tmp_path / "i" / i, tmp_path / "m" / m) for i, m in names.items()
    }
    assert not any(errors)


def test_validation_split_is_deterministic_and_disjoint(dataset_root):
    def list_names(split, sets=("train",)):
        dataset = SaliencyDataset(dataset_root, sets, split)
        return [dataset.get_data_info(index)["name"] for index in range(len(dataset))]

    assert sorted(list_names("train") + list_names("val")) == list_names("all")
    assert list_names("val") == list_names("val", ["train"] * 4) and len(list_names("val")) == 2
    assert list_names("train", ["train"] * 4) == 4 * list_names("train")
    assert [compute_validation_size(count) for count in (2, 20, 4932, 10553)] == [1, 4, 246, 500]


def test_check_reports_all_errors_and_dataset_reports_header_errors(tmp_path, capsys):
    write_samples(tmp_path / "images", tmp_path / "masks", 7)
    assert run_cli("check", tmp_path) == 0
    (tmp_path / "masks/0.png").unlink()
    (tmp_path / "images/1.jpg").unlink()
    save_image(tmp_path / "masks/2_mask.png", MASK)
    save_image(tmp_path / "masks/3.png", MASK[:100])
    save_image(tmp_path / "masks/4.png", IMAGE)
    (tmp_path / "images/5.jpg").write_bytes((tmp_path / "images/5.jpg").read_bytes()[:900])
    cheap_errors = ["0.jpg: has no mask", "1.png: has no image", "2 files for one name", "3.png: is 160×100"]
    assert run_cli("check", tmp_path) == 1
    output = capsys.readouterr().out
    assert all(
        text in output for text in [*cheap_errors, "4.png: has several", "5.jpg: cannot be read", "6 errors"]
    )
    with pytest.raises(WigsegError) as error:
        SaliencyDataset(tmp_path, "train", "train")
    assert all(text in str(error.value) for text in cheap_errors)


def test_check_reports_raw_file_only_without_matching_jpeg(tmp_path, capsys):
    write_samples(tmp_path / "images", tmp_path / "masks", 2)
    (tmp_path / "images/0.CR2").write_text("raw")
    assert run_cli("check", tmp_path) == 0
    (tmp_path / "images/1.jpg").rename(tmp_path / "images/1.dng")
    assert run_cli("check", tmp_path) == 1
    assert "1.dng: cannot be read: it is a camera's raw file" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "wrong_suffix"), [("n01532829_13482", "png"), ("sun_bcogaqperiljqupq", "jpg")]
)
def test_match_directories_duplicate_duts_mask_names_wrong_file(tmp_path, name, wrong_suffix):
    for path, pixels in ((f"i/{name}.jpg", IMAGE), (f"m/{name}.jpg", MASK), (f"m/{name}.png", MASK)):
        save_image(tmp_path / path, pixels)
    assert (
        match_directories(tmp_path / "i", tmp_path / "m")
        .duplicate_errors[0]
        .endswith(f"Remove {name}.{wrong_suffix}.")
    )


@pytest.mark.parametrize(("inverted_count", "stops_training"), [(10, True), (4, True), (1, False)])
def test_check_detects_inverted_masks(tmp_path, capsys, inverted_count, stops_training):
    write_samples(tmp_path / "images", tmp_path / "masks", 10)
    disk = cv2.circle(0 * MASK, (80, 60), 40, 255, -1)
    for index in range(inverted_count):
        save_image(tmp_path / f"masks/{index}.png", 255 - disk)
    assert run_cli("check", tmp_path) == 1
    assert capsys.readouterr().out.count(".png: looks inverted") == inverted_count
    with pytest.raises(WigsegError, match="look inverted") if stops_training else nullcontext():
        SaliencyDataset(tmp_path, "train", "train")


def test_check_detects_inverted_portraits_and_accepts_close_ups(tmp_path):
    write_samples(tmp_path / "images", tmp_path / "masks", 3)
    portrait, close_up = (cv2.circle(0 * MASK, *disk, 255, -1) for disk in (((80, 100), 70), ((80, 60), 95)))
    for mask, status in ((portrait, 0), (255 - portrait, 1), (close_up, 0), (MASK | 255, 0)):
        for index in range(3):
            save_image(tmp_path / f"masks/{index}.png", mask)
        assert run_cli("check", tmp_path) == status


@given(st.integers(20, 300), st.integers(20, 300), st.integers(0, 1000))
def test_split_photo_crop_box_matches_source_pixels(height, width, seed):
    np.random.seed(seed)
    ramps = np.dstack(
        [
            *np.indices((height, width)) * 255 / np.array([height, width])[:, None, None],
            np.zeros((height, width)),
        ]
    )
    image = ramps.round().astype(np.uint8)
    for crop in SplitPhoto(32, crops=3, crop_size=48)({"img": image, "mask": image[..., 0]})["crops"]:
        full_image = torch.from_numpy(image).permute(2, 0, 1)[None].float()
        expected = sample_boxes(full_image, torch.tensor([[crop.box]]), (48, 48))[0].permute(1, 2, 0).numpy()
        # Including the reflection padding: within rounding, and a quarter of a pixel along each ramp.
        ramp_per_pixel = 255 / np.array([height, width]) / min(crop.zoom, 1)
        assert (np.abs(crop.image - expected).mean((0, 1))[:2] < 0.6 + ramp_per_pixel / 4).all()
        valid_extent = np.minimum(np.array([height, width]) * crop.zoom, 48)
        assert np.abs([crop.valid[:, 0].sum(), crop.valid[0].sum()] - valid_extent).max() < 2


def test_split_photo_samples_most_crops_on_boundary():
    np.random.seed(0)
    image, mask = make_scene((900, 1200))
    crops = SplitPhoto(128, crops=200, crop_size=64, native=1)({"img": image, "mask": mask})["crops"]
    assert 0.65 < np.mean([crop.mask.min() < crop.mask.max() for crop in crops]) < 0.9


def test_augment_is_consistent_across_context_input_crops_and_mask():
    flip = Augment([{"type": "HorizontalFlip", "p": 1}])
    flipped = flip({"img": IMAGE, "mask": MASK})
    assert np.array_equal(flipped["img"], IMAGE[:, ::-1]) and np.array_equal(flipped["mask"], MASK[:, ::-1])
    split = SplitPhoto(32, crop_size=48)({"img": np.full_like(IMAGE, 100), "mask": MASK})
    split = Augment([{"type": "RandomBrightnessContrast", "brightness_limit": (0.1, 0.4), "p": 1}])(split)
    assert (
        len({image.mean() for image in (split["view"], *(crop.image for crop in split["crops"]))} - {100})
        == 1
    )
    with pytest.raises(WigsegError, match="before SplitPhoto"):
        flip(split)


@given(st.integers(0, 1000))
def test_synthetic_scene_and_simulated_prior_keep_layout(seed):
    rng = np.random.default_rng(seed)
    image, mask = make_scene((200, 200), seed)
    scene, exact_mask = synthesize_scene(image, mask, 3, TextureSampler(), rng)
    assert scene.shape == image.shape and scene.dtype == exact_mask.dtype == np.uint8
    assert ((exact_mask > 128) == (mask > 128)).mean() > 0.75
    assert ((simulate_prior(mask, rng) > 0) == (mask > 128)).mean() > 0.75


@given(st.integers(0, 1000))
def test_simulate_uncertainty_target_matches_prior_and_is_smoother(seed):
    bounds, target = simulate_uncertainty(MASK, np.random.default_rng(seed))
    prior = 255 * expit(np.where(MASK > 128, 20, -20).clip(*bounds))
    assert np.abs(prior - target).mean() < 40
    is_flat = np.diff(MASK) == 0
    steps = [np.abs(np.diff(image.astype(float)))[is_flat].mean() for image in (target, prior)]
    assert steps[0] <= steps[1] + 0.5


def test_synthesize_scene_mask_follows_image_edges():
    agreement = []
    for seed in range(20):
        image, exact_mask = synthesize_scene(
            np.dstack([MASK] * 3),
            MASK,
            3,
            TextureSampler(),
            np.random.default_rng(seed),
            keep_color_probability=1,
        )
        changed = cv2.erode(cv2.absdiff(exact_mask, MASK), np.ones((3, 3), np.uint8)) == 255
        agreement += list((image.mean(2) > 110)[changed] == (exact_mask > 128)[changed])
    assert len(agreement) > 100 and np.mean(agreement) > 0.8


def test_generate_is_seeded_and_never_overwrites_files(tmp_path, dataset_root):
    for name in ("a", "b"):
        flags = [
            "--count",
            6,
            "--size",
            "200x120",
            "--empty",
            0.4,
            "--layouts",
            "train",
            "--data",
            dataset_root,
        ]
        assert run_cli("generate", tmp_path / name, *flags, "--textures", dataset_root / "test/images") == 0
    assert all(
        p.read_bytes() == (tmp_path / "b" / p.relative_to(tmp_path / "a")).read_bytes()
        for p in (tmp_path / "a").rglob("*.*")
    )
    assert {read_mask(path).max() for path in tmp_path.glob("a/masks/*")} == {0, 255}
    assert run_cli("generate", tmp_path / "a") == 1


def test_cli_validation_and_evaluation_import_no_torch():
    script = """
import sys, wigseg.cli, wigseg.datasets.validation, wigseg.evaluation.directories
wigseg.cli.build_parser()
print({"torch", "mmseg", "mmengine", "numba"} & set(sys.modules))
"""
    assert run_python("-c", script).strip() == "set()"
