import json
from itertools import chain, pairwise
from pathlib import Path

import mmseg
import pytest
import safetensors.torch
import timm
import torch
from mmengine.config import Config
from mmseg.registry import DATASETS

from tests.fork_server import run_preloaded
from tests.helpers import (
    ROOT,
    TINY_ARCH,
    make_scene,
    run_cli,
    save_image,
    save_resnet,
    write_samples,
)
from wigseg.checkpoints.formats import MATTING_WEIGHTS_PATH, read_checkpoint, read_weights
from wigseg.config_files import find_config
from wigseg.datasets.layouts import LAYOUTS
from wigseg.engine.config.loading import DATALOADER_KEYS, load_config

SALIENCY_CONFIGS = sorted(path.stem for path in ROOT.glob("configs/*_grafting_*.py"))
TINY_DETAIL = ["model.detail.backbone.arch=None"]
TINY_DETAIL += [f"model.detail.backbone.arch.{key}={sizes}" for key, sizes in TINY_ARCH.items()]
MINIMAL_LOADER_OPTIONS = [
    "train_dataloader.batch_size=1",
    *(f"{name}_dataloader.num_workers=0" for name in ("train", "val")),
]
# On a CPU, Muon's orthogonalization takes longer than such a step.
CHEAP_STEP_OPTIONS = ["model.view_size=64", "crop_size=64", "optim_wrapper.optimizer.type=AdamW"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for layout in LAYOUTS.values():
        write_samples(root / layout.images, root / layout.masks, 3)
    for name in ("train", "test", "empty"):
        write_samples(root / name / "images", root / name / "masks", 3)
    return root


def train_and_test(config, data, work_dir, *options):
    common = ["--data", data, "--work-dir", work_dir]
    assert (
        run_cli(
            "train",
            config,
            *common,
            "--amp",
            "--cfg-options",
            "train_cfg.max_epochs=1",
            *MINIMAL_LOADER_OPTIONS,
            *options,
        )
        == 0
    )
    assert torch.load(work_dir / "epoch_1.pth")["meta"]["iter"] >= 2
    assert (
        run_cli(
            "test", config, work_dir / "best.pth", *common, "--cfg-options", "test_dataloader.num_workers=0"
        )
        == 0
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("wignet_grafting_uhrsd", []),
        ("wignet_grafting_uhrsd_plain", [*TINY_DETAIL, "model.context.backbone.name=test_resnet"]),
    ],
)
def test_reference_config_trains_and_tests(name, options, data, tmp_path):
    small = ["model.view_size=64", "train_dataloader.dataset.pipeline.2.crop_size=64", *options]
    train_and_test(name, data, tmp_path, "model.context.backbone.pretrained=False", *small)


@pytest.mark.parametrize("name", SALIENCY_CONFIGS)
def test_reference_config_variant_shares_model_and_finds_datasets(name, data):
    config, reference = (
        load_config(name, data=str(data)),
        Config.fromfile(find_config("wignet_grafting_uhrsd")),
    )
    assert config.val_dataloader.dataset.sets == config.train_dataloader.dataset.sets
    assert not set(config.test_dataloader.dataset.sets) & set(config.train_dataloader.dataset.sets)
    for key in reference.model.keys() - {"losses", "train_cfg", "test_cfg"}:
        assert config.model[key] == reference.model[key]
    for key in DATALOADER_KEYS:
        assert config[key].dataset.pipeline == reference[key].dataset.pipeline
        assert len(DATASETS.build({**config[key].dataset, "pipeline": []})) > 0


def test_pgnet_pairing_trains_and_tests(data, tmp_path):
    offline = [f"model.{branch}.backbone.pretrained=False" for branch in ("context", "detail")]
    small = ["model.train_cfg.crop_sizes=[64,96]", "model.test_cfg.resize=[96,96]", "crop_size=96"]
    small += ["model.view_size=64"]
    resize = "train_dataloader.dataset.pipeline.Augment.transforms.Resize"
    small += [f"{resize}.height=96", f"{resize}.width=96"]
    train_and_test("pgnet_pairing_uhrsd", data, tmp_path, *offline, *small)


