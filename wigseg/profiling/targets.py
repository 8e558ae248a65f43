"""Builds the model to profile, and runs it on one image."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.model import revert_sync_batchnorm
from mmseg.registry import MODELS
from torch import Tensor

from wigseg.engine.config.loading import load_config
from wigseg.engine.config.overrides import translate_build_errors
from wigseg.errors import WigsegError
from wigseg.models import GraftingSegmentor, Refiner
from wigseg.runtime.zoo import load_model


def build_model(source: str, cfg_options: dict) -> Any:
    """Return a model in eval mode: from a checkpoint, or from a config with random weights."""
    if "://" in source or Path(source).suffix in (".pth", ".pt", ".safetensors"):
        if cfg_options:
            raise WigsegError(f"--cfg-options applies only to a config, and {source} is a checkpoint")
        return load_model(source)
    config = load_config(source, cfg_options)
    with translate_build_errors(config), MODELS.switch_scope_and_registry("mmseg"):
        model = revert_sync_batchnorm(MODELS.build(config.model))
    model.eval()  # For some of mmseg's models, this returns None.
    return model


@dataclass
class ProfileTarget:
    """A model and a uint8 RGB image (H, W, 3) on one device. Calling it runs one prediction."""

    model: Any
    image: Tensor
    precision: str
    dense: bool = True

    @property
    def _refiner(self) -> Refiner | None:
        if not isinstance(self.model, GraftingSegmentor):
            return None
        return Refiner(self.model, precision=self.precision, dense=self.dense or self.model.test_cfg.dense)

    def describe_settings(self) -> str:
        return self._refiner.describe_settings() if self._refiner else self.precision

    def __call__(self) -> Tensor:
        if refiner := self._refiner:
            return refiner(self.image)
        image_meta = dict.fromkeys(("ori_shape", "img_shape", "pad_shape"), self.image.shape[:2])
        with torch.no_grad(), ExitStack() as stack:
            if self.precision == "bfloat16":
                stack.enter_context(torch.autocast(self.image.device.type, torch.bfloat16))
            return self.model.inference(self.image.permute(2, 0, 1)[None].contiguous() / 255, [image_meta])
