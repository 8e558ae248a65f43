"""ONNX export, and the graph from `photos` to `masks`, compared with the predictor."""

import re

import cv2
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from matplotlib import cbook
from mmseg.registry import MODELS
from PIL import Image

from tests.helpers import (
    ROOT,
    build_tiny_segmentor,
    make_scene,
    make_tiny_config,
    randomize_norms,
    run_cli,
    run_python,
    save_image,
)
from tests.onnx_helpers import compute_mean_error, open_session, predict_with_graph
from wigseg import Predictor, WigsegError
from wigseg.export import traceable_inference
from wigseg.io.images import read_image
from wigseg.models import Context, Refiner
from wigseg.runtime.onnx_file import OnnxFile
from wigseg.runtime.zoo import load_model

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
BATCH_SHAPES = [(1, (120, 160)), (3, (257, 99)), (1, (45, 61)), (1, (512, 640)), (2, (900, 1300))]


def draw_disc(shape, seed=0):
    """Return a noisy image with one object, since the ONNX graph has only one ROI."""
    image = np.random.default_rng(seed).normal((70, 125, 55), 6, (*shape, 3)).astype(np.uint8)
    y, x = np.indices(shape) / min(shape)
    image[np.hypot(y - 0.6 + 0.1 * seed, x - 0.4) < 0.2] = 220, 40, 30
    return image


@pytest.fixture(scope="module")
def predictor():
    return Predictor(model="lite", device="cpu", precision="float32")


@pytest.fixture
def model(predictor, monkeypatch):
    """Return lite's model, and make `traceable_inference` run its detail branch in torch."""

    def refine(features, crops, priors, boxes, long_edge):
        return predictor.model.refine_crops(Context(features, features), crops, priors, boxes[None])

    monkeypatch.setattr(traceable_inference, "_emit_refine_placeholder", refine)
    return predictor.model


@pytest.fixture(scope="module")
def session(onnx_path):
    return open_session(onnx_path)


def test_onnx_export_of_trained_model_matches_dense_predictor_at_any_size(trained_work_dir, tmp_path):
    assert run_cli("export", tmp_path / "model.onnx", "--checkpoint", trained_work_dir / "best.pth") == 0
    session = open_session(tmp_path / "model.onnx")
    predictor = Predictor(trained_work_dir / "best.pth", dense=True, precision="float32")
    for batch_size, shape in BATCH_SHAPES:
        images = np.stack([make_scene(shape, seed)[0] for seed in range(batch_size)])
        (masks,) = session.run(None, {"photos": images})
        assert compute_mean_error((255 * masks).round(), np.stack([*map(predictor, images)])) < 0.001, shape


@pytest.mark.parametrize(("batch_size", "shape"), BATCH_SHAPES[:3])
def test_onnx_model_matches_traced_function_at_any_size(model, session, batch_size, shape):
    images = np.stack([draw_disc(shape, seed) for seed in range(batch_size)])
    (masks,) = session.run(None, {"photos": images})
    with torch.no_grad():
        inputs = torch.from_numpy(images).permute(0, 3, 1, 2).split(1)
        expected = torch.cat([traceable_inference.compute_logits(model, x) for x in inputs])[:, 0].sigmoid()
    assert np.abs(masks - expected.numpy()).mean() < 0.001 < expected.mean()


def test_onnx_model_matches_predictor_on_real_image(predictor, session):
    image = read_image(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).rgb
    image = cv2.resize(image, None, fx=2.2, fy=2.2, interpolation=cv2.INTER_CUBIC)  # Large enough for tiles.
    (mask,) = session.run(None, {"photos": image[None]})[0]
    assert compute_mean_error(255 * mask, predictor(image)) < 0.002


def test_onnx_file_is_valid_and_has_no_local_path(onnx_path):
    onnx.checker.check_model(onnx_path)
    assert str(ROOT).encode() not in onnx_path.read_bytes()
    file = OnnxFile(onnx_path)
    for network in map(file.assemble_network, file.network_names):
        assert str(ROOT).encode() not in network
        assert {node.domain for node in onnx.load_from_string(network).graph.node} == {""}


