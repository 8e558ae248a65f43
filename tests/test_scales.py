import pytest
import torch

from tests.helpers import build_tiny_segmentor, make_scene
from wigseg.errors import WigsegError
from wigseg.models import Refiner


def test_scales_average_logits_of_models_with_scaled_context_inputs():
    image, model = torch.from_numpy(make_scene((40, 56))[0]), build_tiny_segmentor().eval()
    images, logits = image[None].permute(0, 3, 1, 2), []
    actual = Refiner(model, scales=(0.7, 1, 1.5), flip=True, precision="float32")(image)
    assert model.view_size == 32
    for model.view_size in (24, 32, 48):
        compute_logits = torch.no_grad(Refiner(model).compute_logits)
        logits += [compute_logits(images), compute_logits(images.flip(3)).flip(3)]
    expected = 255 * torch.cat(logits).mean(0)[0].sigmoid()
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=0.51)


def test_predict_batch_applies_scales():
    image, model = torch.from_numpy(make_scene((40, 56))[0]), build_tiny_segmentor().eval()
    (actual,) = Refiner(model).predict_batch([image], scales=(0.7, 1.5))
    assert torch.equal(actual, Refiner(model)(image, scales=(0.7, 1.5)))
    assert not torch.equal(actual, Refiner(model)(image))


@pytest.mark.parametrize("scales", [(), (0,), (1, float("nan")), (75,), 1.5])
def test_invalid_scales_raise(scales):
    with pytest.raises(WigsegError, match="scales must be"):
        Refiner(build_tiny_segmentor(), scales=scales)


def test_scales_with_fixed_size_encoder_raise():
    backbone = {"type": "TimmEncoder", "name": "test_vit", "out_indices": (1,), "img_size": 32}
    refiner = Refiner(build_tiny_segmentor(context={"backbone": backbone}).eval(), scales=(2,))
    with pytest.raises(WigsegError, match="img_size=32"):
        refiner(torch.zeros(8, 8, 3, dtype=torch.uint8))
