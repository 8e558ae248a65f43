import errno
import gc
import multiprocessing
import os
import random
import shutil
import time
from pathlib import Path

import pytest
import torch

from tests.fork_server import run_preloaded
from tests.helpers import ROOT, TINY_RUN_OPTIONS, disable_config_formatting, run_cli
from wigseg import Predictor, WigsegError
from wigseg.checkpoints.formats import read_checkpoint
from wigseg.engine.checkpoint_directory import CheckpointDirectory
from wigseg.models import GraftingSegmentor


def build_train_command(dataset_root, work_dir, *options):
    return ["train", "demo", "--data", dataset_root, "--work-dir", work_dir, *TINY_RUN_OPTIONS, *options]


def train_with_slow_disk(arguments):
    os.fsync = lambda _: time.sleep(0.05)  # So that the process can be killed during a save.
    run_cli(*arguments)


def wait_until(condition, process):
    deadline = time.monotonic() + 90
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.015)


def kill_training_repeatedly(dataset_root, work_dir):
    def get_last_epoch():
        saved = CheckpointDirectory(work_dir).list_periodic_paths()
        return int(saved[-1].stem.split("_")[1]) if saved else 0

    context, rng, work_dir = multiprocessing.get_context("fork"), random.Random(0), Path(work_dir)
    disable_config_formatting()
    # Each attempt inherits the modules and the compiled kernels that this run loads.
    assert run_cli(*build_train_command(dataset_root, work_dir / "warmup")) == 0
    gc.freeze()
    command = [
        *build_train_command(dataset_root, work_dir, "train_cfg.max_epochs=999", "train_cfg.val_interval=2"),
        "--resume",
    ]
    for attempt in range(10):
        start_epoch = get_last_epoch()
        process = context.Process(target=train_with_slow_disk, args=(command,))
        process.start()
        try:
            wait_until(lambda start_epoch=start_epoch: get_last_epoch() > start_epoch, process)
            if attempt % 2:
                wait_until(
                    lambda: any(
                        path.stat().st_size > 1e5 for path in work_dir.glob(".*.partial") if path.exists()
                    ),
                    process,
                )
            else:
                time.sleep(rng.uniform(0, 0.4))
        finally:
            process.kill()
            process.join()
        for path in work_dir.glob("*.pth"):
            read_checkpoint(path)
        last = read_checkpoint(CheckpointDirectory(work_dir).list_periodic_paths()[-1])
        assert last["optimizer"]["state"][0]["step"] == last["meta"]["iter"] == 2 * get_last_epoch()


def test_train_killed_repeatedly_keeps_valid_checkpoints(dataset_root, tmp_path):
    script = "import sys; from tests.test_faults import *; kill_training_repeatedly(*sys.argv[1:])"
    # Neither CUDA nor a thread pool works in a forked process.
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    run_preloaded("-c", script, dataset_root, tmp_path, cwd=ROOT, env=environment)


def test_train_full_disk_keeps_existing_checkpoints(
    trained_work_dir, dataset_root, tmp_path, monkeypatch, capsys
):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    work_dir = shutil.copytree(trained_work_dir, tmp_path / "run")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert run_cli(*build_train_command(dataset_root, work_dir, "train_cfg.max_epochs=4"), "--resume") == 1
    assert "No space left on device" in capsys.readouterr().err
    assert {p.name: p.read_bytes() for p in work_dir.glob("*.p[ta]*")} == {
        p.name: p.read_bytes() for p in trained_work_dir.glob("*.pth")
    }


def test_train_non_finite_loss_saves_no_checkpoint(dataset_root, tmp_path, capsys):
    assert run_cli(*build_train_command(dataset_root, tmp_path, "optim_wrapper.optimizer.lr=1e30")) == 1
    assert "so training stops" in capsys.readouterr().err and not list(tmp_path.glob("*.pth"))


def test_train_truncated_image_in_worker_prints_no_traceback(dataset_root, tmp_path, capsys):
    data = shutil.copytree(dataset_root, tmp_path / "data")
    for path in data.glob("train/images/*"):
        path.write_bytes(path.read_bytes()[:900])
    assert run_cli(*build_train_command(data, tmp_path / "run", "train_dataloader.num_workers=1")) == 1
    message = capsys.readouterr().err
    assert "truncated" in message and "Traceback" not in message


def test_predict_and_test_out_of_memory_print_cause(
    trained_work_dir, dataset_root, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(GraftingSegmentor, "extract_feat", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert (
        run_cli(
            "predict",
            dataset_root / "test/images/0.jpg",
            "-o",
            tmp_path,
            "--checkpoint",
            trained_work_dir / "best.pth",
        )
        == 1
    )
    assert (
        run_cli("test", "demo", trained_work_dir / "best.pth", "--data", dataset_root, "--work-dir", tmp_path)
        == 1
    )
    assert capsys.readouterr().err.lower().count("not enough memory") == 2


@pytest.mark.parametrize(
    ("write_invalid", "cause"),
    [
        (lambda path, valid: None, "no such checkpoint"),
        (lambda path, valid: path.write_bytes(valid.read_bytes()[:-999]), "truncated"),
        (lambda path, valid: path.write_text("<html>"), "not a checkpoint"),
        (lambda path, valid: torch.save({"weight": torch.ones(1)}, path), "not a saliency model"),
        (lambda path, valid: torch.save({"state_dict": 3}, path), "not a checkpoint"),
        (lambda path, valid: torch.save({"state_dict": {}, "meta": {"format_version": 2}}, path), "Upgrade"),
        (lambda path, valid: torch.save(torch.load(valid) | {"state_dict": {}}, path), "missing"),
    ],
)
def test_predictor_invalid_checkpoint_raises_with_name_and_cause(
    trained_work_dir, tmp_path, write_invalid, cause
):
    write_invalid(tmp_path / "bad.pth", trained_work_dir / "best.pth")
    with pytest.raises(WigsegError, match=f"bad.pth: .*{cause}"):
        Predictor(tmp_path / "bad.pth")


class PickledCall:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_checkpoint_embedded_code_is_never_executed(trained_work_dir, dataset_root, tmp_path):
    marker, path = tmp_path / "ran", tmp_path / "epoch_3.pth"
    for payload in (PickledCall(os.mkdir, str(marker)), PickledCall(getattr, torch.ones(1), "numpy")):
        torch.save(torch.load(trained_work_dir / "epoch_3.pth") | {"extra": payload}, path)
        with pytest.raises(WigsegError, match="run"):
            read_checkpoint(path)

    for backbone in (
        {"type": "os.makedirs", "name": str(marker)},
        {"type": "TimmEncoder", "name": "local-dir:x", "out_indices": [0]},
    ):
        checkpoint = torch.load(trained_work_dir / "epoch_3.pth")
        checkpoint["meta"]["model"]["context"]["backbone"] = backbone
        checkpoint["meta"]["config"] = checkpoint["meta"]["cfg"] = f"open({str(marker)!r}, 'w')"
        torch.save(checkpoint, path)
        with pytest.raises(WigsegError, match=r"not registered|not the name"):
            Predictor(path)
    assert run_cli(*build_train_command(dataset_root, tmp_path, "train_cfg.max_epochs=4"), "--resume") == 0
    assert not marker.exists()


@pytest.mark.parametrize(("text", "cause"), [("", "no model"), ("model = dict(", "line 1")])
def test_train_invalid_config_prints_cause(tmp_path, capsys, text, cause):
    (tmp_path / "mine.py").write_text(text)
    assert run_cli("train", tmp_path / "mine.py") == 1
    assert cause in capsys.readouterr().err
