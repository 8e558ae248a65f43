"""What a run scores, saves and resumes, on a very small model."""

import json
import multiprocessing
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.dataset import InfiniteSampler

from tests.helpers import make_scene, run_cli, run_short_job, save_image, write_samples
from wigseg import Predictor
from wigseg.checkpoints.formats import read_weights
from wigseg.checkpoints.model_names import INCLUDED_MODELS
from wigseg.datasets.transforms import LoadPair, Reframe, SplitPhoto
from wigseg.engine import SafeCheckpointHook, mixed_precision
from wigseg.engine.config.loading import load_config
from wigseg.engine.runner import SafeRunner
from wigseg.io.images import read_image
from wigseg.io.masks import read_prediction
from wigseg.ops.sampling import resize_images

pytestmark = pytest.mark.usefixtures("first_release")
HOOK = "default_hooks.checkpoint"


@pytest.fixture
def loaded_names(monkeypatch):
    """The names of the samples in the order in which they are loaded."""
    names, load = [], LoadPair.transform
    monkeypatch.setattr(
        LoadPair, "transform", lambda self, sample: names.append(sample["name"]) or load(self, sample)
    )
    return names


def add_samples(directory, count, prefix):
    write_samples(Path("more/images"), Path("more/masks"), count, seed=7)
    for path in Path("more").glob("*/*"):
        (target := Path(directory, path.parent.name)).mkdir(parents=True, exist_ok=True)
        path.rename(target / f"{prefix}{path.name}")


def list_file_names(directory, pattern="*.pth"):
    return sorted(path.name for path in Path(directory).glob(pattern))


def test_test_command_without_test_directory_excludes_training_images(loaded_names, capsys):
    assert run_short_job("train", options=["train_cfg.max_epochs=1"]) == 0
    *trained_on, validation_name = loaded_names
    shutil.move("pairs", "moved")
    for checkpoint in ("new/best.pth", "weights.safetensors"):  # The second has no `trained_on`.
        loaded_names.clear()
        assert run_short_job("test", checkpoint, data="moved") == 0
        assert loaded_names == [validation_name] and "has no test directory" in capsys.readouterr().out
        assert "leave_out" not in Path("new/config.py").read_text()

    add_samples("others", 3, "")
    loaded_names.clear()
    assert run_short_job("test", "new/best.pth", data="others") == 0
    assert len(loaded_names) == 3
    assert run_short_job("test", "new/best.pth", "--sets", "train", "--json", "s.json", data="moved") == 0
    assert f"trained on {len(trained_on)} of these" in json.loads(Path("s.json").read_text())["notes"][0]


def test_test_command_uses_checkpoint_settings_unless_overridden():
    checkpoint = torch.load("run/epoch_2.pth")
    checkpoint["meta"]["model"]["test_cfg"] |= {"passes": [48], "dense": True}
    torch.save(checkpoint, "other.pth")

    def predict_mask(out, *flags, options=()):
        assert (
            run_short_job("test", "other.pth", "--sets", "train", "--out", out, *flags, options=options) == 0
        )
        return read_prediction(f"{out}/train/0.png")

    predictor, image = Predictor("other.pth"), "pairs/images/0.png"
    assert np.array_equal(predict_mask("a"), predictor(image))
    assert np.array_equal(
        predict_mask("b", options=["model.test_cfg.passes=[64]"]), predictor(image, passes=[64])
    )
    assert np.array_equal(tta_mask := predict_mask("c", "--tta"), predictor(image, flip=True))
    assert not np.array_equal(predictor(image), predictor(image, passes=[64]))

    # `--tta` is the mean of the logits for the image and its horizontal flip.
    pixels = LoadPair()({"img_path": image, "seg_map_path": "pairs/masks/0.png"})["img"]
    unflipped, flipped = predictor(pixels), predictor(pixels[:, ::-1])[:, ::-1]
    mean = torch.tensor(np.stack([unflipped, flipped]) / 255).logit().mean(0).sigmoid().numpy() * 255
    uncertain = (np.minimum(unflipped, flipped) > 10) & (np.maximum(unflipped, flipped) < 245)
    assert np.abs(tta_mask - mean)[uncertain].max() < 3 < np.abs(unflipped - mean)[uncertain].max()


