import os
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from tests.helpers import ROOT, TINY_RUN_OPTIONS, disable_config_formatting, run_cli, write_samples
from wigseg.cli.startup import freeze_imported_objects

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # On a GPU too, float32 is compared as float32.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with freeze_imported_objects():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def import_models():
    import wigseg.models  # noqa: F401

    disable_config_formatting()


@pytest.fixture(autouse=True)
def reset_global_state():
    import torch
    from mmengine.logging import MMLogger
    from mmengine.registry import init_default_scope

    torch.manual_seed(0)
    # mmengine writes to the log file of the latest run, which an earlier test may have closed.
    MMLogger._instance_dict.clear()
    init_default_scope("mmseg")


@pytest.fixture(scope="session")
def reference_data_root():
    if "WIGSEG_REFERENCE_DATA" not in os.environ:
        pytest.skip("WIGSEG_REFERENCE_DATA is not set")
    return Path(os.environ["WIGSEG_REFERENCE_DATA"])


def create_once(tmp_path_factory, name, write):
    """Return a directory that `write` fills once for all of xdist's workers."""
    root = tmp_path_factory.getbasetemp()
    path = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write(path)
    return path


@pytest.fixture(scope="session")
def dataset_root(tmp_path_factory):
    def write_dataset(root):
        write_samples(root / "train/images", root / "train/masks", 10)
        write_samples(root / "test/images", root / "test/masks", 3, seed=1)

    return create_once(tmp_path_factory, "pairs", write_dataset)


@pytest.fixture(scope="session")
def trained_work_dir(dataset_root, tmp_path_factory):
    """The work directory of a small model that is trained to segment the synthetic scenes."""

    def train_model(work_dir):
        options = ["train_dataloader.dataset.repeat=8", "train_cfg.max_epochs=3", "train_cfg.val_interval=1"]
        options.append("optim_wrapper.optimizer.lr=0.01")
        flags = ["--data", dataset_root, "--work-dir", work_dir, *TINY_RUN_OPTIONS, *options]
        assert run_cli("train", "demo", *flags) == 0

    return create_once(tmp_path_factory, "trained", train_model)


@pytest.fixture
def first_release(tmp_path, monkeypatch):
    """Change to a directory of files that wigseg 0.1.0 wrote; tests/test_first_release.py lists them."""
    zipfile.ZipFile(ROOT / "tests/format_1.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def onnx_path(tmp_path_factory):
    """An export of lite."""

    def export_model(directory):
        assert run_cli("export", directory / "lite.onnx", "--model", "lite") == 0

    return create_once(tmp_path_factory, "onnx", export_model) / "lite.onnx"
