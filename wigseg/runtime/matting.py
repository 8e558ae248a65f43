"""The matting network as a function on arrays, which is the form that `wigseg.rendering` takes."""

import numpy as np
import torch
from torch import Tensor

from wigseg.accelerate.folded import cache_folded_layers
from wigseg.models import MattingNetwork
from wigseg.rendering.learned_matting import MattingPrediction
from wigseg.runtime.zoo import load_matting_network


def predict_matting_outputs(network: MattingNetwork, rgb: Tensor, foreground: Tensor) -> tuple[Tensor, ...]:
    """uint8 RGB (H, W, 3) and a bool mask (H, W) -> the fields of a `MattingPrediction`."""
    # A channels-last mask would make the single-channel pooling slower.
    image, mask = rgb[None].permute(0, 3, 1, 2).float(), foreground[None, None].float()
    matte = network.predict_matte(image, mask)
    return (
        matte.transition_logits[0, 0].sigmoid(),
        matte.alpha_coefficients[0].permute(1, 2, 0).contiguous(),
        matte.compute_alpha(image)[0, 0].clamp(0, 1),
    )


def run_matting_network(rgb: np.ndarray, foreground: np.ndarray) -> MattingPrediction:
    """A `MattingFunction`. The first call loads the weights; most images need no call."""
    with torch.no_grad(), cache_folded_layers():
        outputs = predict_matting_outputs(load_matting_network(), *map(torch.from_numpy, (rgb, foreground)))
    return MattingPrediction(*(x.numpy() for x in outputs))