@pytest.mark.parametrize(("flag", "name"), [("--out", "0.png"), ("--show-dir", "0.comparison.png")])
def test_test_command_overwrites_only_results_of_same_image(flag, name, capsys):
    def run_test_command():
        return run_short_job("test", "weights.safetensors", "--sets", "train", flag, "out")

    assert run_test_command() == run_test_command() == 0
    user_bytes = save_image(Path("out/train", name), make_scene()[1]).read_bytes()
    assert run_test_command() == 1 and name in capsys.readouterr().err
    assert Path("out/train", name).read_bytes() == user_bytes


def test_test_command_transparent_image_matches_predictor():
    image, mask = make_scene((72, 96))
    alpha = np.full_like(mask, 255)
    alpha[:, : np.nonzero(mask)[1].mean().astype(int)] = 0
    save_image(Path("pairs/images/0.png"), np.dstack([image, alpha]))
    assert run_short_job("test", "weights.safetensors", "--sets", "train", "--out", "out") == 0
    tested = read_prediction("out/train/0.png")
    assert tested.any() and not tested[alpha == 0].any()
    assert np.array_equal(tested, Predictor("weights.safetensors")("pairs/images/0.png"))


@pytest.mark.parametrize(
    "flag", [["--dense"], ["--sets", "x"], ["--precision", "bfloat16"], ["--weighted-f"]]
)
def test_test_command_mmseg_config_rejects_saliency_flags(flag, capsys):
    assert run_cli("test", "fpn_wignet_cityscapes", "weights.safetensors", *flag) == 1
    assert f"{flag[0]} does not apply to model.type" in capsys.readouterr().err


def test_save_best_follows_direction_of_each_metric(monkeypatch):
    scores = iter([{"MAE": 0.2, "Sm": 0.9}, {"MAE": 0.1, "Sm": 0.5}, {"MAE": 0.3, "Sm": 0.6}])
    monkeypatch.setattr("wigseg.evaluation.metric.SaliencyMetric.compute_metrics", lambda *_: next(scores))
    assert run_short_job("train", options=["train_cfg.max_epochs=3", f"{HOOK}.save_best=[auto,Sm]"]) == 0
    best, best_sm = (torch.load(f"new/{name}.pth")["meta"] for name in ("best", "best_Sm"))
    assert (best["epoch"], best["scores"], best_sm["epoch"]) == (2, {"MAE": 0.1}, 1)


def test_checkpoint_hook_supports_all_mmengine_options():
    from inspect import signature

    from mmengine.hooks import CheckpointHook

    assert {*signature(CheckpointHook).parameters} - {"kwargs"} <= {*signature(SafeCheckpointHook).parameters}
    hook_options = {
        "type": "CheckpointHook",
        "interval": 2,
        "save_begin": 2,
        "save_last": False,
        "out_dir": "store",
    }
    hook_options |= {
        "filename_tmpl": "e{:02}.pth",
        "save_param_scheduler": False,
        "published_keys": "[meta,state_dict]",
    }
    options = [f"{HOOK}.{key}={value}" for key, value in hook_options.items()]
    assert run_short_job("train", options=[*options, "train_cfg.max_epochs=3"]) == 0
    assert not list_file_names("new") and list_file_names("store/new", "e*") == ["e02.pth"]
    assert torch.load(next(Path("store/new").glob("best-*.pth"))).keys() == {"meta", "state_dict"}
    assert "param_schedulers" not in torch.load("store/new/e02.pth")
    assert run_short_job("train", options=options) == 1
    assert (
        run_short_job(
            "train", "--resume", options=[*options, "train_cfg.max_epochs=3", f"{HOOK}.save_last=True"]
        )
        == 0
    )
    assert torch.load("store/new/e03.pth")["optimizer"]["state"][0]["step"] == 3


def test_resume_with_added_samples_rescores_best_and_completes_schedule(loaded_names):
    assert run_short_job("train", options=["train_cfg.max_epochs=1"]) == 0
    trained_on = set(loaded_names[:-1])
    best = torch.load("new/best.pth")
    best["meta"]["scores"]["Sm"] = 1.0  # As if the first validation split had been easy.
    torch.save(best, "new/best.pth")
    add_samples("pairs", 12, "c")  # The validation split grows from `1` to `c9`, `1` and `0`.
    loaded_names.clear()
    assert run_short_job("train", "--resume", options=["train_cfg.max_epochs=2"]) == 0
    assert torch.load("new/best.pth")["meta"]["epoch"] == 2
    validated = {name for name in loaded_names if loaded_names.count(name) > 1}
    assert validated == {"c9", "1"} and "0" in trained_on
    last = torch.load("new/epoch_2.pth")
    assert (
        last["optimizer"]["param_groups"][0]["lr"] < 0.01 * last["optimizer"]["param_groups"][0]["initial_lr"]
    )


