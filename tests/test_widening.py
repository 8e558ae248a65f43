import pytest
import torch

from tests.helpers import build_tiny_segmentor, make_tiny_config, randomize_norms
from wigseg.checkpoints.formats import read_weights
from wigseg.config_files import find_config
from wigseg.engine.config.inheritance import read_config
from wigseg.errors import WigsegError
from wigseg.models.backbones.widening import can_contain_weights, compute_channel_indices
from wigseg.models.branch import DetailBranch


def make_detail_config(channels, blocks, **options):
    """With k=64 every node of a window is a neighbor, so the position bias has no effect."""
    arch = {"channels": channels, "blocks": blocks}
    return {"backbone": {"type": "WiGNet", "arch": arch, "k": 64, "always_shift": True, **options}}


def save_source(path, detail):
    model = randomize_norms(build_tiny_segmentor(detail=detail)).eval()
    torch.save({"state_dict": model.state_dict(), "meta": {"model": make_tiny_config(detail=detail)}}, path)
    return model.detail


def test_widened_branch_computes_source_features_and_trains_added_weights(tmp_path):
    path, mean = tmp_path / "source.pth", (0.5, 0.5, 0.5)
    source = save_source(path, make_detail_config((8, 16), (2, 1)) | {"mean": mean, "std": (0.2, 0.3, 0.4)})
    branch = DetailBranch(**make_detail_config((24, 20, 32), (2, 3, 1)), mean=mean, pretrained=str(path))
    branch.init_weights()
    inputs = torch.rand(2, 3, 48, 40) * 255, torch.randn(2, 1, 48, 40)
    expected_maps, actual_maps = (x.eval()(x.pixels(*inputs)) for x in (source, branch))
    for expected, actual in zip(expected_maps, actual_maps, strict=False):
        indices = compute_channel_indices(expected.shape[1], actual.shape[1])
        torch.testing.assert_close(actual[:, indices], expected, rtol=1e-4, atol=1e-4)
    sum(x.square().mean() for x in actual_maps).backward()
    assert all(x.grad[x == 0].ne(0).all() for name, x in branch.named_parameters() if "norm.weight" in name)


@pytest.mark.parametrize(
    "config",
    [
        make_detail_config((8, 8), (2, 1)),
        make_detail_config((8, 16), (1, 1)),
        make_detail_config((8, 16), (2, 1), graph_conv="sage"),
    ],
)
def test_pretrained_is_skipped_for_incompatible_backbone(config, tmp_path):
    save_source(tmp_path / "source.pth", make_detail_config((8, 16), (2, 1)))
    branch = DetailBranch(**config, pretrained=str(tmp_path / "source.pth"))
    initial_state = {key: value.clone() for key, value in branch.state_dict().items()}
    branch.init_weights()
    torch.testing.assert_close(branch.state_dict(), initial_state)


def test_pretrained_without_detail_branch_raises(tmp_path):
    save_source(tmp_path / "source.pth", None)
    with pytest.raises(WigsegError, match="has no WiGNet"):
        DetailBranch(**make_detail_config((8,), (1,)), pretrained=str(tmp_path / "source.pth")).init_weights()


def test_reference_config_can_contain_its_pretrained_weights():
    branch = DetailBranch(**read_config(find_config("wignet_grafting_uhrsd")).model.detail)
    assert can_contain_weights(branch.backbone, read_weights(branch.pretrained, "detail.backbone"))
