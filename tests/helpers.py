"""conftest.py imports this module, so it defers torch: xdist's controller would wait ten seconds for it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from wigseg.cli import main
from wigseg.datasets.synthetic.scenes import generate_layout

ROOT = Path(__file__).parent.parent
TINY_ARCH = {"channels": (8, 16, 24, 32), "blocks": (2, 2, 2, 2)}
TINY_RUN_OPTIONS = [
    "--cfg-options",
    "model.view_size=64",
    "model.context.backbone.name=test_resnet",
    "model.context_head.channels=(32,16,16)",
    "model.train_cfg.rehearse=0",
    "model.test_cfg.passes=[96]",
    "model.test_cfg.tile=32",
    "crop_size=48",
    "crops_per_photo=1",
    "train_cfg.max_epochs=1",
]


def disable_config_formatting():
    """mmengine formats a run's config with yapf three times, which takes longer than most of these runs."""
    import mmengine.config.config

    mmengine.config.config.FormatCode = lambda text, **_: (text, False)


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def run_python(*arguments, **options):
    """Run a new interpreter, and return what it printed."""
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def save_resnet(path, resnet):
    import safetensors.torch

    path.parent.mkdir(exist_ok=True)
    safetensors.torch.save_file(resnet.state_dict(), path)
    return resnet


def make_scene(shape=(120, 160), seed=0):
    return generate_layout(shape, np.random.default_rng(seed))


def write_samples(image_directory, mask_directory, count, seed=0):
    for index in range(count):
        image, mask = make_scene(seed=1000 * seed + index)
        save_image(image_directory / f"{index}.jpg", image)
        save_image(mask_directory / f"{index}.png", mask)


def randomize_norms(model):
    """A new BatchNorm is the identity, which would hide an error in folding it."""
    import torch

    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                torch.nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                torch.nn.init.normal_(tensor, std=0.2)
    return model


def make_tiny_config(**overrides):
    def make_branch_config(stage_count):
        arch = {key: sizes[:stage_count] for key, sizes in TINY_ARCH.items()}
        return {"backbone": {"type": "WiGNet", "arch": arch, "always_shift": True}}

    config = {
        "type": "GraftingSegmentor",
        "view_size": 32,
        "context": make_branch_config(1),
        "context_head": {"channels": (16, 16, 8), "attention_layers": 1},
        "detail": make_branch_config(2),
        "grafting": {"window_size": 4, "heads": 2},
        "decoder": {"stride": 8, "channels": 16, "fine_channels": 8, "pixel_channels": 8},
    }
    return config | overrides


def build_tiny_segmentor(**overrides):
    from mmseg.registry import MODELS

    return MODELS.build(make_tiny_config(**overrides))


def run_short_job(command, *arguments, options=(), data="pairs", work_dir="new"):
    """Train or test the very small model of the `first_release` fixture, with one or two steps an epoch."""
    default_options = ["train_dataloader.dataset.repeat=1", "train_cfg.val_interval=1"]
    common_arguments = ["--data", data, "--work-dir", work_dir, "--cfg-options", *default_options, *options]
    return run_cli(command, "config.py", *arguments, *common_arguments)