def test_resume_by_iteration_skips_consumed_batches_in_order(loaded_names):
    add_samples("pairs", 9, "x")
    options = ["train_cfg._delete_=True", "train_cfg.type=IterBasedTrainLoop", "train_cfg.val_begin=99"]
    options += [f"train_dataloader.sampler.type={InfiniteSampler.__name__}", "log_processor.by_epoch=False"]
    options += [f"{HOOK}.by_epoch=False", f"{HOOK}.save_best=None"]
    assert run_short_job("train", options=[*options, "train_cfg.max_iters=4"], work_dir="whole") == 0
    uninterrupted = loaded_names.copy()
    assert run_short_job("train", options=[*options, "train_cfg.max_iters=3"]) == 0
    loaded_names.clear()
    assert run_short_job("train", "--resume", options=[*options, "train_cfg.max_iters=4"]) == 0
    assert len(uninterrupted) == 8 and loaded_names == uninterrupted[6:]


def test_resume_within_epoch_continues_batches_and_schedule(loaded_names):
    add_samples("pairs", 9, "x")
    options = [f"{HOOK}.by_epoch=False", f"{HOOK}.max_keep_ckpts=-1", f"{HOOK}.save_best=None"]
    options += ["train_cfg.max_epochs=2", "train_cfg.val_begin=99"]
    assert run_short_job("train", options=options, work_dir="whole") == 0
    uninterrupted = loaded_names.copy()
    Path("new").mkdir()
    shutil.copy("whole/iter_2.pth", "new")
    loaded_names.clear()
    assert run_short_job("train", "--resume", options=options) == 0
    assert loaded_names == uninterrupted[4:]
    assert list_file_names("new") == sorted({*list_file_names("whole")} - {"iter_1.pth"})
    expected, actual = (torch.load(f"{name}/iter_3.pth")["optimizer"] for name in ("whole", "new"))
    assert actual["param_groups"][0]["lr"] == pytest.approx(expected["param_groups"][0]["lr"])


def test_train_wrapped_datasets_apply_config_aliases(monkeypatch):
    Path("wrapped.py").write_text(
        '_base_ = "config.py"\n'
        "one = dict(_base_.train_dataloader.dataset, repeat=1, data_root='nowhere')\n"
        "both = dict(type='ConcatDataset', datasets=[one, one])\n"
        "train_dataloader = dict(dataset=dict(_delete_=True, type='RepeatDataset', times=2, dataset=both))"
    )
    shapes, stack = set(), torch.stack
    monkeypatch.setattr(
        torch, "stack", lambda tensors, *a, **k: shapes.add(tensors[0].shape) or stack(tensors, *a, **k)
    )
    alias_options = ["--cfg-options", "crop_size=40", "crops_per_photo=1", "train_cfg.max_epochs=1"]
    assert run_cli("train", "wrapped.py", "--data", "pairs", "--work-dir", "new", *alias_options) == 0
    meta = torch.load("new/epoch_1.pth")["meta"]
    assert meta["iter"] == 4 and len(meta["trained_on"]) == 2 and (1, 3, 40, 40) in shapes


def test_train_with_mps_stays_on_cpu(monkeypatch):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "mps")
    assert run_short_job("train", options=["train_cfg.max_epochs=1"]) == 0


