import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from tests.helpers import (
    build_tiny_segmentor,
    make_scene,
    make_tiny_config,
    randomize_norms,
    run_cli,
    save_image,
)
from wigseg import Predictor
from wigseg.errors import WigsegError
from wigseg.explain import explain, probe
from wigseg.explain.point_selection import select_boundary_points
from wigseg.explain.trace import InferenceRecorder
from wigseg.io.provenance import read_provenance
from wigseg.models import Refiner
from wigseg.models.backbones.wignet import Block
from wigseg.ops.graph import nearest_neighbours

IMAGE, MASK = make_scene((75, 102))
POINTS = [(0, 0), (101, 74), (45, 30), (70, 5)]
CHECKPOINT_FLAGS = ["--checkpoint", "weights.safetensors"]
RESNET = {"type": "TimmEncoder", "name": "test_resnet", "pretrained": False, "out_indices": (1, 2)}


def record_inference(model, image=IMAGE, **settings):
    recorder = InferenceRecorder(model.eval(), **{"precision": "float32"} | settings)
    return recorder, recorder(torch.tensor(image)).numpy()


def capture_forward_arguments(module, model):
    """Return the arguments of the first call of `module` in a dense prediction."""
    calls = []
    with module.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        Refiner(model, dense=True, precision="float32")(torch.tensor(IMAGE))
    return calls[0]


@pytest.fixture
def predictor(first_release):
    return Predictor("weights.safetensors")


