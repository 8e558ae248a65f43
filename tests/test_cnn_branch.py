"""The pretrained CNN beside the detail branch, and the ignore mask."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import build_tiny_segmentor, randomize_norms, save_resnet
from tests.test_segmentor import amplify_correction
from wigseg import WigsegError
from wigseg.models import Context, Refiner, ResNetFront
from wigseg.models.heads.context_head import ContextWithoutCnn
from wigseg.models.priors import compute_ignore_mask
from wigseg.ops.mode import plain_path

RESNET_CONFIG = {"backbone": {"type": "ResNetFront", "blocks": (1, 1)}}
FULL_IMAGE_BOX = torch.tensor([[[0, 0, 1, 1]]])


@pytest.mark.parametrize("size", [(64, 96), (33, 71)])
def test_resnet_front_matches_timm_features(tmp_path, size):
    resnet = save_resnet(
        tmp_path / "model.safetensors", randomize_norms(timm.create_model("resnet18"))
    ).eval()
    truncated_resnet, x = (
        ResNetFront((2, 2, 2), pretrained=True, folder=str(tmp_path)),
        torch.randn(2, 3, *size),
    )
    truncated_resnet.init_weights()
    with torch.no_grad():
        expected = resnet.forward_intermediates(x, indices=[1, 2, 3], intermediates_only=True)
        torch.testing.assert_close(truncated_resnet(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("joins", ["stages", "maps", "nowhere"])
def test_decode_with_cnn_depends_on_cnn_and_not_on_context_features(joins):
    model = amplify_correction(build_tiny_segmentor(cnn=RESNET_CONFIG | {"joins": joins}))
    crop, prior = torch.randint(256, (1, 3, 45, 70)), torch.randn(1, 1, 45, 70).double()

    def compute_correction(features, context_type=Context):
        return model.decode(context_type(features, prior), crop, prior, FULL_IMAGE_BOX).correction

    with torch.no_grad():
        baseline = compute_correction(prior)
        assert torch.equal(compute_correction(-prior), baseline)
        assert (compute_correction(prior, ContextWithoutCnn) - baseline).abs().mean() > 1e-4
        with plain_path():
            torch.testing.assert_close(compute_correction(prior), baseline, rtol=0, atol=1e-6)


def test_cnn_branch_dropped_crops_get_zero_features():
    cnn, images = build_tiny_segmentor(cnn=RESNET_CONFIG | {"drop": 0.5}).cnn, torch.rand(4, 3, 40, 40) * 255
    additions, keys = cnn(images)
    assert all(not x[:2].any() and x[2:].any() for x in (*additions, keys))
    assert torch.equal(keys[:2], cnn.create_zero_features(images[:2]).keys)
    keys.square().sum().backward()
    assert all(weight.grad is None for weight in cnn.backbone.parameters())
    assert cnn.eval()(images).keys[:2].any()


def test_refiner_skips_cnn_above_cnn_side_and_context_with_prior():
    model, input_widths = (
        build_tiny_segmentor(cnn=RESNET_CONFIG, test_cfg={"passes": (64,), "dense": True}).eval(),
        [],
    )
    for module in (model.cnn, model.context):
        module.register_forward_pre_hook(lambda _, inputs: input_widths.append(inputs[0].shape[3]))
    image = torch.zeros(50, 200, 3, dtype=torch.uint8)
    Refiner(model)(image)
    Refiner(model, cnn_side=100)(image, prior=torch.zeros(5, 20))
    assert input_widths == [model.view_size, 64, 200, 64]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cnn": RESNET_CONFIG | {"joins": "late"}}, "joins"),
        ({"cnn": {"backbone": {"type": "ResNetFront", "blocks": (1,)}}}, "stride of 8"),
        ({"cnn": RESNET_CONFIG, "detail": RESNET_CONFIG}, "Only WiGNet"),
    ],
)
def test_segmentor_with_invalid_cnn_raises_error(overrides, message):
    with pytest.raises(WigsegError, match=message):
        build_tiny_segmentor(**overrides)


@given(st.integers(0, 40), st.integers(0, 40), st.booleans())
def test_ignore_mask_covers_only_wide_confident_errors(top, left, inverted):
    masks, prior = torch.zeros(1, 1, 128, 128), torch.full((1, 1, 128, 128), -8.0)
    patch = (..., slice(top, top + 30), slice(left, left + 30))
    masks[patch], masks[..., 120:123, :], masks[..., 80:110, 80:110] = 1, 1, 1
    prior[..., 80:110, 80:110] = -1
    expected = torch.zeros_like(masks)
    expected[patch] = 1
    prior, masks = (-prior, 1 - masks) if inverted else (prior, masks)
    assert torch.equal(compute_ignore_mask(prior, masks, 16), expected)


def test_external_resnet_stays_out_of_state_dict_and_is_verified(tmp_path):
    path, x = tmp_path / "model.safetensors", torch.randn(1, 3, 40, 40)
    save_resnet(path, randomize_norms(timm.create_model("resnet18")))
    embedded = ResNetFront((1, 1), pretrained=True, folder=str(tmp_path))
    embedded.init_weights()
    external = ResNetFront((1, 1), folder=str(tmp_path), external=True)
    state = external.state_dict()
    assert list(state) == ["sha256"]
    external.load_state_dict(state)
    torch.testing.assert_close(external(x), embedded(x), rtol=0, atol=0)

    save_resnet(path, timm.create_model("resnet18"))
    other = ResNetFront((1, 1), folder=str(tmp_path), external=True)
    with pytest.raises(WigsegError, match="SHA-256 differs"):
        other.load_state_dict(state)
    other.load_state_dict(embedded.state_dict())  # A checkpoint's own weights take precedence.
    torch.testing.assert_close(other(x), embedded(x), rtol=0, atol=0)
    path.write_bytes(b"")
    with pytest.raises(WigsegError, match=r"in the subdirectory resnet18\.tv_in1k"):
        ResNetFront(folder=str(tmp_path), external=True)


def test_init_weights_loads_pretrained_resnet(tmp_path):
    save_resnet(tmp_path / "model.safetensors", timm.create_model("resnet18"))
    options = {"blocks": (1, 1), "pretrained": True, "folder": str(tmp_path)}
    model, truncated_resnet = (
        build_tiny_segmentor(cnn={"backbone": {"type": "ResNetFront", **options}}),
        ResNetFront(**options),
    )
    model.init_weights()
    truncated_resnet.init_weights()
    torch.testing.assert_close(model.cnn.backbone.state_dict(), truncated_resnet.state_dict(), rtol=0, atol=0)