@pytest.mark.parametrize(
    ("configured", "amp", "gpu_has_bfloat16", "expected"),
    [
        ("MixedPrecisionWrapper", True, False, "AmpOptimWrapper"),
        ("OptimWrapper", True, False, "AmpOptimWrapper"),
        ("OptimWrapper", True, True, "MixedPrecisionWrapper"),
        ("OptimWrapper", False, False, "OptimWrapper"),
    ],
)
def test_select_optim_wrapper_without_bfloat16_uses_float16(
    monkeypatch, configured, amp, gpu_has_bfloat16, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(mixed_precision, "has_bfloat16", lambda _: gpu_has_bfloat16)
    assert mixed_precision.select_optim_wrapper(configured, amp) == expected


def test_before_after_hook_logs_validation_scores(capsys):
    options = ["load_from=weights.safetensors", "default_hooks.gain.type=BeforeAfterHook"]
    assert run_short_job("train", options=options) == 0
    printed = dict(re.findall(r"^(before|after) +\S+ +(\S+)", capsys.readouterr().out[-500:], re.MULTILINE))
    for label, checkpoint in (("before", "weights.safetensors"), ("after", "new/best.pth")):
        assert run_short_job("test", checkpoint, "--json", f"{label}.json") == 0
        scores = json.loads(Path(f"{label}.json").read_text())["results"][0]["scores"]
        assert printed[label] == f"{scores['Sm']:.4f}"
    assert printed["before"] != printed["after"]


def test_default_hook_set_to_none_is_disabled():
    Path("hooked.py").write_text(
        '_base_ = "config.py"\ndefault_hooks = dict(gain=dict(type="BeforeAfterHook"))'
    )
    runner = SafeRunner.from_cfg(load_config("hooked.py", {"default_hooks.gain": None}, work_dir="new"))
    hook_names = {type(hook).__name__ for hook in runner.hooks}
    assert "BeforeAfterHook" not in hook_names and "SafeCheckpointHook" in hook_names


def test_demo_trains_tests_and_writes_visualizations(monkeypatch):
    Path("short.py").write_text('_base_ = "config.py"\ntrain_dataloader = dict(dataset=dict(repeat=1))')
    monkeypatch.setattr("wigseg.cli.demo.CONFIG_NAME", "short.py")
    monkeypatch.setattr("wigseg.cli.demo.SPLIT_SIZES", {"train": (3, (96, 128)), "test": (2, (96, 128))})
    small_model = INCLUDED_MODELS["default"]._replace(weights_path=Path("weights.safetensors"))
    monkeypatch.setitem(INCLUDED_MODELS, "default", small_model)
    assert run_cli("demo") == run_cli("demo") == 0
    results, row = (read_image(f"work_dirs/demo/{name}.png").rgb for name in ("results", "photo"))
    assert results.shape[:2] == (2 * 100, 4 * 132)  # Two scenes, with four padded panels each.
    image, mask, _ = np.hsplit(row, 3)
    assert np.array_equal(mask[..., 0], Predictor()(image))


@pytest.mark.parametrize("seed", range(4))
def test_split_photo_strided_view_matches_copy(seed):
    np.random.seed(seed)
    image, mask = make_scene((300, 401), seed)
    cropped = Reframe(trim=1, most=0.2, flip=seed % 2)({"img": image, "mask": mask})
    assert np.shares_memory(cropped["img"], image) and 0.36 * mask.size <= cropped["mask"].size < mask.size
    copied = {key: plane.copy() for key, plane in cropped.items()}
    stacked = torch.from_numpy(np.dstack([copied["img"], copied["mask"]])).permute(2, 0, 1)[None]
    as_predicted = resize_images(stacked, (32, 32))[0].permute(1, 2, 0).numpy().astype(int)

    np.random.seed(seed)
    actual = SplitPhoto(32, crops=6, crop_size=48)(cropped)
    np.random.seed(seed)
    expected = SplitPhoto(32, crops=6, crop_size=48)(copied)
    assert np.abs(actual["view"] - as_predicted[..., :3]).max() <= 1
    assert np.abs(actual["view_mask"] - as_predicted[..., 3]).mean() < 1
    for crop, expected_crop in zip(actual["crops"], expected["crops"], strict=True):
        assert crop.box == expected_crop.box
        assert np.abs(crop.image.astype(int) - expected_crop.image).max() <= 1
        assert np.abs(crop.mask.astype(int) - expected_crop.mask).mean() < 0.5


def test_train_leaves_no_worker_process():
    before = set(multiprocessing.active_children())
    assert run_short_job("train", options=["train_cfg.max_epochs=1", "train_dataloader.num_workers=2"]) == 0
    assert set(multiprocessing.active_children()) <= before


def test_blend_back_hook_interpolates_initial_and_final_weights(first_release):
    final_weights = {}
    for keep in (0, 0.25):
        Path("config.py").write_text(
            Path("config.py").read_text() + f"\ncustom_hooks = [dict(type='BlendBackHook', keep={keep})]"
        )
        options = ["load_from=weights.safetensors", "train_cfg.max_epochs=1"]
        assert run_short_job("train", options=options, work_dir=f"keep{keep}") == 0
        final_weights[keep] = torch.load(f"keep{keep}/best.pth")["state_dict"]
    name, initial_weights = "decoder.join.conv.weight", read_weights("weights.safetensors")
    assert not torch.allclose(final_weights[0][name], initial_weights[name].float())
    torch.testing.assert_close(
        final_weights[0.25][name], 0.75 * final_weights[0][name] + 0.25 * initial_weights[name].float()
    )
