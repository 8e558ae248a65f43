"""Low-rank adapters, against a timm model whose matrices are updated directly."""

import copy

import pytest
import safetensors.torch
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import build_tiny_segmentor as build_segmentor
from tests.helpers import make_tiny_config
from wigseg import Predictor, WigsegError
from wigseg.models import AdaptedEncoder, FrozenEncoder, Refiner

LAYER_NAMES = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")


@pytest.fixture
def pretrained(tmp_path):
    network = timm.create_model("test_vit", dynamic_img_size=True).eval()
    safetensors.torch.save_file(network.state_dict(), tmp_path / "model.safetensors")
    return network


@pytest.fixture
def encoder(pretrained, tmp_path):
    return randomize_adapters(AdaptedEncoder("test_vit", (2, 5), rank=4, folder=str(tmp_path)))


def randomize_adapters(model):
    for name, weight in model.named_parameters():
        if name.endswith(".up"):
            torch.nn.init.normal_(weight, std=0.2)
    return model


@torch.no_grad()
def compute_expected_tokens(pretrained, state, x):
    network = copy.deepcopy(pretrained)
    for block_index, block in enumerate(network.blocks):
        for layer_index, name in enumerate(LAYER_NAMES):
            prefix = f"adapters.{block_index}.{layer_index}"
            block.get_submodule(name).weight += state[f"{prefix}.up"] @ state[f"{prefix}.down"]
    return network.forward_features(x)[:, 1:]


def assert_matches_oracle(encoder, pretrained, size=(96, 128)):
    x = torch.randn(2, 3, *size)
    expected = compute_expected_tokens(pretrained, encoder.state_dict(), x)
    assert (expected - pretrained.forward_features(x)[:, 1:]).abs().mean() > 0.05
    torch.testing.assert_close(encoder(x)[-1].flatten(2).mT, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [(160, 160), (96, 224)])
def test_forward_merged_or_not_equals_changed_matrices(encoder, pretrained, size):
    assert_matches_oracle(encoder, pretrained, size)
    for _ in range(2):
        encoder.merge_adapters()
        assert_matches_oracle(encoder, pretrained, size)


def test_forward_size_between_patches_rounds_to_nearest_grid(encoder):
    assert encoder(torch.randn(1, 3, 5, 90))[0].shape[2:] == (1, 6)


def test_state_dict_holds_only_adapters_and_hash(encoder):
    encoder.merge_adapters()
    assert {key.rpartition(".")[2] for key in encoder.state_dict()} == {"sha256", "down", "up"}


def test_load_state_dict_after_merge_replaces_adapters(encoder, pretrained):
    other_state = randomize_adapters(copy.deepcopy(encoder)).state_dict()
    encoder.merge_adapters()
    encoder.load_state_dict(other_state)
    assert encoder.is_merged and torch.equal(encoder.adapters[0][0].up, other_state["adapters.0.0.up"])
    assert_matches_oracle(encoder, pretrained)


def test_train_after_merge_updates_only_unfrozen_adapters(pretrained, tmp_path):
    encoder = AdaptedEncoder("test_vit", (5,), rank=4, frozen_blocks=4, folder=str(tmp_path))
    randomize_adapters(encoder).merge_adapters()
    encoder.train()
    assert_matches_oracle(encoder, pretrained)
    encoder(torch.randn(1, 3, 64, 64))[0].square().mean(1)[0, 0, 0].backward()
    trained = {
        name[: len("adapters.0")] for name, weight in encoder.named_parameters() if weight.grad is not None
    }
    assert trained == {"adapters.4", "adapters.5"}


def test_merged_encoder_costs_as_much_as_frozen_encoder(encoder, tmp_path):
    encoder.merge_adapters()
    flop_counts, x = [], torch.randn(1, 3, 160, 160)
    for network in (encoder, FrozenEncoder("test_vit", (2, 5), 160, str(tmp_path))):
        with FlopCounterMode(display=False) as counter:
            network(x)
        flop_counts.append(counter.get_total_flops())
    assert flop_counts[0] == flop_counts[1] > 0


def test_predictor_merges_adapters_and_rejects_other_pretrained_file(pretrained, tmp_path):
    backbone = {"type": "AdaptedEncoder", "name": "test_vit", "out_indices": (2, 5), "folder": str(tmp_path)}
    settings = {"context": {"backbone": backbone}, "view_size": 64, "detail": None}
    model, path = randomize_adapters(build_segmentor(**settings)).eval(), tmp_path / "model.pth"
    torch.save({"meta": {"model": make_tiny_config(**settings)}, "state_dict": model.state_dict()}, path)
    image = torch.randint(256, (50, 70, 3), dtype=torch.uint8)
    predictor = Predictor(path, "cpu", encoder_dir=tmp_path, precision="float32")
    assert predictor.model.context.backbone.is_merged
    expected = Refiner(model, precision="float32")(image).int()
    assert (torch.from_numpy(predictor(image.numpy())) - expected).abs().max() <= 1
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    safetensors.torch.save_file(
        timm.create_model("test_vit").state_dict(), other_directory / "model.safetensors"
    )
    with pytest.raises(WigsegError, match="SHA-256 differs"):
        Predictor(path, encoder_dir=other_directory)
