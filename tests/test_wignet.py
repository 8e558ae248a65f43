"""The WiGNet backbone, its timm interface and its checkpoint loading."""

import argparse
import copy

import numpy as np
import pytest
import timm
import torch
from mmseg.registry import MODELS

import wigseg
from tests.helpers import TINY_ARCH, randomize_norms
from wigseg import WiGNet, WigsegError
from wigseg.accelerate import bands
from wigseg.models.backbones.graph_convs import GRAPH_CONVS
from wigseg.models.backbones.wignet_weights import convert_upstream_state_dict
from wigseg.ops.graph import nearest_neighbours
from wigseg.ops.mode import plain_path
from wigseg.ops.windows import WindowGrid
from wigseg.timm_models import WiGNetClassifier


def load_pretrained(path, cls=WiGNet, **options):
    model = cls(**{"arch": TINY_ARCH} | options, init_cfg={"type": "Pretrained", "checkpoint": str(path)})
    model.init_weights()
    return model


def test_wignet_is_registered_with_mmseg():
    assert isinstance(MODELS.build({"type": "WiGNet", "arch": "ti"}), wigseg.WiGNet)


@pytest.mark.parametrize(("size", "published"), [("ti", 10_809_608), ("s", 27_377_864), ("m", 49_708_104)])
def test_parameter_count_matches_paper(size, published):
    with torch.device("meta"):
        model = timm.create_model(f"wignet_{size}", pos_embed=True)
    bias_tables = 64 * 64 * sum(name.endswith("to_nodes") for name, _ in model.named_modules())
    assert sum(weight.numel() for weight in model.parameters()) + bias_tables == published


@pytest.mark.parametrize("shape", [(1, 1), (97, 161), (8, 2000), (33, 2)])
def test_forward_accepts_any_input_size(shape):
    with torch.no_grad():
        maps = WiGNet(TINY_ARCH, pos_embed=True).eval()(torch.randn(1, 3, *shape))
    for x, channels, stride in zip(maps, TINY_ARCH["channels"], (4, 8, 16, 32), strict=True):
        assert x.shape == (1, channels, -(-shape[0] // stride), -(-shape[1] // stride))
        assert x.isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        *({"graph_conv": name} for name in GRAPH_CONVS),
        {"shift": False, "adaptive_k": False, "drop_path_rate": 0.01},
        {"norm_cfg": {"type": "GN", "num_groups": 4}, "window_size": 10},
    ],
)
@pytest.mark.parametrize("mixed", [False, True])
def test_backward_with_batch_size_one_has_finite_gradients(options, mixed):
    model = WiGNet(TINY_ARCH, **options)
    with torch.autocast("cpu", enabled=mixed):
        maps = model(torch.randn(1, 3, 70, 90))
    sum((x * torch.randn_like(x)).sum() for x in maps).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert model.stem[0].conv.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("name", ["edge", "sage", "gin"])
def test_graph_conv_variant_matches_definition(name):
    conv = randomize_norms(GRAPH_CONVS[name](8, 9, True, {"type": "BN"})).double().eval()
    h, grid = torch.randn(1, 8, 5, 6, dtype=torch.float64), WindowGrid(8, 4, 4)
    nodes = h[0].flatten(1).T[:, None, :, None, None]
    indices = nearest_neighbours(h.permute(0, 2, 3, 1), grid, 9).flatten(0, 2)
    for center, row, actual in zip(nodes, indices, conv(h, grid)[0].flatten(1).T, strict=True):
        neighbors = [nodes[j] for j in set(row.tolist())]
        if name == "edge":
            expected = torch.cat([conv.message(torch.cat([center, x - center], 1)) for x in neighbors]).amax(
                0
            )
        elif name == "sage":
            expected = torch.cat([center[0], torch.cat([conv.message(x) for x in neighbors]).amax(0)])
        else:
            expected = (1 + conv.epsilon) * center + sum(neighbors)
        torch.testing.assert_close(actual, expected.flatten())


