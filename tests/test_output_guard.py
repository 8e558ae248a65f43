"""Every command keeps the user's files and other results, and can be run again over its own result."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from mmengine.config import Config
from mmseg.registry import VISBACKENDS

from tests.helpers import ROOT, make_scene, run_cli, run_short_job, save_image
from wigseg.cli import build_parser
from wigseg.cli.test import _apply_mmseg_flags
from wigseg.engine.config.loading import load_config
from wigseg.errors import WigsegError
from wigseg.io.images import read_image
from wigseg.jobs.batch import Batch
from wigseg.jobs.output_paths import Job, plan_outputs
from wigseg.rendering.options import RenderOptions
from wigseg.selection import Prompt
from wigseg.selection.vocabulary import Vocabulary

pytestmark = pytest.mark.usefixtures("first_release")

CHECKPOINT = "--checkpoint weights.safetensors"
EVALUATE = "evaluate pairs/masks pairs/masks"
TEST = "test config.py weights.safetensors --data pairs --work-dir new"
TABLE_FLAGS = ("json", "csv", "markdown", "latex", "per-image", "html", "curves")
FAST_COMMANDS = {
    **{f"{EVALUATE} --{flag} out.csv": "out.csv" for flag in TABLE_FLAGS},
    f"export out.safetensors {CHECKPOINT}": "out.safetensors",
    "profile weights.safetensors --sizes 64x64 --repeats 1 --json out.json": "out.json",
    f"{TEST} --json out.json": "out.json",
    "generate out --count 1 --size 64x48": "out/masks/00000.png",
}
SLOW_COMMANDS = {f"export out.onnx {CHECKPOINT}": "out.onnx", "demo --work-dir out": "out/photo.png"}


@pytest.mark.parametrize(("command", "output"), (FAST_COMMANDS | SLOW_COMMANDS).items())
def test_command_user_file_at_output_is_kept(command, output):
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    Path(output).write_text("labels")
    assert run_cli(*command.split()) == 1
    assert Path(output).read_text() == "labels"


@pytest.mark.parametrize(("command", "output"), FAST_COMMANDS.items())
def test_command_rerun_replaces_own_result_until_edited(command, output):
    assert run_cli(*command.split()) == run_cli(*command.split()) == 0
    Path(output).write_bytes(edited := Path(output).read_bytes() + b"note")
    assert run_cli(*command.split()) == 1
    assert Path(output).read_bytes() == edited


def test_export_without_checkpoint_keeps_trained_weights(capsys):
    assert run_cli("export", "mine.safetensors", "--checkpoint", "run/epoch_2.pth") == 0
    for path in (Path("weights.safetensors"), Path("mine.safetensors")):
        expected = path.read_bytes()
        assert run_cli("export", path) == 1
        assert path.read_bytes() == expected
    assert capsys.readouterr().err.count("--overwrite") == 1
    assert run_cli("export", "weights.safetensors", "--overwrite") == 1
    assert run_cli("export", "mine.safetensors", "--overwrite") == 0


def test_evaluate_other_method_or_table_needs_overwrite():
    shutil.copytree("pairs/masks", "other")
    assert run_cli(*EVALUATE.split(), "--csv", "out.csv") == 0
    for command in ("evaluate other pairs/masks --csv out.csv", f"{EVALUATE} --per-image out.csv"):
        assert run_cli(*command.split()) == 1
        assert run_cli(*command.split(), "--overwrite") == 0


def test_test_command_other_checkpoint_needs_overwrite():
    assert run_short_job("test", "weights.safetensors", "--json", "out.json") == 0
    assert run_short_job("test", "run/epoch_2.pth", "--json", "out.json") == 1
    flags = ["--overwrite", "--out", "out", "--show-dir", "out"]
    assert run_short_job("test", "run/epoch_2.pth", "--json", "out.json", *flags) == 0
    assert json.loads(Path("out.json").read_text())["checkpoint"] == "run/epoch_2.pth"


@pytest.mark.parametrize("name", ["config.py", "vis_image/image_0.png"])
def test_stock_show_dir_user_file_is_kept(name):
    def write_visualizations():
        config = load_config("fpn_wignet_cityscapes", {})
        arguments = ["test", "config", "checkpoint", "--show-dir", "out"]
        _apply_mmseg_flags(config, build_parser(["test"]).parse_args(arguments))
        backend = VISBACKENDS.build({**config.visualizer.vis_backends[0], "save_dir": "out"})
        backend.add_config(Config({"seed": 1}))
        backend.add_image("image", make_scene()[0])

    write_visualizations()
    write_visualizations()
    assert np.array_equal(read_image("out/vis_image/image_0.png").rgb, make_scene()[0])
    Path("out", name).write_text("notes")
    with pytest.raises(WigsegError, match="no unchanged result"):
        write_visualizations()


def test_test_command_config_in_work_directory_is_kept():
    Path("config.py").write_text(expected := "# Notes.\n" + Path("config.py").read_text())
    assert run_short_job("test", "weights.safetensors", work_dir=".") == 0
    assert Path("config.py").read_text() == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--background white", "--background black"),
        ("--format cutout", "--background blur"),
        ("--background pairs/images/1.png", "--background pairs/images/2.png"),
        ("--mask pairs/masks/0.png", "--mask inverted.png"),
    ],
)
def test_predict_other_background_or_mask_needs_overwrite(first, second):
    save_image(Path("inverted.png"), 255 - make_scene((64, 64))[1])

    def run_predict(flags):
        return run_cli(*f"predict pairs/images/0.png -o out.png {CHECKPOINT} {flags}".split())

    assert run_predict(first) == run_predict(first) == 0
    expected = Path("out.png").read_bytes()
    assert run_predict(second) == run_predict(f"{second} --skip-existing") == 1
    assert Path("out.png").read_bytes() == expected
    assert run_predict(f"{second} --overwrite") == 0


def test_build_provenance_each_prompt_is_another_variant():
    predictor, job = Mock(**{"compute_hash.return_value": "model"}), Job(Path("x.png"), Path("out.png"))
    prompts = [{}, {"box": (0, 0, 9, 9)}, {"box": (0, 0, 9, 8)}, {"points": (3, 4)}, {"phrase": "cat"}]
    batches = [Batch(predictor, RenderOptions(), Prompt(**prompt)) for prompt in prompts * 2]
    assert len({batch.build_provenance(job, b"image").variant for batch in batches}) == len(prompts)


def test_plan_outputs_generated_scenes_are_inputs():
    assert run_cli("generate", "pairs/images/more", "--count", 1, "--size", "64x48") == 0
    assert "00000.jpg" in [job.source.name for job in plan_outputs([Path("pairs/images")], Path("out")).jobs]


def test_vocabulary_format_1_loads_and_is_never_replaced():
    """Commit 8c5977c wrote the file, and gave this description."""
    vocabulary = Vocabulary.load(path := shutil.copy(ROOT / "tests/vocabulary_1.safetensors", "."))
    assert vocabulary.describe(np.float32([0, 1, 0, 0])) == ("red", "skirt", 0.9677)
    assert (vocabulary.attributes, vocabulary.photos) == (["red", "suède"], ["0123abcd"])
    with pytest.raises(WigsegError, match="no unchanged result"):
        vocabulary.save(path)
