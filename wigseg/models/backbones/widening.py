"""Initializes a WiGNet from a narrower or shallower one, as Net2Net does (Chen et al., ICLR 2016)."""

from math import gcd

import torch
from torch import Tensor, nn

from wigseg.models.backbones.graph_convs import MaxRelative
from wigseg.models.backbones.wignet import Block, WiGNet

GROUP_COUNT = 4  # Of the grapher's grouped convolution.


def compute_channel_indices(source_count: int, target_count: int) -> Tensor:
    """Return each source channel's index in a wider layer. A channel stays in its group."""
    group_count = gcd(GROUP_COUNT, source_count, target_count)
    return torch.arange(target_count).reshape(group_count, -1)[:, : source_count // group_count].flatten()


def can_contain_weights(model: nn.Module, state: dict[str, Tensor]) -> bool:
    """Return whether `model` is a max-relative WiGNet with a large enough tensor for each key of `state`."""
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    return (
        isinstance(model, WiGNet)
        and all(type(x.graph_conv) is MaxRelative for x in model.modules() if isinstance(x, Block))
        and all(
            key in shapes and all(a <= b for a, b in zip(tensor.shape, shapes[key], strict=True))
            for key, tensor in state.items()
        )
    )


@torch.no_grad()
def load_widened_weights(model: WiGNet, state: dict[str, Tensor]) -> None:
    """Load `state` so that its channels ignore the added ones, and added blocks start as the identity.

    The source's channels then compute what they did, except that the position bias depends on the width.
    """
    for name, block in model.named_modules():
        if isinstance(block, Block) and f"{name.rpartition('.')[0]}.block0.ffn.0.conv.weight" in state:
            # Added node channels start at zero, since they would change the neighbors.
            is_loaded = f"{name}.ffn.0.conv.weight" in state
            for layer in ("to_nodes",) if is_loaded else ("from_nodes", "ffn.1"):
                block.get_parameter(f"{layer}.norm.weight").zero_()
    targets = model.state_dict()
    for key, source in state.items():
        target = targets[key]
        if source.ndim == 0:
            continue
        if source.ndim == 4:
            is_grouped = ".graph_conv." in key  # Its input axis spans one group.
            in_count, padded = source.shape[1], target.new_zeros(len(source), *target.shape[1:])
            columns = (
                torch.arange(in_count) if is_grouped else compute_channel_indices(in_count, target.shape[1])
            )
            padded[:, columns] = source.to(target)
            source = padded
        target[compute_channel_indices(len(source), len(target))] = source.to(target)
