"""The pretrained encoders and the feature cache."""

import copy

import pytest
import safetensors.torch
import timm
import torch

from tests.helpers import build_tiny_segmentor
from wigseg import WigsegError
from wigseg.accelerate.precision import cache_weight_casts, has_bfloat16
from wigseg.checkpoints.formats import load_weights
from wigseg.models.backbones.feature_cache import STORAGE_DTYPE, _cast_to_float16
from wigseg.models.branch import ContextBranch, DetailBranch


def save_timm_model(name, directory):
    model = timm.create_model(name).eval()
    directory.mkdir(exist_ok=True)
    safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
    return model


def make_frozen_config(directory, **options):
    return {
        "type": "FrozenEncoder",
        "name": "test_vit",
        "out_indices": (2, 5),
        "img_size": 160,
        "folder": str(directory),
    } | options


def test_frozen_encoder_returns_normalized_tokens_and_stores_only_hash(tmp_path):
    source, x = save_timm_model("test_vit", tmp_path), torch.randn(1, 3, 160, 160)
    encoder = ContextBranch(160, make_frozen_config(tmp_path)).backbone
    torch.testing.assert_close(
        encoder(x)[-1].flatten(2).mT, source.forward_features(x)[:, 1:], rtol=0, atol=1e-4
    )
    assert list(encoder.state_dict()) == ["sha256"]


def test_frozen_encoder_with_other_hash_raises_error(tmp_path):
    models = []
    for name in ("first", "second"):
        save_timm_model("test_vit", tmp_path / name)
        models.append(
            build_tiny_segmentor(context={"backbone": make_frozen_config(tmp_path / name)}, view_size=160)
        )
    load_weights(models[0], models[0].state_dict(), "original")
    with pytest.raises(WigsegError, match="not the encoder that this model was trained with"):
        load_weights(models[1], models[0].state_dict(), "other")


def test_frozen_encoder_with_truncated_file_raises_error(tmp_path):
    save_timm_model("test_vit", tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(WigsegError, match="truncated"):
        ContextBranch(160, make_frozen_config(tmp_path))


def test_feature_cache_encodes_each_input_once(tmp_path):
    save_timm_model("test_vit", tmp_path)
    branch, calls = ContextBranch(160, make_frozen_config(tmp_path, cache_dir=str(tmp_path / "cache"))), []
    images = torch.randint(256, (2, 3, 160, 160), dtype=torch.uint8)
    expected = branch(images)
    branch.backbone.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        torch.testing.assert_close(branch(images, use_cache=True), expected, rtol=0.07, atol=0.01)
    assert len(calls) == len(images)


def test_feature_cache_key_depends_on_normalization(tmp_path):
    save_timm_model("test_vit", tmp_path)
    images = torch.randint(256, (1, 3, 160, 160), dtype=torch.uint8)
    for overrides in ({}, {"mean": (0, 0, 0)}, {"std": (1, 1, 1)}):
        branch = ContextBranch(
            160, make_frozen_config(tmp_path, cache_dir=str(tmp_path / "cache")), **overrides
        )
        torch.testing.assert_close(branch(images, use_cache=True), branch(images), rtol=0.07, atol=0.01)


def test_cast_to_float16_is_exact_for_every_float8():
    values = torch.arange(256, dtype=torch.uint8).view(STORAGE_DTYPE)
    finite = values.float().isfinite()
    assert torch.equal(_cast_to_float16(values).float()[finite], values.float()[finite])


def test_pretrained_detail_branch_initially_ignores_prior(tmp_path):
    source, x = save_timm_model("test_resnet", tmp_path), torch.randn(1, 4, 64, 64)
    backbone = {"type": "TimmEncoder", "name": "test_resnet", "out_indices": (4,), "pretrained": True}
    branch = DetailBranch(backbone | {"folder": str(tmp_path)}).eval()
    branch.init_weights()
    torch.testing.assert_close(branch(x)[0], source.forward_features(x[:, :3]))


@pytest.mark.skipif(not has_bfloat16(torch.device("cpu")), reason="the int8 path needs a CPU with bfloat16")
def test_int8_linear_with_outlier_token_has_error_below_two_percent():
    layer, x = torch.nn.Linear(256, 96).requires_grad_(False), torch.randn(2, 50, 256)
    x[0, 0] *= 1000
    x[1, 1] = 0
    exact = layer(x)
    cache_weight_casts(layer, integers=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = [module(x) for module in (layer, copy.deepcopy(layer))]
    assert torch.equal(*results) and torch.equal(layer(x), exact)
    errors = (results[0] - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.median() > 0.005 and errors.max() < 0.02