@pytest.mark.parametrize("shape", [(1, 3, 203, 77), (5, 3, 40, 24)])
@pytest.mark.parametrize("graph_conv", ["mr", "gin"])
def test_inference_on_fast_path_matches_reference(shape, graph_conv, monkeypatch):
    monkeypatch.setattr(bands, "CPU_CHUNK_ELEMENTS", 4096)
    model = randomize_norms(WiGNet(TINY_ARCH, graph_conv=graph_conv)).double().eval()
    x = torch.randn(shape, dtype=torch.float64)
    with torch.no_grad():
        fast = model(x)
        with plain_path():
            torch.testing.assert_close(fast, model(x), rtol=1e-9, atol=1e-6)


def test_fused_float32_convolutions_match_reference():
    model = randomize_norms(WiGNet(TINY_ARCH, k=64, adaptive_k=False)).eval()  # The neighbors cannot differ.
    x = torch.randn(2, 3, 70, 90)
    with torch.no_grad():
        fast = model(x)
        with plain_path():
            torch.testing.assert_close(fast, model(x), rtol=1e-4, atol=1e-4)


def test_inference_uses_weights_modified_through_data():
    model, x = WiGNet(TINY_ARCH).eval(), torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        before = model(x)
        model.stem[0].conv.weight.data.mul_(3)
        assert torch.equal(model(x)[0], copy.deepcopy(model)(x)[0]) and not torch.equal(
            model(x)[0], before[0]
        )


@pytest.mark.parametrize("with_cp", [False, True])
def test_training_on_fast_path_matches_reference(with_cp):
    fast_model = randomize_norms(WiGNet(TINY_ARCH, with_cp=with_cp)).double()
    reference_model, x = copy.deepcopy(fast_model), torch.randn(2, 3, 70, 50, dtype=torch.float64)
    reference_model.with_cp = False
    sum(x.sin().sum() for x in fast_model(x)).backward()
    with plain_path():
        sum(x.sin().sum() for x in reference_model(x)).backward()
    torch.testing.assert_close(
        *([weight.grad for weight in model.parameters()] for model in (fast_model, reference_model))
    )
    torch.testing.assert_close(fast_model.state_dict(), reference_model.state_dict())


def test_frozen_stages_and_norm_eval_prevent_updates():
    model = WiGNet(TINY_ARCH, frozen_stages=1).train()
    before = copy.deepcopy(model.state_dict())
    model(torch.randn(2, 3, 64, 64))[-1].square().sum().backward()
    for name, weight in model.named_parameters():
        assert (weight.grad is None) == name.startswith(("stem", "stages.0"))
    updated = [key for key, value in model.state_dict().items() if not torch.equal(value, before[key])]
    assert updated and not any(key.startswith(("stem", "stages.0")) for key in updated)
    norms = [
        m for m in WiGNet(TINY_ARCH, norm_eval=True).train().modules() if isinstance(m, torch.nn.BatchNorm2d)
    ]
    assert not any(norm.training for norm in norms)


@pytest.mark.parametrize(
    "options",
    [{"arch": "xl"}, {"out_indices": (4,)}, {"graph_conv": "gat"}, {"k": 65}, {"arch": {"channels": (8,)}}],
)
def test_invalid_argument_raises_error_with_name(options):
    with pytest.raises(WigsegError, match=next(iter(options))):
        WiGNet(**options)


@pytest.mark.parametrize("fast", [False, True])
def test_forward_matches_upstream_outputs(reference_data_root, tmp_path, fast):
    vectors = np.load(reference_data_root / "vectors/wignet_tiny.npz")
    state = {
        "module." + key[6:]: torch.from_numpy(vectors[key]) for key in vectors if key.startswith("state/")
    }
    torch.save({"state_dict": state, "args": argparse.Namespace(lr=0.1)}, tmp_path / "authors.pth.tar")
    x = (torch.from_numpy(vectors["input_uint8"]).double() / 255 - 0.5) / 0.5
    backbone = load_pretrained(tmp_path / "authors.pth.tar", pos_embed=True)
    classifier = load_pretrained(
        tmp_path / "authors.pth.tar", WiGNetClassifier, pos_embed=True, num_classes=10, head_channels=16
    )
    with torch.set_grad_enabled(not fast):
        outputs = [*backbone.double().eval()(x), classifier.double().eval()(x)]
    for output, name in zip(
        outputs, ["backbone.1", "backbone.4", "backbone.7", "backbone.10", "logits"], strict=True
    ):
        np.testing.assert_allclose(output.detach(), vectors[f"output/{name}"], atol=1e-5, rtol=0)


