"""Conditions for a fast path: it must be indistinguishable from the reference implementation."""

import torch
from mmengine.model.utils import _BatchNormXd
from torch import nn
from torch.nn.modules.module import _has_any_global_hook

from wigseg.ops.mode import is_reference_mode

# mmengine replaces SyncBatchNorm with `_BatchNormXd` in a single-process run.
BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, _BatchNormXd)


def is_fast_path_allowed() -> bool:
    """Whether reference mode is off, no tracer is active and there is no global module hook."""
    return not (is_reference_mode() or _has_any_global_hook())


def is_fast_inference_allowed() -> bool:
    return not torch.is_grad_enabled() and is_fast_path_allowed()


def has_hooks(layer: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` expects one call of `layer` on the full feature map."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
    )
