import json
import time
from pathlib import Path

import pytest
import torch
from mmseg.registry import MODELS
from torch import nn
from torch._subclasses import FakeTensor
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import TINY_ARCH, run_cli
from wigseg import Predictor
from wigseg.engine.config.loading import load_config
from wigseg.models import Refiner
from wigseg.profiling.measurement import OTHER_KEY, count_flops, measure_costs
from wigseg.profiling.targets import ProfileTarget
from wigseg.runtime.zoo import load_model

pytestmark = pytest.mark.usefixtures("first_release")


def run_profile(*arguments):
    assert run_cli("profile", *arguments, "--repeats", 1, "--json", "costs.json") == 0
    return [result["parts"] for result in json.loads(Path("costs.json").read_text())["results"]]


def count_reference_flops(call):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        call()
    return {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}


@pytest.mark.parametrize(("source", "depth"), [("config.py", 1), ("weights.safetensors", 2)])
def test_profile_command_saliency_model_matches_torch_flop_counter(source, depth, capsys):
    small, large = run_profile(source, "--sizes", "96x72", "200x150", "--depth", depth)
    model, image = load_model("weights.safetensors"), torch.zeros(150, 200, 3, dtype=torch.uint8)
    flops = count_reference_flops(lambda: Refiner(model, dense=True)(image))
    assert large["total"]["flops"] == flops["Global"] > small["total"]["flops"]
    name, counter_name = (
        ("decoder", "Decoder") if depth == 1 else ("detail.backbone", "DetailBranch.backbone")
    )
    assert large[name]["flops"] == flops[counter_name]
    assert large[name]["parameters"] == sum(
        weight.numel() for weight in model.get_submodule(name).parameters()
    )
    total = large.pop("total")
    for key in ("parameters", "flops", "seconds"):
        assert sum(submodule[key] for submodule in large.values()) == pytest.approx(total[key])
    assert total["parameters"] == sum(weight.numel() for weight in model.parameters())
    assert "at 200×150, dense, float32" in capsys.readouterr().out


def test_count_flops_dense_target_uses_fake_tensors():
    model, image = load_model("weights.safetensors"), torch.zeros(72, 96, 3, dtype=torch.uint8)
    expected_mask, outputs = Refiner(model)(image), []
    with model.decoder.register_forward_hook(lambda *call: outputs.append(call[-1].correction)):
        assert count_flops(ProfileTarget(model, image, "float32"), 1)["decoder"] > 0
    assert outputs and all(isinstance(output, FakeTensor) for output in outputs)
    assert torch.equal(Refiner(model)(image), expected_mask)


def test_profile_command_real_image_matches_predictor_flops():
    (costs,) = run_profile("weights.safetensors", "--photo", "pairs/images/0.png", "--device", "cpu")
    predictor = Predictor("weights.safetensors", "cpu")
    assert costs["total"]["flops"] == count_reference_flops(lambda: predictor("pairs/images/0.png"))["Global"]


def test_profile_command_mmseg_model_counts_head_that_bypasses_hooks():
    overrides = {"model.backbone.arch": None, "model.neck.in_channels": list(TINY_ARCH["channels"])}
    overrides |= {f"model.backbone.arch.{key}": list(sizes) for key, sizes in TINY_ARCH.items()}
    cfg_options = [f"{key}={value}" for key, value in overrides.items()]
    (costs,) = run_profile("fpn_wignet_cityscapes", "--sizes", "96x64", "--cfg-options", *cfg_options)
    model = MODELS.build(load_config("fpn_wignet_cityscapes", overrides).model).eval()
    feature_maps = model.extract_feat(images := torch.zeros(1, 3, 64, 96))
    assert list(costs) == ["backbone", "neck", "decode_head", OTHER_KEY, "total"]
    head_flops = count_reference_flops(lambda: model.decode_head(feature_maps))["Global"]
    assert costs["decode_head"]["flops"] == head_flops
    assert costs["total"]["flops"] == count_reference_flops(lambda: model(images))["Global"]


def test_measure_costs_attributes_time_and_memory_to_submodule():
    class Submodule(nn.Module):
        def __init__(self, seconds, buffer_size):
            super().__init__()
            self.seconds, self.buffer_size = seconds, buffer_size

        def forward(self):
            time.sleep(self.seconds)
            return torch.zeros(self.buffer_size, dtype=torch.uint8)[:1000].clone()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.slow, self.large = (
                Submodule(0.05, 10**4),
                nn.ModuleList([Submodule(0, 10**6), Submodule(0, 10**7)]),
            )

        def inference(self, images, sizes):
            return [self.slow(), *(submodule() for submodule in self.large)]

    costs = measure_costs(
        ProfileTarget(Model(), torch.zeros(1, 1, 3, dtype=torch.uint8), "float32"), repeats=1
    )
    assert costs["slow"].seconds >= 0.05
    assert costs["slow"].peak_bytes == pytest.approx(11_000, abs=100)
    assert costs["large"].peak_bytes == costs["total"].peak_bytes == pytest.approx(10_003_000, abs=100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.pth"], "no such checkpoint"),
        (["config.py", "--device", "unknown"], "cannot be used"),
        (["weights.safetensors", "--cfg-options", "crop_size=1"], "is a checkpoint"),
    ],
)
def test_profile_command_invalid_input_is_named_in_error(arguments, message, capsys):
    assert run_cli("profile", *arguments) == 1
    assert message in capsys.readouterr().err