def test_documented_script_makes_cutout_without_torch(predictor, onnx_path, tmp_path):
    manual = (ROOT / "docs/deploying.md").read_text(encoding="utf-8")
    script = re.search(r"```python\n(# python cutout.py.*?)```", manual, re.DOTALL)[1]
    image, exif = draw_disc((120, 160)), Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "image.png", np.rot90(image), exif=exif)
    script += "assert 'torch' not in sys.modules"
    run_python("-c", script, onnx_path, "image.png", "out.png", cwd=tmp_path)
    cutout = np.asarray(Image.open(tmp_path / "out.png"))
    alpha, expected = cutout[..., 3], np.asarray(predictor.cutout(image))[..., 3]
    assert compute_mean_error(alpha, expected) < 0.02 < alpha.mean() / 255
    assert np.array_equal(cutout[..., :3], image * (alpha > 0)[..., None])


def write_adapter_checkpoint(directory):
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), directory / "model.safetensors")
    backbone = {"type": "AdaptedEncoder", "name": "test_vit", "out_indices": (1,), "folder": str(directory)}
    config = make_tiny_config(
        context={"backbone": backbone, "with_pixels": True},
        context_head={"type": "MultiMaskHead", "channels": (16, 16, 8), "attention_layers": 1},
        detail=None,
        view_size=64,
        test_cfg={"second_look": True, "global_size": 48},
    )
    state = MODELS.build(config).state_dict()
    state |= {key: 0.2 * torch.randn_like(weight) for key, weight in state.items() if key.endswith(".up")}
    torch.save({"meta": {"model": config}, "state_dict": state}, directory / "model.pth")
    return directory / "model.pth"


def test_onnx_export_of_adapted_encoder_matches_predictor_in_each_precision(tmp_path, monkeypatch):
    from wigseg.export import onnx_export

    checkpoint, image = write_adapter_checkpoint(tmp_path), make_scene()[0]
    expected = Predictor(checkpoint, encoder_dir=tmp_path, precision="float32")(image)
    traced = onnx_export.TracedModel(load_model(checkpoint, tmp_path))
    monkeypatch.setattr(onnx_export, "TracedModel", lambda _: traced)  # Tracing ignores the precision.
    for precision, weight_type, tolerance in (
        ("float32", onnx.TensorProto.FLOAT, 0.0005),
        ("float16", onnx.TensorProto.FLOAT16, 0.002),
        ("int8", onnx.TensorProto.INT8, 0.01),
    ):
        path, flags = tmp_path / f"{precision}.onnx", ["--checkpoint", checkpoint, "--encoder-dir", tmp_path]
        assert run_cli("export", path, *flags, "--precision", precision) == 0
        onnx.checker.check_model(path)
        assert compute_mean_error(Predictor(path)(image), expected) < tolerance, precision
        mask = predict_with_graph(open_session(path), image)
        assert compute_mean_error(mask, expected) < 0.01 < mask.std() / 255, precision
        weights = onnx.load_from_string(OnnxFile(path).assemble_network("context_64")).graph.initializer
        assert {x.data_type for x in weights if list(x.dims) == [64, 192]} == {weight_type}
    assert run_cli("export", path, *flags) == 1  # Another precision is another result.


