"""Builds the model that a checkpoint describes through the registry, without importing any model class."""

import os
from typing import Any

import torch
from mmseg.registry import MODELS

from wigseg.checkpoints.formats import SEGMENTOR_ROLE, extract_inference_model, load_weights, read_checkpoint
from wigseg.checkpoints.hub import find_external_backbones
from wigseg.io.files import StrPath


def build_trained_model(
    source: StrPath, role: str = SEGMENTOR_ROLE, encoder_dir: StrPath | None = None
) -> Any:
    """Return the model in eval mode, with its weights loaded and its low-rank adapters merged.

    Args:
        source: The checkpoint. Its module types must be registered already.
        role: The class attribute that the model must have.
        encoder_dir: The directory of the backbones' pretrained weights, if not on the hub.
    """
    config, weights = extract_inference_model(read_checkpoint(source), source, [role])
    if encoder_dir is not None:
        for backbone in find_external_backbones(config).values():
            backbone["folder"] = os.fspath(encoder_dir)
    # The random initialization is overwritten, and must not advance the caller's random state.
    with torch.random.fork_rng(devices=[]), MODELS.switch_scope_and_registry("mmseg"):
        model = MODELS.build(config)
    load_weights(model, weights, source)
    for module in model.modules():
        if hasattr(module, "merge_adapters"):
            module.merge_adapters()
    return model.eval()
