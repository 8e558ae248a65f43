import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmseg.registry import MODELS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import TINY_RUN_OPTIONS, run_cli
from wigseg import Predictor, WigsegError
from wigseg.engine import MuonAdamW, SafeRunner, WarmupCosineLR
from wigseg.engine.config.loading import load_config
from wigseg.io.masks import read_prediction


def read_scores(path):
    return json.loads(path.read_text())["results"][0]["scores"]


def test_train_writes_checkpoints_visualizations_and_tensorboard_events(trained_work_dir):
    assert sorted(path.name for path in trained_work_dir.glob("*.pth")) == [
        "best.pth",
        "epoch_2.pth",
        "epoch_3.pth",
    ]
    assert list(trained_work_dir.glob("*/vis_data/vis_image/val_0_*.png"))
    events = EventAccumulator(str(next(trained_work_dir.glob("*/vis_data")))).Reload()
    best = torch.load(trained_work_dir / "best.pth", weights_only=True)["meta"]["scores"]["Sm"]
    assert best == pytest.approx(max(event.value for event in events.Scalars("Sm")))
    assert "val_0" in events.Tags()["images"]


def test_test_evaluate_and_predict_commands_agree(trained_work_dir, dataset_root, tmp_path, capsys):
    outputs = [
        "--out",
        tmp_path / "masks",
        "--json",
        tmp_path / "test.json",
        "--show-dir",
        tmp_path / "shown",
    ]
    common = ["--data", dataset_root, "--work-dir", tmp_path, "--sets", "test", "train"]
    assert run_cli("test", "demo", trained_work_dir / "best.pth", *common, *outputs) == 0
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("test (3 images)", "train (10 images)", "skipping confident tiles")
    )
    scores = read_scores(tmp_path / "test.json")
    assert list(scores)[:4] == ["MAE", "Sm", "Em", "BDE"] and scores["Sm"] > 0.8
    run_cli(
        "evaluate", tmp_path / "masks/test", dataset_root / "test/masks", "--json", tmp_path / "evaluate.json"
    )
    assert json.loads((tmp_path / "evaluate.json").read_text()) == scores
    predicted = Predictor(trained_work_dir / "best.pth")(dataset_root / "test/images/0.jpg")
    assert np.array_equal(predicted, read_prediction(tmp_path / "masks/test/0.png"))
    assert len(list(tmp_path.glob("shown/test/*.png"))) == 3


def test_test_command_flags_reach_model_and_report(trained_work_dir, dataset_root, tmp_path):
    flags = [
        "--dense",
        "--tta-scales",
        1,
        1.5,
        "--weighted-f",
        "--hce",
        "--matting",
        "--precision",
        "float32",
    ]
    flags += ["--precision", "float32", "--json", tmp_path / "s.json"]
    assert (
        run_cli(
            "test",
            "demo",
            trained_work_dir / "best.pth",
            "--data",
            dataset_root,
            "--work-dir",
            tmp_path,
            *flags,
        )
        == 0
    )
    inference = json.loads((tmp_path / "s.json").read_text())["inference"]
    assert (inference["dense"], inference["flip"], inference["precision"]) == (True, True, "float32")
    assert read_scores(tmp_path / "s.json")["Fm_weighted"] > 0.6
    assert inference["scales"] == [1, 1.5] and {"HCE", "Conn"} <= read_scores(tmp_path / "s.json").keys()


def test_runner_rejects_more_processes_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(WigsegError, match="2 processes need a GPU each"):
        SafeRunner.from_cfg(load_config("demo", launcher="pytorch"))


def test_train_existing_work_dir_needs_resume(trained_work_dir, dataset_root, tmp_path, capsys):
    work_dir = shutil.copytree(trained_work_dir, tmp_path / "moved")
    before = torch.load(work_dir / "epoch_3.pth")
    command = [
        "train",
        "demo",
        "--data",
        dataset_root,
        "--work-dir",
        work_dir,
        *TINY_RUN_OPTIONS,
        "train_cfg.max_epochs=4",
    ]
    command.append("train_dataloader.dataset.repeat=8")
    assert run_cli(*command) == 1
    assert "--resume" in capsys.readouterr().err
    assert run_cli(*command, "--resume") == 0
    after = torch.load(work_dir / "epoch_4.pth")
    assert after["meta"]["iter"] == after["optimizer"]["state"][0]["step"] == before["meta"]["iter"] * 4 // 3
    assert (trained_work_dir / "epoch_2.pth").exists() and not (work_dir / "epoch_2.pth").exists()


def test_train_missing_dataset_writes_nothing(tmp_path, capsys):
    assert run_cli("train", "wignet_grafting_uhrsd", "--data", tmp_path, "--work-dir", tmp_path / "run") == 1
    assert "UHRSD_TR/image" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("warmup", [0, 0.5])
def test_warmup_cosine_lr_rises_then_decays(warmup):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2)
    scheduler, rates = WarmupCosineLR(optimizer, warmup, end=100, by_epoch=False), []
    for _ in range(100):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert np.argmax(rates) == 100 * warmup and max(rates) == pytest.approx(2, abs=0.01)
    assert np.mean(rates) == pytest.approx(1) and rates[-1] < 0.01


def test_muon_adamw_matches_torch_muon_and_adamw():
    # Wide, tall and square, some of which share a batch; then a narrow one, a vector and a scalar.
    shapes = [(32, 8, 3, 3), (32, 8, 3, 3), (96, 32), (32, 32), (32, 16, 1, 1), (4, 64), (32,), ()]
    weights = [torch.randn(shape) for shape in shapes]
    weights[1] = weights[1].contiguous(memory_format=torch.channels_last)
    starts = [weight.flatten(1) if index < 5 else weight for index, weight in enumerate(weights)]
    starts, copies = ([start.clone() for start in starts] for _ in range(2))
    rates = [{"lr": 0.01 * (1 + index % 3 // 2), "weight_decay": 0.1} for index in range(len(shapes))]
    muon_adamw = MuonAdamW(
        [{"params": [weight], **rate} for weight, rate in zip(weights, rates, strict=True)]
    )
    muon = partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")
    reference_optimizers = [
        (muon if i < 5 else torch.optim.AdamW)([copies[i]], **rate) for i, rate in enumerate(rates)
    ]
    for _ in range(4):
        for index, (weight, copy) in enumerate(zip(weights, copies, strict=True)):
            weight.grad = torch.randn_like(weight) * 10**-index
            copy.grad = weight.grad.reshape(copy.shape).clone()
        for optimizer in (muon_adamw, *reference_optimizers):
            optimizer.step()
        muon_adamw.load_state_dict(muon_adamw.state_dict())
    for index, (weight, copy, start) in enumerate(zip(weights, copies, starts, strict=True)):
        assert (weight.reshape(copy.shape) - copy).norm() <= (0.05 if index < 5 else 0) * (
            copy - start
        ).norm()


def test_muon_adamw_reference_model_step_takes_under_600_operators():
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            self.count += not operator.is_view
            if operator is torch.ops.aten.baddbmm.out:  # It takes seconds, and the count needs no result.
                return options["out"]
            return operator(*arguments, **options or {})

    config = load_config("wignet_grafting_uhrsd")
    model = MODELS.build(config.model)
    optimizer = build_optim_wrapper(model, config.optim_wrapper).optimizer
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    for _ in range(2):  # The first step also creates the state.
        with Counter() as counter:
            optimizer.step()
    assert 0 < counter.count < 600