@pytest.mark.parametrize("graph_conv", ["mr", "gin"])
def test_probe_pass_neighbors_match_full_feature_map(graph_conv):
    arch = {"channels": (8, 16), "blocks": (4, 2)}
    backbone = {"type": "WiGNet", "arch": arch, "graph_conv": graph_conv}
    model = randomize_norms(build_tiny_segmentor(detail={"backbone": backbone})).double()
    recorder, _ = record_inference(model)
    results = probe.probe_pass(recorder, recorder.passes[0], POINTS)
    blocks = [module for module in model.detail.modules() if isinstance(module, Block)][2:]
    for index, (block, stride) in enumerate(zip(blocks, (4, 4, 8, 8), strict=True)):
        nodes, grid = capture_forward_arguments(block.graph_conv, model)
        expected = nearest_neighbours(nodes.permute(0, 2, 3, 1), grid, 9)[0]
        for (x, y), result in zip(POINTS, results, strict=True):
            _, is_shifted, window, local_positions = result.neighborhoods[index]
            positions = local_positions + np.array([window.rows.start, window.columns.start])
            assert set(positions @ (nodes.shape[3], 1)) == set(expected[y // stride, x // stride].tolist())
            assert is_shifted == index % 2


@pytest.mark.parametrize("window_size", [4, None])
def test_probe_pass_attention_and_matrix_match_model(window_size):
    model = randomize_norms(build_tiny_segmentor(grafting={"window_size": window_size, "heads": 2})).double()
    grafting = model.decoder.grafting
    grafting.matrix_convs(torch.rand(2, 2, 4, 4).double())  # Updates BatchNorm, like a training step.
    recorder, _ = record_inference(model)
    detail, context = capture_forward_arguments(grafting, model)
    grid, size = grafting.grid(detail), window_size or 13
    valid_mask = grid.compute_valid_mask(detail.permute(0, 2, 3, 1))
    matrices = grafting.attention_matrix(detail, context, torch.arange(len(valid_mask)), valid_mask).sigmoid()
    for (x, y), (_, attention) in zip(
        POINTS, probe.probe_pass(recorder, recorder.passes[0], POINTS), strict=True
    ):
        top, left = y // 8 // size, x // 8 // size
        window_context = context[
            0, :, top * size : (top + 1) * size, left * size : (left + 1) * size
        ].permute(1, 2, 0)
        keys = grafting.key(grafting.context_norm(window_context)).flatten(0, 1).unflatten(1, (2, 8))
        query = grafting.query(grafting.detail_norm(detail[0, :, y // 8, x // 8])).reshape(2, 8)
        weights = ((keys * query).sum(2) / 8**0.5).softmax(0).mean(1).reshape(window_context.shape[:2])
        np.testing.assert_allclose(attention.weights, weights.detach(), atol=1e-6)
        index = top * grid.count_windows(10, 13)[1] + left
        matrix = matrices[index][valid_mask[index]][:, valid_mask[index]]
        np.testing.assert_allclose(attention.matrix, matrix.detach(), atol=1e-6)


def test_probe_pass_cropped_matches_uncropped(monkeypatch):
    image, points = np.random.default_rng(0).integers(0, 256, (70, 700, 3), np.uint8), [(690, 60), (333, 9)]
    recorder, _ = record_inference(randomize_norms(build_tiny_segmentor()).double(), image)
    uncropped_results = probe.probe_pass(recorder, recorder.passes[0], points)
    monkeypatch.setattr(probe, "MAX_UNCROPPED_PIXELS", 0)
    monkeypatch.setattr(probe, "CROP_MARGIN", 200)
    widths = []
    recorder.model.detail.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[3]))
    for expected, actual in zip(
        uncropped_results, probe.probe_pass(recorder, recorder.passes[0], points), strict=True
    ):
        for expected_item, actual_item in zip(expected.neighborhoods, actual.neighborhoods, strict=True):
            assert expected_item.window == actual_item.window and np.array_equal(
                expected_item.neighbors, actual_item.neighbors
            )
        assert expected.attention.window == actual.attention.window
        np.testing.assert_allclose(expected.attention.weights, actual.attention.weights, atol=1e-6)
    assert len(widths) == 2 and max(widths) < 500


def test_recorder_snapshots_match_predictions_and_refined_tiles(predictor):
    image = np.pad(IMAGE, ((100, 140), (260, 40), (0, 0)), "edge")
    logits = torch.full((1, 1, 32, 32), -8.0)
    logits[..., 10:16, 21:28] = 8
    predictor.model.context_head.register_forward_hook(lambda *call: call[2]._replace(logits=logits))
    settings = {"second_look": True, "halo": 0, "sure": 2}
    recorder, mask = record_inference(predictor.model, image, **settings)
    first, second, middle, last = recorder.snapshots
    assert np.array_equal(last.mask, mask) and np.array_equal(mask, predictor(image, **settings))
    assert np.array_equal(first.mask, predictor(image, coarse_only=True))
    assert np.array_equal(second.mask, predictor(image, coarse_only=True, **settings))
    assert [len(snapshot.boxes) for snapshot in (first, second, middle)] == [0, 1, 0]

    in_tiles = np.zeros(mask.shape, bool)
    for left, top, right, bottom in (last.boxes * (mask.shape[::-1] * 2)).round().astype(int):
        in_tiles[top:bottom, left:right] = True
    is_changed = np.abs(last.mask.astype(int) - middle.mask) > 1
    assert is_changed[in_tiles].any() and not is_changed[~in_tiles].any() and in_tiles.mean() < 0.5


def test_explain_with_truth_draws_ground_truth_matrix(predictor):
    truth = np.zeros((64, 64), np.uint8)
    truth[:, :44] = 255
    figure = explain(predictor, IMAGE[:64, :64], (40, 8), truth=truth).figures["attention"]
    fractions = np.tile([1, 0.5, 0, 0], 4)
    assert np.array_equal(figure.axes[-1].images[0].get_array()[::16, ::16], np.outer(fractions, fractions))
    assert not any(module._forward_hooks for module in predictor.model.modules())
    with pytest.raises(WigsegError, match="truth must be"):
        explain(predictor, IMAGE, truth=truth)


@pytest.mark.parametrize(
    ("overrides", "figures", "note"),
    [
        ({"detail": None}, {"passes"}, "no detail branch"),
        ({"grafting": None}, {"passes", "graph"}, "no Grafting"),
        ({"detail": {"backbone": RESNET}}, {"passes", "attention"}, "not a WiGNet"),
        ({}, {"passes", "graph", "attention"}, "trained without its loss"),
    ],
)
def test_explain_missing_module_omits_figure(predictor, overrides, figures, note):
    predictor.model = build_tiny_segmentor(**overrides).eval()
    explanation = explain(predictor, IMAGE, (50, 30))
    assert set(explanation.figures) == figures and note in explanation.notes[0]


@pytest.mark.parametrize(("shape", "point"), [((1, 1), (0, 0)), ((3, 200), (199.5, 0))])
def test_explain_extreme_shape_draws_all_figures(predictor, shape, point):
    assert len(explain(predictor, np.zeros((*shape, 3), np.uint8), point).figures) == 3


@pytest.mark.parametrize("seed", range(8))
def test_select_boundary_points_lie_inside_boundary_in_distinct_windows(seed):
    mask = make_scene((180, 240), seed)[1] > 127
    points = select_boundary_points(mask * np.uint8(255), 32)
    assert len({(x // 32, y // 32) for x, y in points}) == 3
    assert all(mask[y, x] and not mask[max(y - 4, 0) : y + 5, max(x - 4, 0) : x + 5].all() for x, y in points)
    assert select_boundary_points(np.full((9, 5), 255 * (seed % 2), np.uint8), 32) == [(2, 4)]


def test_explain_command_writes_figures_and_rejects_conflicts(first_release, capsys):
    save_image(Path("first/a.png"), IMAGE)
    flags = ["-o", "out", *CHECKPOINT_FLAGS]
    assert run_cli("explain", "first/a.png", "--point", "50,30", "--pass", 2, *flags) == 0
    files = sorted(Path("out").iterdir())
    assert [path.name for path in files] == ["a.attention.png", "a.graph.png", "a.passes.png"]
    assert all(read_provenance(path) and Image.open(path).width > 900 for path in files)
    assert run_cli("explain", save_image(Path("second/a.png"), IMAGE[::-1]), *flags) == 1
    assert "another input" in capsys.readouterr().err
    assert run_cli("explain", "first/a.png", "--point", "60,30", "--pass", 2, *flags) == 1
    assert "another object" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--point", "102,3"], "lies outside"),
        (["--point", "nan,3"], "(x, y)"),
        (["--pass", 3], "pass_number=3 is out of range"),
        (["--truth", "pairs/masks/0.png"], "0.png"),
    ],
)
def test_explain_command_invalid_input_writes_no_file(first_release, capsys, flags, message):
    assert run_cli("explain", save_image(Path("a.png"), IMAGE), *flags, *CHECKPOINT_FLAGS) == 1
    assert message in capsys.readouterr().err and not Path("figures").exists()


def test_explain_command_imported_custom_module_writes_figures(tmp_path, capsys):
    (tmp_path / "summing.py").write_text(
        "import torch\nfrom mmseg.registry import MODELS\n\n"
        "@MODELS.register_module()\nclass SummingGraft(torch.nn.Module):\n"
        "    def __init__(self, channels):\n        super().__init__()\n"
        "    def forward(self, detail, context):\n        return detail + context\n"
    )
    meta = {"format_version": 1, "model": make_tiny_config(grafting={"type": "SummingGraft"})}
    weights = {
        key: value.contiguous() for key, value in build_tiny_segmentor(grafting=None).state_dict().items()
    }
    safetensors.torch.save_file(weights, tmp_path / "custom.safetensors", {"wigseg": json.dumps(meta)})
    flags = [
        "--checkpoint",
        tmp_path / "custom.safetensors",
        "--import",
        tmp_path / "summing.py",
        "--type",
        "pdf",
    ]
    image_path = save_image(tmp_path / "a.png", IMAGE)
    assert run_cli("explain", image_path, "-o", tmp_path, "--point", "9,9", *flags) == 0
    assert "no Grafting" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.glob("*.pdf")) == ["a.graph.pdf", "a.passes.pdf"]
