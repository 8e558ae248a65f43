"""Traces each network of a model as an ONNX model of its own."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from wigseg.errors import WigsegError
from wigseg.export.tracing import NetworkInput, simplify_model, trace_function
from wigseg.models import Context, GraftingSegmentor
from wigseg.models.heads.context_head import ContextWithoutCnn
from wigseg.ops.mode import plain_path
from wigseg.runtime.matting import predict_matting_outputs
from wigseg.runtime.onnx_sessions import CPU_PROVIDER, OnnxNetwork
from wigseg.runtime.zoo import load_matting_network

# (N, H, W). The tracer records a Python branch on a size for the traced shape only, so others are verified.
TRACED_CROPS_SHAPE, VERIFIED_CROPS_SHAPES = (2, 70, 90), [(1, 301, 267), (3, 21, 33)]
MAX_RELATIVE_ERROR = 0.02  # Of the mean correction. Rounding changes a few nodes' nearest neighbors.


@torch.no_grad()
def trace_context_network(model: GraftingSegmentor, size: int) -> tuple[onnx.ModelProto, Context]:
    """Return the network from uint8 RGB (1, 3, H, W) to a `Context` at `size`², and an example output."""

    def encode_image(image: Tensor) -> tuple[Tensor, ...]:
        # A subclass's `extract_feat` may take no size.
        return tuple(
            model.extract_feat(image) if size == model.view_size else model.extract_feat(image, size)
        )

    image = torch.zeros(1, 3, size + 1, size + 2, dtype=torch.uint8)
    example = Context(*encode_image(image))  # Also caches the position embedding, which is then a constant.
    return simplify_model(
        trace_function(model, encode_image, {"image": NetworkInput(image, (2, 3))})
    ), example


def trace_detail_network(model: GraftingSegmentor, features: Tensor, omits_cnn: bool) -> onnx.ModelProto:
    """Return the network from crops, priors, boxes (N, 4) and the context's `features` to refined logits."""

    def refine_crops(crops: Tensor, priors: Tensor, boxes: Tensor, features: Tensor) -> Tensor:
        context = (ContextWithoutCnn if omits_cnn else Context)(features, features)
        return model.refine_crops(context, crops, priors, boxes[None])

    dynamic_axes = {"crops": (0, 2, 3), "priors": (0, 2, 3), "boxes": (0,), "features": (2, 3)}
    examples = *_create_crops(*TRACED_CROPS_SHAPE), features
    inputs = {
        name: NetworkInput(example, axes)
        for (name, axes), example in zip(dynamic_axes.items(), examples, strict=True)
    }
    network = simplify_model(trace_function(model, refine_crops, inputs))
    _verify_detail_network(network, refine_crops, features)
    return network


@cache
def trace_matting_network() -> onnx.ModelProto:
    """Return the network from the arguments of a `MattingFunction` to the fields of its result."""
    network = load_matting_network()
    inputs = {
        "rgb": NetworkInput(torch.zeros(64, 96, 3, dtype=torch.uint8), (0, 1)),
        "foreground": NetworkInput(torch.zeros(64, 96, dtype=torch.bool), (0, 1)),
    }
    return simplify_model(trace_function(network, partial(predict_matting_outputs, network), inputs))


def _create_crops(count: int, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return random crops, priors and boxes."""
    generator = torch.Generator().manual_seed(0)
    crops = torch.randint(256, (count, 3, height, width), generator=generator, dtype=torch.uint8)
    priors = torch.randn(count, 1, height, width, generator=generator)
    return crops, priors, torch.tensor([[0.1, 0.2, 0.7, 0.9]]).repeat(count, 1)


@torch.no_grad()
def _verify_detail_network(
    model: onnx.ModelProto, refine_crops: Callable[..., Any], features: Tensor
) -> None:
    network = OnnxNetwork(model.SerializeToString(), [CPU_PROVIDER])
    for shape in VERIFIED_CROPS_SHAPES:
        inputs = *_create_crops(*shape), features
        with plain_path():
            expected = refine_crops(*inputs).numpy()
        message = (
            f"The detail branch cannot be exported: its ONNX graph differs on crops of shape {shape}. "
            "Its code must not branch on a size, or convert one to a Python number."
        )
        try:
            (actual,) = network(*(x.numpy() for x in inputs))
        except Exception as error:  # onnxruntime's errors have no common base class.
            raise WigsegError(message) from error
        tolerance = MAX_RELATIVE_ERROR * np.abs(expected - inputs[1].numpy()).mean() + 1e-5
        if actual.shape != expected.shape or not np.abs(actual - expected).mean() <= tolerance:
            raise WigsegError(message)
