"""Fast paths must not change what a user or a tool observes."""

import multiprocessing
import os
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from mmengine.analysis import get_model_complexity_info
from timm.layers import Attention
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import TINY_ARCH, build_tiny_segmentor, make_scene, randomize_norms, run_python
from tests.test_segmentor import amplify_correction
from wigseg import Predictor, WiGNet
from wigseg.accelerate import bands
from wigseg.accelerate.folded import FoldedConv
from wigseg.accelerate.precision import cache_weight_casts
from wigseg.models import Grafting
from wigseg.models.layers import Conv, select_attention_by_device
from wigseg.ops.mode import plain_path


@pytest.fixture(autouse=True)
def use_small_row_chunks(monkeypatch):
    monkeypatch.setattr(bands, "CPU_CHUNK_ELEMENTS", 2048)


def count_operators(model, x):
    """The profiler is the one observer that leaves the fast paths on."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(x)
    return Counter(event.name for event in profile.events())


def test_backbone_in_inference_is_folded_and_chunked_by_default():
    model = WiGNet(TINY_ARCH, out_indices=(0,)).eval()
    convs = sum(isinstance(layer, Conv) for layer in model.modules())
    counts = count_operators(model, torch.randn(1, 3, 200, 64))
    assert not counts["aten::batch_norm"] and counts["FusedMaxRelative"] > 2
    assert counts["mkldnn::_convolution_pointwise"] + counts["aten::conv2d"] > convs


@pytest.mark.parametrize("training", [False, True])
def test_layer_hook_is_called_once_with_full_feature_map(training):
    model = randomize_norms(WiGNet({"channels": (8,), "blocks": (2,)})).double().train(training)
    x = torch.randn(1, 3, 96, 64, dtype=torch.float64)

    def record_outputs(layer):
        recorded = []
        with (
            layer.register_forward_hook(lambda _, __, y: recorded.append(y)),
            torch.set_grad_enabled(training),
        ):
            model(x)
        return recorded

    for name, layer in model.named_modules():
        with plain_path():
            expected = record_outputs(layer)
        assert len(expected) == (not name.endswith(("drop_path", "stages", "stages.0"))), name
        torch.testing.assert_close(record_outputs(layer), expected, rtol=1e-7, atol=1e-6, msg=name)


def test_global_hook_is_called_once_per_convolution():
    model, recorded = build_tiny_segmentor().eval(), Counter()
    with (
        nn.modules.module.register_module_forward_hook(lambda layer, *_: recorded.update([layer])),
        torch.no_grad(),
    ):
        model(torch.zeros(1, 3, 100, 64))
    used = [layer for layer in model.detail.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    assert [recorded[layer] for layer in used] == [1] * len(used)


def count_flops(model, *inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops()


def test_flop_counters_match_paper():
    model, x = WiGNet("ti").eval(), torch.randn(1, 3, 256, 256)
    with torch.no_grad():
        flops = count_flops(model, x)
    assert flops == count_flops(model, x) == pytest.approx(2 * 2.1e9, rel=0.02)
    assert get_model_complexity_info(model, (3, 256, 256))["flops"] == pytest.approx(2.1e9, rel=0.03)


def test_flop_count_includes_grafting_attention():
    channels, position_count, x = 16, 64, torch.randn(1, 16, 8, 8)
    linear, attention, convs = 4 * channels**2, 2 * 16 * channels, 2 * 9 * channels**2
    with torch.no_grad():
        assert count_flops(Grafting(16, 2, 4).eval(), x, x) == 2 * position_count * (
            linear + attention + convs
        )


class SubtractMean(nn.Module):
    def forward(self, x):
        return x - x.mean((2, 3), keepdim=True)


class MeanSubtractingConv(nn.Conv2d):
    def forward(self, x):
        return SubtractMean()(super().forward(x))


def subclass_grafting(model):
    class Pooling(Grafting):
        def _project_qkv(self, detail, context, grid):
            return super()._project_qkv(SubtractMean()(detail), context, grid)

    model.decoder.grafting.__class__ = Pooling


def get_block(model):
    return model.detail.backbone.stages[0]["block1"]


MODIFICATIONS = {
    "pooling added": lambda m: get_block(m).ffn.append(SubtractMean()),
    "pooling wrapped around": lambda m: setattr(
        get_block(m), "ffn", nn.Sequential(get_block(m).ffn, SubtractMean())
    ),
    "a wider kernel": lambda m: setattr(get_block(m), "to_nodes", Conv(8, 8, 3)),
    "a wider kernel in the decoder": lambda m: setattr(m.decoder.after[0], "mix", Conv(8, 8, 9)),
    "another norm": lambda m: setattr(m.detail.backbone.stem[1], "norm", nn.InstanceNorm2d(8)),
    "another convolution": lambda m: setattr(get_block(m).from_nodes, "conv", MeanSubtractingConv(16, 8, 1)),
    "no bias": lambda m: setattr(get_block(m).from_nodes.conv, "bias", None),
    "another padding": lambda m: setattr(m.detail.backbone.stem[2].conv, "padding_mode", "circular"),
    "a replaced forward": lambda m: setattr(get_block(m).to_nodes, "forward", SubtractMean()),
    "a hook that changes the output": lambda m: (
        get_block(m).ffn[0].register_forward_hook(lambda *a: SubtractMean()(a[2]))
    ),
    "a subclass": subclass_grafting,
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_fast_path_with_modified_layer_matches_reference(modification):
    model, images = build_tiny_segmentor(), torch.randint(256, (1, 3, 200, 64), dtype=torch.uint8)
    MODIFICATIONS[modification](model)
    model = amplify_correction(model)
    with torch.no_grad():
        fast = model(images)
        with plain_path():
            torch.testing.assert_close(fast, model(images), rtol=0, atol=1e-6)


def test_predictor_after_load_state_dict_uses_new_weights(trained_work_dir):
    image = make_scene()[0]
    predictor = Predictor(trained_work_dir / "best.pth")
    other = Predictor(trained_work_dir / "best.pth")
    before = predictor(image)
    other.model.decoder.pixel_head.convs[1].conv.bias.data += 1
    predictor.model.load_state_dict(other.model.state_dict())
    assert np.array_equal(predictor(image), other(image)) and predictor(image).mean() > before.mean()


def test_cached_weight_cast_matches_autocast_after_weight_update():
    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(3, 8)
    cache_weight_casts(layer)
    for _ in range(2):
        for use_autocast in (True, False):
            with torch.autocast("cpu", enabled=use_autocast):
                assert torch.equal(layer(x), nn.functional.linear(x, layer.weight, layer.bias))
        layer.load_state_dict(nn.Linear(8, 8).state_dict())


FORK_SCRIPT = """
import multiprocessing, sys, numpy as np, torch, wigseg
torch.set_num_threads(2)
predictor, image = wigseg.Predictor(sys.argv[1]), np.zeros((300, 400, 3), np.uint8)
def compute_area(_):
    return int((predictor(image) > 128).sum())
