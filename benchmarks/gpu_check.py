"""Check each GPU code path, offline, and print the results."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import networks
from benchmarks.gpu_inference import check_included_models
from benchmarks.measure import Case, measure_case
from wigseg import Predictor
from wigseg.datasets.synthetic.generate import generate_dataset
from wigseg.engine.config.loading import load_config
from wigseg.engine.training import run_training

ROOT = Path(__file__).parent.parent
# The test files that use a GPU if there is one.
TEST_NAMES = ("first_release", "runs", "profile", "training", "distributed", "gpu_path", "pipeline")
TESTS = [f"tests/test_{name}.py" for name in TEST_NAMES]
MAX_DIFFERENCES = {"float32": 0.001, "auto": 0.005}  # From the CPU's float32 mask, as a mean from 0 to 1.


class Settings(NamedTuple):
    device: str
    step_count: int
    training_shape: tuple[int, int]
    test_shape: tuple[int, int]
    overrides: dict  # Of the reference config.
    benchmark_sizes: list[str]


GPU_SETTINGS = Settings(
    "cuda", 200, (864, 1536), (2160, 3840), {"train_dataloader.batch_size": 4}, ["256²", "4K"]
)
_DRY_RUN_OVERRIDES = {"train_dataloader.batch_size": 2, "crop_size": 64, "model.view_size": 64}
DRY_RUN_SETTINGS = Settings("cpu", 40, (120, 160), (240, 320), _DRY_RUN_OVERRIDES, ["256²"])


def _run_python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True)


def run_tests(settings: Settings, directory: Path) -> str:
    _run_python("-m", "pytest", "-q", *TESTS)
    return ", ".join(TESTS)


def check_triton(settings: Settings, directory: Path) -> str:
    if settings.device == "cpu":
        _run_python(
            "-m", "pytest", "-q", "tests/test_graph.py::test_triton_kernel_in_interpreter_matches_reference"
        )
        return "equals the reference implementation in Triton's interpreter"
    _run_python("-m", "pytest", "-q", "tests/test_graph.py::test_triton_kernel_on_gpu_matches_reference")
    return "equals the reference implementation"


def time_triton(settings: Settings, directory: Path) -> str:
    ratios = []
    for prepare, size in (
        (networks.prepare_inference, settings.benchmark_sizes[-1]),
        (networks.prepare_training, "256²"),
    ):
        case, seconds = Case("", "", size, "bfloat16", partial(prepare, networks.build_wignet)), []
        for flag in ("0", "1"):
            with patch.dict(os.environ, WIGSEG_TRITON=flag):
                seconds.append(measure_case(case, settings.device).seconds)
        ratios.append(f"{seconds[0] / seconds[1]:.2f}× in {prepare.__name__.removeprefix('prepare_')}")
    caveat = " (noise: the CPU does not use it)" if settings.device == "cpu" else ""
    return f"WiGNet-Ti's speed with Triton: {', '.join(ratios)}{caveat}"


def train_reference_config(settings: Settings, directory: Path) -> str:
    generate_dataset(directory / "train", count=25, shape=settings.training_shape)  # Five are for validation.
    overrides = settings.overrides | {
        "model.context.backbone.pretrained": False,
        "train_dataloader.dataset.repeat": settings.step_count
        * settings.overrides["train_dataloader.batch_size"]
        // 20,
        "train_cfg.max_epochs": 1,
        "default_hooks.logger.interval": settings.step_count // 10,
        "log_processor.window_size": settings.step_count // 10,
    }
    run_training(
        load_config("wignet_grafting_folder", overrides, str(directory), str(directory / "run")), amp=True
    )
    lines = next(directory.glob("run/*/vis_data/scalars.json")).read_text().splitlines()
    records = [record for record in map(json.loads, lines) if "loss" in record]
    first_loss, last_loss = records[0]["loss"], records[-1]["loss"]
    step_seconds, data_seconds = (
        statistics.median(record[key] for record in records) for key in ("time", "data_time")
    )
    summary = (
        f"loss {first_loss:.2f} to {last_loss:.2f} "
        f"in {settings.step_count} steps of {step_seconds:.2f} s ({data_seconds:.2f} s for data)"
    )
    assert last_loss < 0.85 * first_loss, summary
    return summary


def compare_masks(settings: Settings, directory: Path) -> str:
    generate_dataset(directory / "test", count=1, shape=settings.test_shape, seed=1)
    image_path, checkpoint = next((directory / "test/images").iterdir()), directory / "run/best.pth"
    expected = Predictor(checkpoint, "cpu")(image_path, precision="float32")
    predictor = Predictor(checkpoint, settings.device)
    assert np.ptp(expected) > 64, "the CPU's mask is almost constant, so the comparison would pass trivially"
    differences = {
        precision: np.abs(predictor(image_path, precision=precision).astype(int) - expected).mean() / 255
        for precision in MAX_DIFFERENCES
    }
    summary = "mean difference " + ", ".join(f"{value:.5f} in {name}" for name, value in differences.items())
    assert all(differences[name] <= max_difference for name, max_difference in MAX_DIFFERENCES.items()), (
        summary
    )
    return summary


def run_benchmarks(settings: Settings, directory: Path) -> str:
    tasks = ["--tasks", "backbone", "training", "flagship"]
    _run_python("-m", "benchmarks", "--device", settings.device, *tasks, "--sizes", *settings.benchmark_sizes)
    return "the table is above"


CHECKS: dict[str, Callable[[Settings, Path], str]] = {
    "tests": run_tests,
    "triton": check_triton,
    "triton-speed": time_triton,
    "models": lambda settings, _: check_included_models(settings.device, settings.test_shape),
    "training": train_reference_config,
    "masks": compare_masks,
    "benchmarks": run_benchmarks,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="do a small dry run on the CPU")
    parser.add_argument("--only", nargs="+", choices=list(CHECKS), help="masks needs training")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU. For a dry run on the CPU, add --rehearse.")
    settings, lines = DRY_RUN_SETTINGS if arguments.rehearse else GPU_SETTINGS, []
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as directory:
        for name in (name for name in CHECKS if name in (arguments.only or CHECKS)):
            start = time.perf_counter()
            try:
                status, summary = "ok", CHECKS[name](settings, Path(directory))
            except Exception as error:  # One run should report every failure.
                traceback.print_exc()
                status, summary = "FAILED", f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            lines.append(f"{status:7}{name:13}{time.perf_counter() - start:4.0f} s  {summary}")
    hardware = "A dry run on the CPU" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"\n{hardware}, torch {torch.__version__}", *lines, sep="\n")
    return int(any(line.startswith("FAILED") for line in lines))


if __name__ == "__main__":
    sys.exit(main())