def test_upstream_ti_checkpoint_loads_every_parameter(reference_data_root, tmp_path):
    rows = [
        line.split("\t")
        for line in (reference_data_root / "vectors/wignet_ti_256_keys.tsv").read_text().splitlines()
    ]
    state = {
        key: torch.ones([int(n) for n in shape.split("x") if n.isdigit()])
        for key, shape in rows
        if "." in key
    }
    torch.save({"state_dict": state}, tmp_path / "ti.pth")
    assert all((weight == 1).all() for weight in load_pretrained(tmp_path / "ti.pth", arch="ti").parameters())


def test_convert_upstream_state_dict_renames_keys():
    names = {
        "stem.convs.4.bias": "stem.1.norm.bias",
        "backbone.1.0.graph_conv.gconv.nn.0.weight": "stages.0.block1.graph_conv.update.conv.weight",
        "backbone.2.conv.1.running_var": "stages.1.downsample.norm.running_var",
        "backbone.3.1.fc2.0.bias": "stages.1.block0.ffn.1.conv.bias",
        "prediction.4.weight": "head.classes.conv.weight",
    }
    assert list(convert_upstream_state_dict(dict.fromkeys(names))) == list(names.values())


def test_timm_checkpoint_loads_into_backbone_and_logs_dropped_keys(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(
        "wigseg.models.backbones.wignet_weights.print_log", lambda text, **_: logged.append(text)
    )
    classifier = timm.create_model("wignet_ti", arch=TINY_ARCH, num_classes=5, pos_embed=True).eval()
    torch.save({"state_dict": classifier.state_dict()}, tmp_path / "timm.pth")
    backbone, x = load_pretrained(tmp_path / "timm.pth", out_indices=(0, 1)).eval(), torch.randn(2, 3, 64, 64)
    assert classifier(x).shape == (2, 5)
    torch.testing.assert_close(list(backbone(x)), classifier.forward_intermediates(x, [0, 1])[1])
    assert all(
        category in " ".join(logged) for category in ("classifier", "stages not built", "position embedding")
    )


def test_timm_features_only_and_headless_models_have_expected_shapes():
    model = timm.create_model("wignet_ti", features_only=True, out_indices=(1, 2)).eval()
    assert [x.shape[1:] for x in model(torch.randn(1, 3, 64, 96))] == [(96, 8, 12), (240, 4, 6)]
    assert (model.feature_info.channels(), model.feature_info.reduction()) == ([96, 240], [8, 16])
    headless = timm.create_model("wignet_ti", arch=TINY_ARCH, num_classes=0, in_chans=1).eval()
    assert headless(torch.randn(1, 1, 40, 40)).shape == (1, 1024)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pos_embed": True}, "missing"),
        ({"arch": TINY_ARCH | {"blocks": (2, 1, 2, 2)}}, "unexpected"),
        ({"arch": TINY_ARCH | {"channels": (8, 16, 24, 40)}}, "size mismatch"),
    ],
)
def test_mismatched_checkpoint_raises_error(tmp_path, options, message):
    torch.save(WiGNet(TINY_ARCH).state_dict(), tmp_path / "weights.pth")
    with pytest.raises(WigsegError, match=message):
        load_pretrained(tmp_path / "weights.pth", **options)


def test_rgb_checkpoint_initializes_fourth_channel_to_zero(tmp_path):
    rgb, x = WiGNet(TINY_ARCH).double().eval(), torch.randn(1, 4, 32, 32, dtype=torch.float64)
    torch.save(rgb.state_dict(), tmp_path / "rgb.pth")
    torch.testing.assert_close(
        load_pretrained(tmp_path / "rgb.pth", in_channels=4).double().eval()(x), rgb(x[:, :3])
    )
