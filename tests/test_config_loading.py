"""Finding configs, overriding their values, and importing users' modules."""

import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import run_cli, run_python, run_short_job
from wigseg import WigsegError
from wigseg.checkpoints.formats import read_checkpoint, to_portable_config
from wigseg.checkpoints.model_names import DEFAULT_MODEL_URL
from wigseg.config_files import find_config, list_included_configs
from wigseg.engine.config.aliases import fill_split_transforms, find_split_transforms
from wigseg.engine.config.loading import load_config
from wigseg.engine.loaders import resolve_automatic_sizes

PIPELINE = "train_dataloader.dataset.pipeline"
SET_ARGUMENT = f"""
pipeline = _base_.{PIPELINE}
pipeline[2].update(crop_size=96)
train_dataloader = dict(dataset=dict(pipeline=pipeline))
"""


def write_config_chain(directory, *texts):
    """Write configs that each inherit from the previous one; the first from `demo` (crop_size=128)."""
    base = "wigseg::demo"
    for index, text in enumerate(texts):
        (directory / f"{index}.py").write_text(f"_base_ = {base!r}\n{text}\n")
        base = str(directory / f"{index}.py")
    return base.removeprefix("wigseg::")


def resolve_crop_size(config):
    fill_split_transforms(config.train_dataloader, config, config.model)
    return next(find_split_transforms(config.train_dataloader))["crop_size"]


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ([], {}, 128),
        ([], {"crop_size": 64}, 64),
        ([], {f"{PIPELINE}.2.crop_size": 48}, 48),
        ([], {f"{PIPELINE}.SplitPhoto.crop_size": 48}, 48),
        (["crop_size = 256"], {}, 256),
        (["crop_size = 256"], {f"{PIPELINE}.2.crop_size": 48}, 48),
        ([SET_ARGUMENT], {}, 96),
        ([SET_ARGUMENT], {"crop_size": 128}, 128),
        (["crop_size = 256", SET_ARGUMENT], {}, 96),
        ([SET_ARGUMENT + "crop_size = 96"], {}, 96),
        ([SET_ARGUMENT + "crop_size = 128"], {}, 96),
        ([SET_ARGUMENT, "crop_size = 256"], {}, 96),
        ([], {"crop_size": 64, f"{PIPELINE}.2.crop_size": 48}, 48),
    ],
)
def test_crop_size_follows_precedence_rule(tmp_path, files, options, expected):
    config = load_config(write_config_chain(tmp_path, *files), options)
    config.dump(tmp_path / "saved.py")
    assert resolve_crop_size(config) == resolve_crop_size(load_config(tmp_path / "saved.py")) == expected


@pytest.mark.parametrize(("options", "expected"), [({}, 48), ({"crop_size": 40}, 40)])
def test_crop_size_in_format_1_run_config_is_kept_or_overridden(first_release, options, expected):
    assert resolve_crop_size(load_config("config.py", options)) == expected


def test_crop_size_overridden_by_argument_is_logged(tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr("wigseg.engine.config.aliases.print_log", lambda text, _: messages.append(text))
    resolve_crop_size(load_config(write_config_chain(tmp_path, SET_ARGUMENT, "crop_size = 256")))
    assert messages == ["SplitPhoto.crop_size=96 overrides crop_size=256"]


def test_crop_size_without_split_transform_raises():
    with pytest.raises(WigsegError, match="crop_size=64: the training pipeline has no SplitPhoto"):
        load_config("fpn_wignet_cityscapes", {"crop_size": 64})


def test_overrides_change_and_remove_list_items_by_type():
    options = {
        "model.losses.CoarseLoss": None,
        "model.losses.EdgeLoss.weight": 2,
        "model.losses.4.weight": 3,
        f"{PIPELINE}.Augment.transforms.ToGray.p": 0,
        "val_dataloader.dataset.pipeline.LoadPair": None,
    }
    config = load_config("demo", options)
    weights = {loss.type: loss.get("weight") for loss in config.model.losses}
    assert "CoarseLoss" not in weights and (weights["EdgeLoss"], weights["GradientLoss"]) == (2, 3)
    assert config.train_dataloader.dataset.pipeline[3].transforms[2] == {"type": "ToGray", "p": 0}
    assert len(config.test_dataloader.dataset.pipeline) == len(config.val_dataloader.dataset.pipeline) + 1


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("crop_sise=64", "Did you mean crop_size?"),
        ("train_pipeline.2.crop_size=64", "only a variable"),
        (f"{PIPELINE}.SplitFoto.crops=1", "2 SplitPhoto"),
        (f"{PIPELINE}.Augment.p=1", "2 times"),
        (f"{PIPELINE}.9.p=1", "there is no 9"),
        (f"{PIPELINE}.SplitPhoto.crop=1", "sets crop, which SplitPhoto"),
        (f"{PIPELINE}.1.transforms.HorizontalFlip.prob=1", "no parameter 'prob'"),
        ("model.view_sise=64", "sets view_sise"),
        ("model.view_size.x=64", "neither a dict nor a list"),
        ("model.losses.EdgeLoss.weight=1", "no list losses"),
        ("model.type=Mine", "--import"),
        ("train_cfg.max_epoch=1", "sets max_epoch"),
        ("randomness.sed=1", "sets sed"),
        ("default_hooks.checkpoint.save_bset=MAE", "sets save_bset"),
    ],
)
def test_train_invalid_override_reports_cause(first_release, capsys, option, message):
    assert run_short_job("train", options=[option]) == 1
    assert message in capsys.readouterr().err


