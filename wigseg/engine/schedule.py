"""A learning rate schedule that scales with the length of the run."""

import math
from typing import Any

from mmengine.optim import _ParamScheduler
from mmseg.registry import PARAM_SCHEDULERS


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_ParamScheduler):
    """Linear warmup for the fraction `warmup` of all iterations, then cosine decay to zero."""

    def __init__(self, optimizer: Any, warmup: float = 0.05, **kwargs: Any) -> None:
        self.warmup = warmup
        super().__init__(optimizer, param_name="lr", **kwargs)

    def _get_value(self) -> list[float]:
        progress = (self.last_step + 0.5) / (self.end - self.begin)
        if progress < self.warmup:
            factor = progress / self.warmup
        else:
            factor = (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2
        return [factor * base_rate for base_rate in self.base_values]

    def load_state_dict(self, state_dict: dict) -> None:
        # A resumed run may have been made longer or shorter.
        super().load_state_dict(state_dict | {"end": self.end})

    def set_step(self, step: int) -> None:
        """Continue from iteration `step`, and set the learning rates for it."""
        self._global_step = step - 1
        self.last_step = min(max(step - self.begin, 0), self.end - self.begin) - 1
        self.step()
