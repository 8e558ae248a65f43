"""The checkpoints that PGNet's authors publish, converted to the keys of `wigseg.models.PGNet`."""

import re

from torch import Tensor

_FUSED_KEY = "decoder.GF.qv."
# Buffers that timm computes, and a layer that PGNet never runs.
_UNUSED_KEYS = re.compile(r"relative_position_index$|atten_mask$|^swin\.norm\.")
_BLOCKS = ("d2", "d3", "d4.db2", "d5", "d6")
# From a module's name in the authors' decoder to ours, for sequences of convolution, BatchNorm and ReLU.
_SEQUENCES = {
    "d1.squeeze1": ["deepest.0"],
    "d1.squeeze2": ["deepest.1"],
    "d4.sqz_s1": ["reduce_s1"],
    "sqz_s2": ["reduce_s2"],
    "d4.sqz_r4": ["reduce_r4"],
    "sqz_r5": ["reduce_r5"],
    "d4.conv3x3": ["mix"],
    "GF.conv2": ["grafting.convs.0", "grafting.convs.1"],
    **{
        f"{block}.{source}": [f"blocks.{index}.{target}.0", f"blocks.{index}.{target}.1"]
        for index, block in enumerate(_BLOCKS)
        for source, target in (("conv", "fuse"), ("conv2", "refine"))
    },
}
_DECODER_LAYERS = {
    "linear1": "to_logits.conv",
    "linear2": "detail_head.conv",
    "linear3": "context_head.conv",
    "conv": "grafting.matrix_convs.1.conv",
    "GF.conv": "grafting.matrix_convs.0.conv",
    "GF.bn": "grafting.matrix_convs.0.norm",
    "GF.lnx": "grafting.detail_norm",
    "GF.lny": "grafting.context_norm",
    "GF.k": "grafting.key",
    "GF.proj": "grafting.projection",
    **{f"{block}.short_cut": f"blocks.{index}.shortcut.conv" for index, block in enumerate(_BLOCKS)},
    **{
        f"{source}.{3 * index + offset}": f"{target}.{layer}"
        for source, targets in _SEQUENCES.items()
        for index, target in enumerate(targets)
        for offset, layer in enumerate(("conv", "norm"))
    },
}


def is_authors_pgnet(state: dict[str, Tensor]) -> bool:
    return _FUSED_KEY + "weight" in state


def convert_authors_pgnet(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A key that is not recognized stays, so that loading reports it."""
    converted = {}
    for key, value in state.items():
        if key.startswith(_FUSED_KEY):
            for layer, half in zip(("query", "value"), value.chunk(2), strict=True):
                converted[f"context_head.grafting.{layer}.{key.removeprefix(_FUSED_KEY)}"] = half.clone()
        elif not _UNUSED_KEYS.search(key):
            converted[_convert_key(key)] = value
    return converted


def _convert_key(key: str) -> str:
    module, _, name = key.partition(".")
    if module == "resnet":
        return f"context.cnn.network.{name}"
    if module == "swin":
        # timm merges patches at the start of a stage, and the authors at the end of the one before.
        name = re.sub(
            r"layers\.(\d)\.(downsample)?", lambda x: f"layers_{int(x[1]) + bool(x[2])}.{x[2] or ''}", name
        )
        return f"context.transformer.network.{name}"
    layer, _, name = key.removeprefix("decoder.").rpartition(".")
    return f"context_head.{_DECODER_LAYERS[layer]}.{name}" if layer in _DECODER_LAYERS else key