def test_onnx_export_with_cnn_and_size_dependent_windows_matches_predictor(tmp_path):
    config = make_tiny_config(
        cnn={"backbone": {"type": "TimmEncoder", "name": "test_resnet", "out_indices": (1, 2)}},
        detail={"backbone": {"type": "WiGNet", "arch": {"channels": (8, 16), "blocks": (2, 0)}}},
        grafting={"window_size": None, "heads": 2},
        test_cfg={"second_look": True, "passes": (24,), "cnn_side": 50, "scales": (1, 2)},
    )
    state = randomize_norms(MODELS.build(config)).state_dict()
    state["decoder.pixel_head.convs.1.conv.weight"] *= 300  # The initial correction is close to zero.
    torch.save({"meta": {"model": config}, "state_dict": state}, tmp_path / "model.pth")
    assert run_cli("export", tmp_path / "model.onnx", "--checkpoint", tmp_path / "model.pth") == 0
    reference, exported = (
        Predictor(tmp_path / "model.pth", precision="float32", scales=(1,)),
        Predictor(tmp_path / "model.onnx"),
    )
    session = open_session(tmp_path / "model.onnx")
    for image in (make_scene(shape)[0] for shape in ((30, 48), (90, 60))):
        expected = reference(image)
        assert compute_mean_error(exported(image), expected) < 0.001
        assert compute_mean_error(predict_with_graph(session, image), expected) < 0.01
    assert compute_mean_error(exported(image, cnn_side=None), expected) > 0.002


def test_trace_function_unsupported_operator_raises_without_printing_graph(capfd):
    from wigseg.export.tracing import NetworkInput, trace_function

    with pytest.raises(WigsegError, match=r"cannot be exported.*aten::lgamma"):
        trace_function(torch.nn.Identity(), torch.lgamma, {"x": NetworkInput(torch.ones(2))})
    assert capfd.readouterr() == ("", "")


def test_trace_detail_network_branch_on_size_is_rejected(monkeypatch):
    from wigseg.export.networks import trace_detail_network

    def refine_crops(context, crops, priors, boxes):
        return priors + (1 if crops.shape[2] < 100 else 2) * crops[:, :1]

    model = build_tiny_segmentor().eval()
    monkeypatch.setattr(model, "refine_crops", refine_crops)
    with pytest.raises(WigsegError, match="must not branch on a size"):
        trace_detail_network(model, torch.zeros(1, 16, 4, 4), omits_cnn=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out.safetensors --precision int8", "--precision applies only to an .onnx file"),
        ("out.onnx --checkpoint in.onnx", "cannot be exported again"),
    ],
)
def test_export_command_invalid_arguments_fail(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_cli("export", *arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 1), {}),
        ((300, 400), {}),
        ((1200, 1700), {}),
        ((300, 400), {"second_look": False, "passes": (200,)}),
        ((300, 400), {"dense": True, "resize": 256, "passes": (128,)}),
    ],
)
def test_traceable_inference_matches_refiner(model, monkeypatch, shape, settings):
    monkeypatch.setattr(traceable_inference, "MAX_DENSE_PIXELS", 0)  # So that both tile at every size.
    monkeypatch.setattr(model, "test_cfg", model.test_cfg.replace_settings(**settings))
    images = torch.from_numpy(draw_disc(shape))[None].permute(0, 3, 1, 2)
    with torch.no_grad():
        actual = traceable_inference.compute_logits(model, images).sigmoid()
        expected = Refiner(model).compute_logits(images).sigmoid()
    assert (actual - expected).abs().mean() < 0.0005


@pytest.mark.parametrize(("long_edge", "sign"), [(100, 1), (101, -1)])
def test_crop_loop_runs_every_crop_and_selects_graph_by_long_edge(long_edge, sign):
    from wigseg.export.onnx_loops import insert_crop_loops

    inputs = "float[] crops, float[] priors, float[] boxes, float[] features"
    detail_graphs = [
        onnx.parser.parse_graph(
            f"g ({inputs}) => (float[] y) {{ x = Sum (crops, priors, boxes) y = {op} (x, features) }}"
        )
        for op in ("Add", "Sub")
    ]
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 20]> g ({inputs}, int64 long_edge) => (float[] out)
        {{ out = wigseg.Refine (crops, priors, boxes, features, long_edge) }}"""
    )
    insert_crop_loops(model.graph, detail_graphs, cnn_side=100, batch_size=3)
    values = np.random.default_rng(0).random((3, 7, 2), np.float32)
    batched = dict(zip(("crops", "priors", "boxes"), values, strict=True))
    shared = {"features": np.ones((1, 2), np.float32), "long_edge": np.array(long_edge)}
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, batched | shared)
    assert np.allclose(result, values.sum(0) + sign, atol=1e-6)
