import json
import os

import torch

from tests.fork_server import run_preloaded
from tests.test_training import read_scores

TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
    "--master-port=29731",
]
# Without randomness and batch statistics, two batches of four give the gradient of one batch of eight.
DETERMINISTIC_CONFIG = """
_base_ = "wigseg::demo"
model = dict(view_size=64, detail=None, context_head=dict(dropout=0), test_cfg=dict(precision="float32"))
model.update(context=dict(backbone=dict(name="test_resnet")))
crops_per_photo = 0
steps = [dict(type="LoadPair"), dict(type="SplitPhoto"), dict(type="PackCrops")]
train_dataloader = dict(dataset=dict(pipeline=steps))
optim_wrapper = dict(_delete_=True, type="OptimWrapper", optimizer=dict(type="SGD", lr=0.05))
train_cfg = dict(max_epochs=3, val_interval=3)
custom_hooks = [dict(type="FreezeNorms")]
custom_imports = dict(imports=["freeze_norms"])
"""
FREEZE_NORMS = """
import torch
from mmengine.hooks import Hook
from mmseg.registry import HOOKS

@HOOKS.register_module()
class FreezeNorms(Hook):
    def before_train(self, runner):
        if runner.rank == 0:
            torch.save(runner.unwrapped_model.state_dict(), f"{runner.work_dir}/start.pt")

    def before_train_iter(self, runner, **_):
        for module in runner.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eval()
"""
TRAIN_AND_TEST = """
import sys
from wigseg.cli import main
data_root, name, batch = sys.argv[1:]
common = ["--data", data_root, "--work-dir", name]
assert not main(["train", "run.py", *common, "--cfg-options", f"train_dataloader.batch_size={batch}"])
assert not main(["test", "run.py", "two/best.pth", *common, "--json", f"{name}.json"])
"""


def test_distributed_run_matches_single_process(dataset_root, tmp_path):
    for name, text in (
        ("run", DETERMINISTIC_CONFIG),
        ("freeze_norms", FREEZE_NORMS),
        ("both", TRAIN_AND_TEST),
    ):
        (tmp_path / f"{name}.py").write_text(text)
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # So that sums round alike.
    if torch.cuda.device_count() < 2:
        env["CUDA_VISIBLE_DEVICES"] = ""
    run_preloaded(*TORCHRUN, "both.py", dataset_root, "two", 4, cwd=tmp_path, env=env, timeout=200)
    run_preloaded("-c", TRAIN_AND_TEST, dataset_root, "one", 8, cwd=tmp_path, env=env, timeout=200)

    single, distributed = (torch.load(tmp_path / name / "epoch_3.pth") for name in ("one", "two"))
    assert single["meta"]["iter"] == distributed["meta"]["iter"] == 3
    start = torch.load(tmp_path / "one/start.pt", map_location="cpu")
    start, single, distributed = (
        torch.cat([weight.flatten() for weight in state.values()])
        for state in (start, single["state_dict"], distributed["state_dict"])
    )
    assert (distributed - single).norm() < 0.01 * (single - start).norm()
    assert json.loads((tmp_path / "two.json").read_text())["results"][0]["images"] == 3
    assert read_scores(tmp_path / "two.json") == read_scores(tmp_path / "one.json")
