"""Cases for backbones and complete models, with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import Work

ModelBuilder = Callable[[tuple[int, int]], nn.Module]
Shape = tuple[int, int]


def _make_autocast(precision: str, device: str) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16")


def _count_flops(model: nn.Module, x: Tensor) -> float:
    """The FLOPs of the matrix products in one forward pass, extrapolated linearly from a crop of `x`."""
    crop = x[:, :, :512, :512]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(crop)
    return counter.get_total_flops() * x.numel() / crop.numel()


def prepare_inference(
    build: ModelBuilder, shape: Shape, precision: str, device: str, any_size: bool = True
) -> Work:
    """One forward pass of `build(shape)`. With `any_size`, it accepts any size at a cost linear in pixels."""
    model, x = build(shape).to(device).eval(), torch.randn(1, 3, *shape, device=device)

    def run_step(x: Tensor) -> None:
        with torch.inference_mode(), _make_autocast(precision, device):
            model(x)

    warm_up = partial(run_step, x[:, :, :1024, :1024]) if any_size and device == "cpu" else None
    return Work([partial(run_step, x)], warm_up, partial(_count_flops, model, x) if any_size else None)


def prepare_training(build: ModelBuilder, shape: Shape, precision: str, device: str) -> Work:
    """Forward and backward on a batch of eight."""
    model, x = build(shape).to(device).train(), torch.randn(8, 3, *shape, device=device)

    def run_step() -> None:
        model.train().zero_grad()
        with _make_autocast(precision, device):
            output = model(x)
        (output if isinstance(output, Tensor) else output[-1]).float().square().mean().backward()

    def count_activation_bytes() -> int:
        saved_sizes = {}

        def record_size(tensor: Tensor) -> Tensor:
            saved_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            run_step()
        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        return sum(size for address, size in saved_sizes.items() if address not in weights)

    return Work(
        [run_step], flops=lambda: 3 * _count_flops(model.eval(), x), activation_bytes=count_activation_bytes
    )


def prepare_roofline(shape: Shape, precision: str, device: str) -> Work:
    """The peak FLOP rate: a large matrix product as a 1×1 convolution, which is torch's fastest on a CPU."""
    conv = nn.Conv2d(1024, 1024, 1).to(device, getattr(torch, precision)).requires_grad_(False)
    x = torch.randn(1, 64, 64, 1024).to(conv.weight).permute(0, 3, 1, 2)
    return Work([partial(conv, x)], flops=lambda: 2 * 1024 * x.numel())


def build_wignet(shape: Shape) -> nn.Module:
    from wigseg import WiGNet

    return WiGNet("ti")


def build_global_graph(shape: Shape) -> nn.Module:
    """WiGNet-Ti with a k-NN search over the full feature map, as in ViG: quadratic in pixels."""
    from wigseg import WiGNet
    from wigseg.models.backbones.graph_convs import MaxRelative
    from wigseg.ops.graph import gather_nodes

    class GlobalMaxRelative(MaxRelative):
        def forward(self, h: Tensor, grid: Any) -> Tensor:
            nodes = h.permute(0, 2, 3, 1)
            normalized = nn.functional.normalize(nodes.flatten(0, 2), dim=1)
            nearest = torch.cat(
                [(chunk @ normalized.T).topk(self.k).indices for chunk in normalized.split(256)]
            )
            relative = gather_nodes(nodes, nearest.unflatten(0, nodes.shape[:3])).amax(3) - nodes
            return torch.stack([nodes, relative], dim=-1).flatten(3).permute(0, 3, 1, 2)

    return WiGNet("ti", graph_conv=GlobalMaxRelative)


def build_swin(shape: Shape) -> nn.Module:
    import timm

    return timm.create_model("swin_tiny_patch4_window7_224", features_only=True, img_size=shape)


def build_resnet(shape: Shape) -> nn.Module:
    import timm

    return timm.create_model("resnet50", features_only=True).to(memory_format=torch.channels_last)


def prepare_pgnet(shape: Shape, precision: str, device: str) -> Work:
    """PGNet, from a uint8 image to a uint8 mask. Its time does not depend on its weights or on the image."""
    from wigseg.models import PGNet, Refiner

    refiner = Refiner(PGNet().to(device, memory_format=torch.channels_last).eval(), precision=precision)
    return Work([partial(refiner, torch.randint(256, (*shape, 3), dtype=torch.uint8, device=device))])


def prepare_reference_config(shape: Shape, precision: str, device: str) -> Work:
    """Dense inference with the reference config, from a uint8 image to a uint8 mask."""
    from mmseg.registry import MODELS

    from wigseg.engine.config.loading import load_config
    from wigseg.models import Refiner

    with MODELS.switch_scope_and_registry("mmseg"):
        model = MODELS.build(load_config("wignet_grafting_uhrsd").model).to(device).eval()
    refiner = Refiner(model, dense=True, precision=precision)
    image = torch.randint(256, (*shape, 3), dtype=torch.uint8, device=device)
    return Work([partial(refiner, image)], partial(refiner, image[:512, :512]))
