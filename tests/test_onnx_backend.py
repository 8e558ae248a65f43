"""`Predictor` and the commands with an ONNX file, compared with torch."""

import json
import os

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib import cbook
from PIL import Image

from tests.helpers import ROOT, run_cli, run_python, save_image
from tests.onnx_helpers import compute_mean_error, onnxruntime
from wigseg import Predictor, WigsegError, errors
from wigseg.geometry.zoom import find_rois
from wigseg.io.images import read_image
from wigseg.ops import sampling
from wigseg.runtime import array_sampling, onnx_refiner
from wigseg.runtime.onnx_file import OnnxFile
from wigseg.runtime.onnx_sessions import resolve_providers

onnx = pytest.importorskip("onnx")


def draw_discs(shape, centers, radius):
    image = np.random.default_rng(0).normal((70, 125, 55), 6, (*shape, 3)).astype(np.uint8)
    for center in centers:
        cv2.circle(image, center, radius, (220, 40, 30), -1, cv2.LINE_AA)
    return image


IMAGE = draw_discs((150, 200), [(70, 80)], 40)
FAR_APART_IMAGE = draw_discs((180, 300), [(24, 24), (270, 156)], 13)
PANORAMA = draw_discs((70, 803), [(100, 35), (690, 30)], 24)


@pytest.fixture(scope="module")
def reference():
    return Predictor(model="lite", device="cpu", precision="float32")


@pytest.fixture(scope="module")
def predictor(onnx_path):
    return Predictor(onnx_path, "cpu")


@pytest.mark.parametrize(
    ("image", "arguments"),
    [
        pytest.param(FAR_APART_IMAGE, {}, id="far-apart"),
        pytest.param(PANORAMA, {"passes": (300,)}, id="panorama"),
        pytest.param(PANORAMA.transpose(1, 0, 2), {"coarse_only": True}, id="tall-panorama"),
        pytest.param(IMAGE, {"flip": True, "second_look": False, "passes": (100,), "tile": 32, "halo": 4}),
        pytest.param(IMAGE, {"dense": True, "resize": (96, 128), "second_look": False}),
        pytest.param(IMAGE, {"mask": IMAGE[::5, ::5, 0] > 150}, id="input-mask"),
    ],
)
def test_onnx_predictor_matches_torch(predictor, reference, image, arguments):
    expected = reference(image, **arguments)
    assert compute_mean_error(predictor(image, **arguments), expected) < 0.0002 < 0.01 < expected.mean() / 255


def test_onnx_context_far_apart_objects_has_two_rois_and_is_reusable(predictor):
    context = predictor.encode_context(FAR_APART_IMAGE, second_look=False)
    assert len(find_rois(context.logits[0, 0], FAR_APART_IMAGE.shape[:2])) == 2
    expected = predictor(FAR_APART_IMAGE, second_look=False)
    assert np.array_equal(predictor(FAR_APART_IMAGE, context=context), expected)


def test_onnx_predictor_single_pixel_gives_mask(predictor):
    assert predictor(IMAGE[:1, :1]).shape == (1, 1)


def test_onnx_matting_network_matches_torch(predictor, reference):
    rgb = read_image(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).rgb[:500:5, :420:5].copy()
    actual, expected = (x.backend.run_matting_network(rgb, rgb[..., 2] < 120) for x in (predictor, reference))
    for actual_field, expected_field in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_field, expected_field, atol=2e-3)


def test_refine_box_in_blocks_matches_single_crop(monkeypatch):
    def refine(image, prior, origins, crop_size):
        (top, left), (bottom, right) = origins[0], origins[0] + crop_size
        return cv2.blur(prior[0, 0, top:bottom, left:right], (9, 9))[None, None]

    expected = np.random.default_rng(0).random((1, 1, 70, 90), np.float32)
    actual, corners = expected.copy(), np.array([(3, 8), (70, 81)])
    onnx_refiner._refine_box(refine, None, expected, *corners)
    for name, value in {"BLOCK_SIZE": 24, "BLOCK_HALO": 4, "MAX_CROP_PIXELS": 1024}.items():
        monkeypatch.setattr(onnx_refiner, name, value)
    onnx_refiner._refine_box(refine, None, actual, *corners)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70))


@given(SIZES, SIZES)
@example((1280, 9), (288, 9))
def test_resize_image_equals_torch(shape, size):
    image = np.random.default_rng(0).integers(0, 256, (1, 3, *shape), np.uint8)
    expected = sampling.resize_images(torch.from_numpy(image), size).numpy()
    assert np.array_equal(array_sampling.resize_image(image, size), expected)


@given(SIZES, SIZES)
def test_upsample_bilinear_matches_torch(shape, size):
    image = np.random.default_rng(0).integers(0, 256, (1, 3, *shape), np.uint8)
    expected = sampling.upsample_bilinear(torch.from_numpy(image).float(), size).numpy()
    np.testing.assert_allclose(array_sampling.upsample_bilinear(np.float32(image), size), expected, atol=0.02)


