"""Mixed precision on any device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine.optim import OptimWrapper
from mmseg.registry import OPTIM_WRAPPERS
from torch import nn

from wigseg.accelerate.precision import has_bfloat16


@OPTIM_WRAPPERS.register_module()
class MixedPrecisionWrapper(OptimWrapper):
    """Trains in bfloat16 where the device supports it. mmengine's `AmpOptimWrapper` rejects the CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        device = next(model.parameters()).device
        with super().optim_context(model), torch.autocast(device.type, torch.bfloat16, has_bfloat16(device)):
            yield


def select_optim_wrapper(configured_type: str, amp: bool) -> str:
    """Return the optimizer wrapper type, adapted to the device if the config or `amp` enables AMP."""
    if configured_type != "MixedPrecisionWrapper" and not (amp and configured_type == "OptimWrapper"):
        return configured_type
    needs_float16 = torch.cuda.is_available() and not has_bfloat16(torch.device("cuda"))
    return "AmpOptimWrapper" if needs_float16 else "MixedPrecisionWrapper"