expected = compute_area(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(compute_area, range(2)).get(60) == [expected, expected], torch.get_num_threads())
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="fork is not available")
def test_predictor_in_forked_workers_matches_parent(trained_work_dir):
    assert (
        run_python(
            "-c", FORK_SCRIPT, trained_work_dir / "best.pth", env=os.environ | {"OMP_NUM_THREADS": "2"}
        )
        == "True 2\n"
    )


def test_cpu_kernel_compiles_without_writable_cache_directory(monkeypatch):
    from numba.core import caching

    from wigseg.ops.graph_cpu import _compile_kernel

    def raise_permission_error(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert _compile_kernel(lambda x: x + 1)(1) == 2


def test_attention_on_cpu_is_fused_only_in_float32_inference():
    layer, x = Attention(16, 2).eval(), torch.randn(1, 9, 16)
    select_attention_by_device(layer)
    expected = layer(x)
    assert not layer.fused_attn
    with torch.no_grad():
        assert layer.fused_attn
        torch.testing.assert_close(layer(x), expected)
        for context in (plain_path(), torch.autocast("cpu")):
            with context:
                assert not layer.fused_attn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@torch.no_grad()
def test_folded_conv_packs_weight_once_for_each_input_shape():
    conv, inputs = torch.nn.Conv2d(96, 384, 1), [torch.randn(1, 96, size, size) for size in (4, 8, 4, 8)]
    pack_weight = torch.ops.mkldnn._reorder_convolution_weight
    with patch.object(torch.ops.mkldnn, "_reorder_convolution_weight", wraps=pack_weight) as pack:
        layer = FoldedConv(conv, None, "none", inputs[0])
        for x in inputs:
            torch.testing.assert_close(layer(x, None), conv(x), rtol=0, atol=1e-5)
    assert [call.args[-1] for call in pack.call_args_list] == [x.shape for x in inputs[:2]]
