"""The included weights. The default and small models' encoders come from the Hugging Face hub."""

import cv2
import numpy as np
import pytest
from matplotlib import cbook

from tests.helpers import ROOT, run_cli, run_python, save_image
from wigseg import Predictor, WigsegError
from wigseg.accelerate.precision import has_bfloat16
from wigseg.checkpoints.formats import read_checkpoint, to_portable_config
from wigseg.checkpoints.model_names import INCLUDED_MODELS, WEIGHTS_DIRECTORY
from wigseg.engine.config.loading import load_config
from wigseg.io.images import read_image
from wigseg.models import FrozenEncoder


@pytest.fixture(scope="module", params=INCLUDED_MODELS)
def predictor(request):
    return Predictor(model=request.param)


@pytest.fixture(scope="module")
def portrait():
    return read_image(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).rgb


@pytest.mark.parametrize(
    ("name", "config"),
    [("default", "shipped_model.py"), ("small", "small_model.py"), ("lite", "lite_model.py")],
)
def test_weights_file_metadata_matches_config(name, config):
    stored = read_checkpoint(INCLUDED_MODELS[name].url)["meta"]["model"]
    config = to_portable_config(load_config(str(ROOT / "configs/_base_" / config)).model)
    assert stored | {"train_cfg": None} == config | {"train_cfg": None}


def test_weights_files_stay_within_size_budget():
    sizes = [path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()]
    assert max(sizes) < 25e6 and sum(sizes) < 50e6


def test_predict_command_with_lite_needs_no_download_or_slow_imports(portrait, tmp_path, monkeypatch):
    monkeypatch.setenv("WIGSEG_ENCODER_DIR", "nowhere")
    script = """
import sys
from wigseg.cli import main
assert main(["predict", "photo.png", "-o", "mask.png", "--model", "lite"]) == 0
assert not {"transformers", "scipy.optimize"} & sys.modules.keys()
from mmseg.models.assigners.hungarian_assigner import linear_sum_assignment
print(linear_sum_assignment([[1, 0], [0, 1]])[1])
"""
    save_image(tmp_path / "photo.png", portrait)
    assert "[1 0]" in run_python("-c", script, cwd=tmp_path)
    assert np.array_equal(read_image(tmp_path / "mask.png").rgb[..., 0], Predictor(model="lite")(portrait))


def test_predictor_invalid_model_reports_cause():
    with pytest.raises(WigsegError, match=r"'default'.*'lite'.*, not 'light'"):
        Predictor(model="light")
    with pytest.raises(WigsegError, match="not both"):
        Predictor("best.pth", model="lite")
    with pytest.raises(SystemExit):
        run_cli("predict", "photo.png", "--model", "lite", "--checkpoint", "best.pth")


def test_predictor_portrait_segments_person(predictor, portrait):
    mask = predictor(portrait)
    assert mask[180:260, 220:300].min() > 240 and mask[480:580, 150:400].mean() > 240
    assert mask[:200, 420:].max() < 15 and mask[:200, :100].max() < 15


@pytest.mark.parametrize("gray", [0, 130, 255])
def test_predictor_uniform_image_gives_empty_mask(predictor, gray):
    wall = (gray + np.random.default_rng(0).normal(0, 2, (1080, 1920, 3))).clip(0, 255).astype(np.uint8)
    assert predictor(wall).max() <= 1


def test_tile_skipping_stays_close_to_dense_mask(predictor, portrait):
    image = cv2.resize(portrait, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC)
    context = predictor.encode_context(image)
    tiled, dense = (predictor(image, context=context, dense=dense) / 255 for dense in (False, True))
    assert np.abs(tiled - dense).mean() < 0.001


def test_bfloat16_stays_close_to_float32_mask(predictor, portrait):
    if isinstance(predictor.model.context.backbone, FrozenEncoder) and not has_bfloat16(predictor.device):
        pytest.skip("emulating bfloat16 takes minutes for this model; lite covers it on every processor")
    image = cv2.resize(portrait, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC)
    reduced, exact = (predictor(image, precision=precision) / 255 for precision in ("bfloat16", "float32"))
    assert 0 < np.abs(reduced - exact).mean() < 0.001


def test_detail_branch_finds_edge_that_coarse_mask_cannot_resolve(predictor):
    """A gear whose teeth are smaller than a cell of the context branch, with an exact mask."""
    y, x = np.indices((1200, 1600)) - np.array([600, 800])[:, None, None]
    truth = np.hypot(y, x) < 380 + 5 * np.sin(110 * np.arctan2(y, x))
    noise = np.random.default_rng(0).normal(0, 4, (*truth.shape, 3))
    image = np.where(truth[..., None], (200, 70, 40), (120, 150, 170)) + noise
    image = cv2.GaussianBlur(image.clip(0, 255).astype(np.uint8), (0, 0), 0.8)
    context, is_near_edge = predictor.encode_context(image), np.abs(np.hypot(y, x) - 380) < 6
    coarse_error, error = (
        ((predictor(image, context=context, coarse_only=coarse_only) > 128) != truth)[is_near_edge].mean()
        for coarse_only in (True, False)
    )
    assert error < 0.08 and coarse_error > 0.2


@pytest.mark.parametrize(("shape", "size"), [((2160, 3840), 100), ((300, 20000), 220)])
def test_predictor_small_object_is_found_and_background_is_empty(predictor, shape, size):
    rng = np.random.default_rng(0)
    grain = cv2.resize(rng.normal(0, 18, (shape[0] // 6, shape[1] // 6)), shape[::-1])
    background = (grain[..., None] + (70, 125, 55)).clip(0, 255).astype(np.uint8)
    assert predictor(background).max() < 128
    truth = cv2.circle(np.zeros(shape, np.uint8), (2900, 150), size // 2, 1, cv2.FILLED).view(bool)
    background[truth] = 220, 40, 30
    found = predictor(background) > 128
    assert (found & truth).sum() / (found | truth).sum() > 0.85
