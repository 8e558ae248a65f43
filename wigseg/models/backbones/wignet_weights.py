"""Loads WiGNet from the authors' checkpoints, from those of timm's training script, and from wigseg's."""

import re

from mmengine.logging import print_log
from torch import Tensor, nn

from wigseg.checkpoints.formats import load_weights, read_weights

_BLOCK_LAYERS = {
    "0.fc1": "to_nodes",
    "0.graph_conv.gconv.nn": "graph_conv.update",
    "0.graph_conv.gconv.nn1": "graph_conv.message",
    "0.graph_conv.gconv.nn2": "graph_conv.update",
    "0.fc2": "from_nodes",
    "1.fc1": "ffn.0",
    "1.fc2": "ffn.1",
}
_SUBLAYERS = ("conv", "norm")
_DERIVED_TABLES = (".relative_pos", ".attn_mask", ".adj_mask")


def convert_upstream_state_dict(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the keys. The authors number blocks and downsampling layers in one flat list."""
    downsamples = sorted({int(m[1]) for key in state if (m := re.match(r"backbone\.(\d+)\.conv\.", key))})

    def convert_key(key: str) -> str:
        if match := re.fullmatch(r"stem\.convs\.([013467])\.(\w+)", key):
            layer, sublayer = divmod(int(match[1]), 3)
            return f"stem.{layer}.{_SUBLAYERS[sublayer]}.{match[2]}"
        if match := re.fullmatch(r"prediction\.([014])\.(\w+)", key):
            layer, sublayer = divmod(int(match[1]), 4)
            return f"head.{('hidden', 'classes')[layer]}.{_SUBLAYERS[sublayer]}.{match[2]}"
        if not (match := re.fullmatch(r"backbone\.(\d+)\.(.+)", key)):
            return key
        flat_index, suffix = int(match[1]), match[2]
        starts = [-1, *(start for start in downsamples if start <= flat_index)]
        stage, block = f"stages.{len(starts) - 1}", f"block{flat_index - starts[-1] - 1}"
        if match := re.fullmatch(r"conv\.([01])\.(\w+)", suffix):
            return f"{stage}.downsample.{_SUBLAYERS[int(match[1])]}.{match[2]}"
        if (match := re.fullmatch(r"(.+)\.([01])\.(\w+)", suffix)) and match[1] in _BLOCK_LAYERS:
            return f"{stage}.{block}.{_BLOCK_LAYERS[match[1]]}.{_SUBLAYERS[int(match[2])]}.{match[3]}"
        return f"{stage}.{block}." + suffix.replace("0.graph_conv.gconv.eps", "graph_conv.epsilon")

    return {convert_key(key): value for key, value in state.items()}


def load_wignet_weights(model: nn.Module, source: str, prefix: str | None = None) -> None:
    """Load every weight of `model`. Four categories of unexpected weights are dropped and logged."""
    state = read_weights(source, prefix)
    expected = model.state_dict()
    if any(key.startswith("stem.convs.") for key in state):
        state = convert_upstream_state_dict(state)
        if not any(".update." in key for key in expected):  # The authors use one name for both layers.
            state = {key.replace(".update.", ".message."): value for key, value in state.items()}
    built_stages = {key.split(".")[1] for key in expected if key.startswith("stages.")}
    droppable = {
        "the classifier": lambda key: key.startswith("head."),
        "derived tables": lambda key: key.endswith(_DERIVED_TABLES),
        "stages not built": lambda key: key.startswith("stages.") and key.split(".")[1] not in built_stages,
        "the position embedding": lambda key: key == "pos_embed",
    }
    for category, matches in droppable.items():
        if dropped := [key for key in state if key not in expected and matches(key)]:
            state = {key: value for key, value in state.items() if key not in dropped}
            print_log(f"WiGNet drops {category} ({len(dropped)} tensors) from {source}", logger="current")
    load_weights(model, state, source)