def test_default_recipe_and_fine_tuning_train_and_test(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WIGSEG_ENCODER_DIR", str(tmp_path))
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), "model.safetensors")
    save_image(Path("data/textures/wall.jpg"), make_scene()[0])
    small = ["model.context.backbone.name=test_vit", "model.context.backbone.out_indices=[1,3,5]"]
    small += ["model.context.backbone.img_size=64", "train_dataloader.dataset.indices=2", *CHEAP_STEP_OPTIONS]
    save_resnet(Path("resnet18.tv_in1k/model.safetensors"), timm.create_model("resnet18"))
    steps = sorted(path.stem for path in ROOT.glob("configs/recipes/shipped_*.py"))
    for name in steps:
        train_and_test(name, data, Path("work_dirs", name), *small)
    assert run_cli("export", "own.safetensors", "--checkpoint", f"work_dirs/{steps[-1]}/best.pth") == 0
    train_and_test(
        "finetune",
        data,
        Path("tuned"),
        *small,
        "load_from=own.safetensors",
        "train_dataloader.dataset.repeat=1",
    )
    monkeypatch.setenv("WIGSEG_ENCODER_DIR", "nowhere")
    predict = ["predict", data / "test/images", "--checkpoint", "tuned/best.pth"]
    assert run_cli(*predict) == 1 and run_cli(*predict, "--encoder-dir", tmp_path) == 0
    elsewhere = [
        "--cfg-options",
        *(f"model.{branch}.backbone.folder={tmp_path}" for branch in ("context", "cnn")),
        "test_dataloader.num_workers=0",
    ]
    assert run_cli("test", "finetune", "tuned/best.pth", "--data", data, *elsewhere) == 0

    first, *_, fifth, last = (torch.load(f"work_dirs/{name}/best.pth")["state_dict"] for name in steps)
    assert all(torch.equal(weight, fifth[key]) for key, weight in first.items())
    changed = {key.split(".")[0] for key, weight in fifth.items() if not torch.equal(weight, last[key])}
    assert changed == {"context_head"}


def test_lite_recipe_trains_context_then_freezes_it(data, trained_work_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(Path("data/textures/wall.jpg"), make_scene()[0])
    teacher = f"model.losses.DistillationLoss.teacher={trained_work_dir / 'best.pth'}"
    steps = {
        "lite_1_context": ["model.context.backbone.pretrained=False"],
        "lite_2_distil": [teacher, "train_dataloader.dataset.pipeline.KeepWhole.size=64"],
        "lite_3_detail": ["train_dataloader.dataset.indices=2"],
    }
    for name, options in steps.items():
        train_and_test(name, data, Path("work_dirs", name), *CHEAP_STEP_OPTIONS, *options)
    first, second, third = (read_weights(f"work_dirs/{name}/best.pth", "context_head") for name in steps)
    assert all(map(torch.equal, second.values(), third.values()))
    assert not all(map(torch.equal, first.values(), second.values()))


def test_adapter_recipes_and_fine_tuning_train_in_order(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WIGSEG_ENCODER_DIR", str(tmp_path))
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), "model.safetensors")
    for name in ("textures", "backgrounds"):
        save_image(Path("data", name, "wall.jpg"), make_scene()[0])
    vit = ["model.context.backbone.name=test_vit", "model.context.backbone.out_indices=[1,5]"]
    convnext = ["model.context.backbone.name=test_convnext", "model.context.backbone.pretrained=False"]
    iterations, epochs = "train_cfg.max_iters=2", "train_cfg.max_epochs=1"
    steps = {
        "detail_pretraining": [iterations],
        "small_context": [*vit, iterations],
        "small_detail": [*vit, iterations],
        "large_context": [*vit, epochs],
        "large_detail": [*vit, epochs],
        "lite_context": [*convnext, epochs, "model.losses.DistillationLoss.channels=[48,64]"],
        "lite_detail": [*convnext, epochs],
        "finetune_small": [*vit, epochs, "load_from=work_dirs/small_detail/best.pth"],
    }
    common = ["model.train_cfg.view_sizes=[48,64]", *CHEAP_STEP_OPTIONS]
    for name, options in steps.items():
        flags = ["--data", data, "--cfg-options", *common, *MINIMAL_LOADER_OPTIONS, *options]
        assert run_cli("train", name, *flags) == 0, name
    adapters = {
        name: read_weights(f"work_dirs/{name}/best.pth").get("context.backbone.adapters.5.0.up")
        for name in steps
    }
    assert adapters["large_context"].any() and torch.equal(
        adapters["large_context"], adapters["large_detail"]
    )
    for first, second in pairwise(["small_context", "small_detail", "finetune_small"]):
        assert adapters[first].any() and not torch.equal(adapters[first], adapters[second])


def test_context_from_copies_lite_context_branch(data, tmp_path):
    options = [
        "context_from=wigseg://lite",
        *CHEAP_STEP_OPTIONS,
        "optim_wrapper.optimizer.lr=0",
        *TINY_DETAIL,
    ]
    train_and_test("wignet_grafting_duts", data, tmp_path, *options)
    for prefix in ("context", "context_head"):
        actual, expected = (read_weights(path, prefix) for path in (tmp_path / "best.pth", "wigseg://lite"))
        assert actual.keys() == expected.keys()
        assert all(torch.equal(actual[key], expected[key].float()) for key in actual)
    assert read_checkpoint(tmp_path / "best.pth")["meta"]["model"]["view_size"] == 64


