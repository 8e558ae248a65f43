"""Files in format 1 still open. wigseg 0.1.0 wrote those in format_1.zip, from generated samples:

config.py            the config as that run saved it, of a model with 20,000 weights
run/epoch_2.pth      its last checkpoint, with the optimizer state
weights.safetensors  the same, exported
masks/               what each of the two predicted for pairs/images/0.png
scores.json          the checkpoint's scores on all of pairs/
"""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.helpers import run_cli, run_short_job
from wigseg.io.masks import read_prediction

pytestmark = pytest.mark.usefixtures("first_release")


@pytest.mark.parametrize("file", ["run/epoch_2.pth", "weights.safetensors"])
def test_predict_format_1_file_gives_stored_mask(file):
    assert run_cli("predict", "pairs/images/0.png", "--checkpoint", file, "-o", "now", "--device", "cpu") == 0
    expected, actual = (
        read_prediction(path).astype(int) for path in (f"masks/{Path(file).stem}.png", "now/0.png")
    )
    assert expected.std() > 50 and np.abs(actual - expected).mean() / 255 <= 1e-4


def test_test_command_format_1_checkpoint_gives_stored_scores_and_keys():
    options = ["test_dataloader.dataset.split=all"]
    assert run_short_job("test", "run/epoch_2.pth", "--json", "now.json", options=options) == 0
    expected, actual = (json.loads(Path(name).read_text()) for name in ("scores.json", "now.json"))
    assert expected.pop("inference").items() <= actual["inference"].items()
    (expected_row,), (actual_row,) = expected.pop("results"), actual["results"]
    scores = expected_row.pop("scores")
    assert {key: actual_row["scores"][key] for key in scores} == pytest.approx(scores, rel=1e-3)
    assert expected_row.items() <= actual_row.items() and expected.items() <= actual.items()


def test_export_format_1_checkpoint_gives_stored_weights():
    assert run_cli("export", "now.safetensors", "--checkpoint", "run/epoch_2.pth") == 0
    expected, actual = (safetensors.torch.load_file(f"{name}.safetensors") for name in ("weights", "now"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_resume_format_1_checkpoint_keeps_optimizer_state():
    options = ["--cfg-options", "train_cfg.max_epochs=3", "train_dataloader.dataset.indices=2"]
    assert run_cli("train", "config.py", "--data", "pairs", "--work-dir", "run", "--resume", *options) == 0
    before, after = (torch.load(f"run/epoch_{epoch}.pth") for epoch in (2, 3))
    assert any("momentum" in state for state in before["optimizer"]["state"].values())
    for index, expected in before["optimizer"]["state"].items():
        actual = after["optimizer"]["state"][index]
        assert actual.keys() == expected.keys() and actual["step"] == expected["step"] + 1
        if "exp_avg_sq" in expected:  # One step can only add to 0.999 of it.
            assert (actual["exp_avg_sq"] >= 0.998 * expected["exp_avg_sq"]).all()
    assert torch.load("run/best.pth")["meta"]["scores"]["Sm"] > 0.7