NO_TORCH_SCRIPT = """
import json, os, sys
from pathlib import Path
from starlette.testclient import TestClient
import uvicorn
from wigseg import Predictor
from wigseg.cli import main

flags = ["--checkpoint", sys.argv[1]]
assert main(["predict", "image.png", "-o", "crop.png", "--format", "cutout", "--crop", *flags]) == 0
assert main(["predict", "clip.gif", "-o", "frames/%d.png", "--mask", "mask.png", *flags]) == 0

def send_requests(server, sockets):
    with TestClient(server.config.app, base_url="http://127.0.0.1") as client:
        files = {"file": Path("image.png").read_bytes()}
        Path("served.png").write_bytes(client.post("/api/remove", files=files).content)
        prompted = client.post("/api/remove", files=files, data={"box": "10,10,100,100"})
        Path("errors.json").write_text(json.dumps([prompted.text, client.get("/api/health").text]))

uvicorn.Server.run = send_requests
assert main(["serve", "--port", "0", *flags]) == 0
assert not {"torch", "timm", "mmseg", "mmengine", "mmcv", "numba", "onnx"} & set(sys.modules)
"""


def test_commands_with_onnx_file_import_no_torch(onnx_path, reference, tmp_path):
    save_image(tmp_path / "image.png", IMAGE)
    save_image(tmp_path / "mask.png", IMAGE[..., 0] > 150)
    save_image(
        tmp_path / "clip.gif", IMAGE, append_images=[Image.fromarray(np.roll(IMAGE, 2, 1))], duration=40
    )
    run_python("-c", NO_TORCH_SCRIPT, onnx_path, cwd=tmp_path)
    for name, expected in (("crop", reference.cutout(IMAGE, crop=True)), ("served", reference.cutout(IMAGE))):
        assert (
            compute_mean_error(np.asarray(Image.open(tmp_path / f"{name}.png")), np.asarray(expected)) < 0.001
        )
    expected = np.roll(IMAGE[..., 0] > 150, 2, 1) * 255
    assert compute_mean_error(np.asarray(Image.open(tmp_path / "frames/2.png")), expected) < 0.01
    assert all("need a torch model" in text for text in json.loads((tmp_path / "errors.json").read_text()))


FORK_SCRIPT = """
import multiprocessing, sys
import numpy as np
from wigseg import Predictor

predictor, image = Predictor(sys.argv[1], coarse_only=True, second_look=False), np.eye(40)

def predict_mask(image):
    return predictor(image)

expected = predictor(image)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert np.array_equal(pool.apply_async(predict_mask, [image]).get(timeout=120), expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_onnx_predictor_in_forked_process_gives_same_mask(onnx_path):
    run_python("-c", FORK_SCRIPT, onnx_path, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "2"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"box": (10, 10, 100, 100)}, "need a torch model"),
        ({"precision": "bfloat16"}, "was exported in float32"),
        ({"global_size": 100}, "global_size=100"),
        ({"scales": (1, 2)}, "scales must be"),
        ({"scales": (1, 2)}, "scales must be"),
        ({"tiles": 3}, "not an inference setting"),
    ],
)
def test_onnx_predictor_unsupported_argument_raises(predictor, arguments, message):
    with pytest.raises(WigsegError, match=message):
        predictor(IMAGE, **arguments)


@pytest.mark.parametrize("arguments", ["predict --point 50,50 -o out.png", "explain -o out.png"])
def test_command_needing_torch_with_onnx_file_fails(onnx_path, arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    image_path = save_image(tmp_path / "image.png", IMAGE)
    assert run_cli(*arguments.split(), image_path, "--checkpoint", onnx_path) == 1
    assert "a torch model" in capsys.readouterr().err


def test_video_without_pyav_names_package(predictor, tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(WigsegError, match="pip install av"):
        predictor.video(tmp_path / "clip.mp4", tmp_path / "out.webm")


def test_onnx_file_invalid_content_raises(onnx_path, tmp_path):
    content, path = onnx_path.read_bytes(), tmp_path / "model.onnx"
    foreign = onnx.parser.parse_model("g (float[] x) => (float[] y) { y = Relu (x) }").SerializeToString()
    for invalid_content, message in (
        (content[:1000], "truncated"),
        (content[:-1000], "truncated"),
        (b"not a model", "truncated"),
        (foreign, "has no networks for wigseg"),
        (content.replace(b'"format_version": 1', b'"format_version": 9'), "Upgrade wigseg"),
    ):
        path.write_bytes(invalid_content)
        with pytest.raises(WigsegError, match=message):
            Predictor(path)
    with pytest.raises(WigsegError, match="cannot be read"):
        Predictor(tmp_path / "missing.onnx")


def test_onnx_file_saved_again_by_onnx_has_same_networks(onnx_path, tmp_path):
    model = onnx.load(onnx_path)
    model.producer_name = "another tool"
    onnx.save(model, tmp_path / "model.onnx")
    first, second = (
        OnnxFile(path).assemble_network("context_288") for path in (onnx_path, tmp_path / "model.onnx")
    )
    assert first == second


def test_resolve_providers_accepts_short_names_and_options(monkeypatch):
    available = [f"{name}ExecutionProvider" for name in ("CUDA", "CoreML", "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    assert resolve_providers(None, None) is None
    assert resolve_providers("coreml", None) == ["CoreMLExecutionProvider"]
    assert resolve_providers(torch.device("cuda:1"), None) == [(available[0], {"device_id": "1"})]
    assert resolve_providers(None, [("cuda", {"a": 1}), available[2]]) == [
        (available[0], {"a": 1}),
        available[2],
    ]
    for device, providers, message in (
        ("tpu", None, "only CUDA"),
        ("cuda:x", None, "integer"),
        ("cpu", ["cpu"], "both"),
    ):
        with pytest.raises(WigsegError, match=message):
            resolve_providers(device, providers)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_predictor_provider_that_fails_to_start_raises(onnx_path, monkeypatch):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs a build without CUDA")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(WigsegError, match="CUDAExecutionProvider failed to start"):
        Predictor(onnx_path, "cuda")
