"""WiSE-FT: interpolating the initial and the fine-tuned weights (Wortsman et al., CVPR 2022)."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmseg.registry import HOOKS

from wigseg.checkpoints.formats import read_weights
from wigseg.errors import WigsegError


@HOOKS.register_module()
class BlendBackHook(Hook):
    """After the last epoch, sets weights = (1 - keep) * fine-tuned + keep * `load_from`, to forget less."""

    def __init__(self, keep: float = 0.5) -> None:
        if not 0 <= keep <= 1:
            raise WigsegError(f"BlendBackHook's keep must be from 0 to 1, not {keep}")
        self.keep = keep

    def before_train(self, runner: Any) -> None:
        if not runner.cfg.get("load_from"):
            raise WigsegError("BlendBackHook needs the config's load_from, the weights to interpolate with")

    @torch.no_grad()
    def after_train_epoch(self, runner: Any) -> None:
        if not self.is_last_train_epoch(runner):
            return
        initial_weights = read_weights(runner.cfg.load_from)
        for name, weight in runner.unwrapped_model.state_dict().items():
            if weight.is_floating_point():
                weight.lerp_(initial_weights[name].to(weight), self.keep)