def test_matting_recipe_trains_and_predict_rejects_its_weights(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(Path("data/textures/wall.jpg"), make_scene()[0])
    assert run_cli("train", "matting", "--data", data, "--cfg-options", "train_cfg.max_epochs=1") == 0
    assert run_cli("export", "own.safetensors", "--checkpoint", "work_dirs/matting/epoch_1.pth") == 0
    actual, expected = (read_checkpoint(file) for file in ("own.safetensors", MATTING_WEIGHTS_PATH))
    assert actual["meta"] == expected["meta"] and actual["state_dict"].keys() == expected["state_dict"].keys()
    assert run_cli("predict", data / "test/images", "--checkpoint", "own.safetensors") == 1


STOCK_SAMPLES = {
    "upernet_wignet_ade20k": [
        (f"images/{split}/a.jpg", f"annotations/{split}/a.png") for split in ("training", "validation")
    ],
    "fpn_wignet_cityscapes": [
        (f"leftImg8bit/{split}/c/a_leftImg8bit.png", f"gtFine/{split}/c/a_gtFine_labelTrainIds.png")
        for split in ("train", "val")
    ],
}
# Each script handles both configs, since starting an interpreter with mmseg takes longer than a run.
TRAINING_SCRIPT = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
INFERENCE_SCRIPT = """
import sys, numpy as np, wigseg
from mmseg.apis import MMSegInferencer, inference_model, init_model
from mmengine.config import Config
for config_path, checkpoint in zip(sys.argv[1::2], sys.argv[2::2]):
    config = Config.fromfile(config_path)
    config.test_pipeline[1].scale = config.test_dataloader.dataset.pipeline[1].scale = (128, 64)
    config.model.decode_head.channels = 32
    image = np.zeros((40, 60, 3), np.uint8)
    first = inference_model(init_model(config, checkpoint, device="cpu"), image).pred_sem_seg.data[0].numpy()
    second = MMSegInferencer(config, checkpoint, device="cpu")(image)["predictions"]
    print(first.shape, np.array_equal(first, second))
"""


def make_stock_arguments(root, name):
    """Return the config's path, and the flags for a small run in `root / name`."""
    options = ["train_dataloader.batch_size=2", "train_cfg.val_interval=2", "model.decode_head.channels=32"]
    options += [
        "train_dataloader.dataset.pipeline.3.crop_size=(64,64)",
        "model.data_preprocessor.size=(64,64)",
    ]
    options += [f"{key}.dataset.pipeline.1.scale=(128,64)" for key in ("val_dataloader", "test_dataloader")]
    for key in DATALOADER_KEYS:
        options += [
            f"{key}.dataset.data_root={root}",
            f"{key}.num_workers=0",
            f"{key}.persistent_workers=False",
        ]
    return str(ROOT / f"configs/{name}.py"), ["--work-dir", str(root / name), "--cfg-options", *options]


@pytest.fixture(scope="module")
def stock_root(tmp_path_factory):
    """Each stock config's data and work directory: two iterations by mmseg's script, and one by wigseg."""
    root, (image, mask) = tmp_path_factory.mktemp("stock"), make_scene()
    for image_path, mask_path in chain.from_iterable(STOCK_SAMPLES.values()):
        save_image(root / image_path, image)
        save_image(root / mask_path, 1 + mask // 255)
    script = str(Path(mmseg.__file__).parent / ".mim/tools/train.py")
    runs = [make_stock_arguments(root, name) for name in STOCK_SAMPLES]
    commands = [[script, config, *flags, "train_cfg.max_iters=2"] for config, flags in runs]
    assert run_preloaded("-c", TRAINING_SCRIPT, json.dumps(commands)).count("mIoU:") == len(runs)
    for config, flags in runs:
        assert run_cli("train", config, "--resume", *flags, "train_cfg.max_iters=3") == 0
    return root


@pytest.mark.parametrize("name", STOCK_SAMPLES)
def test_stock_config_resumes_mmseg_run_and_tests(name, stock_root, tmp_path):
    (config, flags), checkpoint = make_stock_arguments(stock_root, name), stock_root / name / "iter_3.pth"
    assert torch.load(checkpoint)["meta"]["iter"] == 3
    outputs = ["--out", tmp_path / "out", "--show-dir", tmp_path / "shown", "--overwrite"]
    # mmengine keeps one visualizer for each name, and training has taken the default name.
    visualization = ["default_hooks.visualization.interval=1", f"visualizer.name={name}"]
    assert run_cli("test", config, checkpoint, *outputs, *flags, *visualization) == 0
    assert list(tmp_path.glob("shown/vis_data/vis_image/*.png"))
    (labels,) = tmp_path.glob("out/*.png")
    user_bytes = save_image(labels, make_scene()[1]).read_bytes()
    assert run_cli("test", config, checkpoint, "--out", tmp_path / "out", *flags) == 1
    assert labels.read_bytes() == user_bytes


def test_mmseg_inference_api_loads_mmseg_and_wigseg_checkpoints(stock_root):
    arguments = []
    for name, checkpoint in zip(STOCK_SAMPLES, ("iter_2.pth", "iter_3.pth"), strict=True):
        arguments += [ROOT / f"configs/{name}.py", stock_root / name / checkpoint]
    assert run_preloaded("-c", INFERENCE_SCRIPT, *arguments).count("(40, 60) True") == 2


def test_missing_mmcv_operator_reports_cause():
    mmcv = pytest.importorskip("mmcv._ext")
    if getattr(mmcv, "__file__", None):
        pytest.skip("mmcv is compiled")
    from mmcv.ops import nms

    with pytest.raises(RuntimeError, match="compiled mmcv"):
        nms(torch.zeros(1, 4), torch.zeros(1), 0.5)