def test_load_config_rejects_misspelled_alias_but_not_variable(tmp_path):
    with pytest.raises(WigsegError, match="Did you mean crop_size"):
        load_config(write_config_chain(tmp_path, "cropsize = 64"))
    variable = "crop_sizes = (64,)\nmodel = dict(train_cfg=dict(crop_sizes=crop_sizes))"
    assert resolve_crop_size(load_config(write_config_chain(tmp_path, variable))) == 128


def test_train_help_describes_every_config_without_torch():
    script = "import sys, wigseg.cli as cli\ntry: cli.main(['train', '--help'])\nfinally: print(*sys.modules)"
    *lines, modules = run_python("-c", script).splitlines()
    assert not {"torch", "mmengine"} & set(modules.split())
    described = {words[0] for line in lines if len(words := line.split()) > 3}
    assert {"finetune", "shipped_2_detail", "ablation_cnn"} <= list_included_configs().keys() <= described


def test_find_config_accepts_name_and_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["ablation_cnn", "configs/ablation_cnn.py", "configs/ablations/ablation_cnn.py"]
    assert {find_config(name) for name in names} == {list_included_configs()["ablation_cnn"]}
    with pytest.raises(WigsegError, match="no such config"):
        find_config("project/ablation_cnn.py")


def test_finetune_config_matches_default_model():
    stored, configured = (
        read_checkpoint(DEFAULT_MODEL_URL)["meta"]["model"],
        to_portable_config(load_config("finetune").model),
    )
    assert configured.pop("train_cfg").items() <= stored.pop("train_cfg").items()
    assert configured == stored


@pytest.mark.parametrize(
    ("has_gpu", "cpu_count", "process_count", "expected"), [(1, 32, 4, 7), (1, 1, 1, 1), (0, 8, 1, 2)]
)
def test_resolve_automatic_sizes_auto_follows_cpu_count(
    monkeypatch, has_gpu, cpu_count, process_count, expected
):
    monkeypatch.setattr("os.process_cpu_count", lambda: cpu_count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(process_count))
    assert (
        resolve_automatic_sizes(load_config("wignet_grafting_uhrsd").train_dataloader)["num_workers"]
        == expected
    )


CUSTOM_MODULE = """
from mmseg.registry import MODELS
from wigseg.models import GraftingSegmentor
from wigseg.models.losses import MaskLoss

MODELS.register_module("{name}", module=type("{name}", ({base},), {{}}))
"""


@pytest.fixture
def unload_custom_modules(monkeypatch):
    """A function that undoes the import of the modules `custom_model` and `custom_loss`."""
    from mmseg.registry import MODELS

    def unload_custom_modules():
        for module, class_name in (("custom_model", "CustomModel"), ("custom_loss", "CustomLoss")):
            sys.modules.pop(module, None)
            MODELS.module_dict.pop(class_name, None)

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield unload_custom_modules
    unload_custom_modules()


def test_custom_model_needs_import_and_custom_loss_only_in_training(
    first_release, unload_custom_modules, capsys
):
    Path("custom_model.py").write_text(CUSTOM_MODULE.format(name="CustomModel", base="GraftingSegmentor"))
    Path("project").mkdir()
    Path("project/custom_loss.py").write_text(CUSTOM_MODULE.format(name="CustomLoss", base="MaskLoss"))
    Path("project/run.py").write_text(
        '_base_ = "../config.py"\ncustom_imports = dict(imports=["custom_model", "custom_loss"])\n'
        'model = dict(type="CustomModel", losses=[dict(type="CustomLoss")], train_cfg=dict(_delete_=True))\n'
        "train_dataloader = dict(dataset=dict(repeat=1))"
    )
    assert run_cli("train", "project/run.py", "--data", "pairs", "--work-dir", "custom") == 0
    commands = [
        ["test", "config.py", "custom/best.pth", "--data", "pairs"],
        ["predict", "pairs/images/0.png", "-o", "out", "--checkpoint", "custom/best.pth"],
        ["export", "custom.safetensors", "--checkpoint", "custom/best.pth"],
    ]
    for command, module in zip(
        commands, ["custom_model", "custom_model.py", Path("custom_model.py").absolute()], strict=True
    ):
        unload_custom_modules()
        assert run_cli(*command) == 1 and "--import" in capsys.readouterr().err
        assert "custom_model" not in sys.modules
        assert run_cli(*command, "--import", module, "--import", "custom_model") == 0
        assert "custom_loss" not in sys.modules


@pytest.mark.parametrize(
    ("module", "message"),
    [("absent", "no such module"), ("absent.py", "no such file"), ("json.py", "name of another module")],
)
def test_import_flag_invalid_module_reports_cause(tmp_path, monkeypatch, capsys, module, message):
    monkeypatch.chdir(tmp_path)
    Path("json.py").touch()
    assert run_cli("train", "demo", "--import", module) == 1
    assert message in capsys.readouterr().err
