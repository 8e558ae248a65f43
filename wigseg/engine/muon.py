"""A batched Muon optimizer: a few hundred operators per step, since each costs a kernel launch on a GPU.

timm's implementation trains equally well, but processes one matrix at a time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from mmseg.registry import OPTIMIZERS
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

from wigseg.accelerate.precision import has_bfloat16

MOMENTUM = 0.95
MIN_MATRIX_SIZE = 16  # Layers with fewer inputs or outputs, such as the first and last, use AdamW.
ADAM_STEP_SIZE = 0.2  # The root mean square of a typical AdamW step, so that both share one learning rate.
NEWTON_SCHULZ = {"steps": 5, "coefficients": [(3.4445, -4.7750, 2.0315)]}  # Of Jordan et al. (2024).


def _group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _get_matrix_shape(weight: Tensor) -> list[int]:
    """Return the two dimensions of `weight` flattened to a matrix, the smaller first."""
    return sorted((len(weight), weight.shape[1:].numel())) if weight.ndim > 1 else [1, weight.numel()]


def orthogonalize_matrices(stacks: list[Tensor]) -> None:
    """In place, move all singular values of each matrix close to 1. Each stack is (N, rows, columns)."""
    wide_stacks = [stack if stack.shape[1] <= stack.shape[2] else stack.mT for stack in stacks]
    for members in _group_by(wide_stacks, lambda stack: (stack.shape[1], stack.device, stack.dtype)):
        # Zero columns do not affect the result, so matrices with equal row counts share a batch.
        first, counts = members[0], [len(stack) for stack in members]
        batch = first.new_zeros(sum(counts), first.shape[1], max(stack.shape[2] for stack in members))
        for stack, chunk in zip(members, batch.split(counts), strict=True):
            chunk[..., : stack.shape[2]] = stack
        dtype = torch.bfloat16 if has_bfloat16(first.device) else first.dtype
        batch = zeropower_via_newtonschulz(batch, dtype=dtype, **NEWTON_SCHULZ)  # type: ignore[arg-type]
        for stack, result in zip(members, batch.split(counts), strict=True):
            stack.copy_(result[..., : stack.shape[2]])


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Orthogonalized momentum for weight matrices; AdamW for the rest, and in groups with `muon=False`."""

    def __init__(self, params: Any, **kwargs: Any) -> None:
        super().__init__(params, **kwargs)
        self._step_supports_amp_scaling = False  # A float16 scaler must skip overflowed steps itself.

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        groups, muon_groups, adam_groups = self.param_groups, [], []
        # With `paramwise_cfg`, mmengine makes a group of each weight. Those with equal settings are merged.
        # A group may be a ConfigDict, whose `|` is slow: it copies recursively.
        for members in _group_by(groups, lambda group: repr({**group, "params": None})):
            weights = [weight for group in members for weight in group["params"] if weight.grad is not None]
            min_size = MIN_MATRIX_SIZE if members[0].get("muon", True) else math.inf
            adam_weights = [weight for weight in weights if _get_matrix_shape(weight)[0] < min_size]
            muon_weights = [weight for weight in weights if _get_matrix_shape(weight)[0] >= min_size]
            adam_groups.append({**members[0], "params": adam_weights})
            muon_groups.append({**members[0], "params": muon_weights})
        self._apply_muon_step([group for group in muon_groups if group["params"]])
        self.param_groups = adam_groups
        try:
            super().step()
        finally:
            self.param_groups = groups
        return loss

    @torch.no_grad()
    def _apply_muon_step(self, groups: list[dict]) -> None:
        batches = []  # Weights of one shape, their stacked updates, and their learning rate.
        for group in groups:
            weights, gradients = group["params"], [weight.grad for weight in group["params"]]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            steps, momenta = ([self.state[weight][key] for weight in weights] for key in ("step", "momentum"))
            torch._foreach_add_(steps, 1)
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            nesterov_updates = dict(
                zip(weights, torch._foreach_lerp(gradients, momenta, MOMENTUM), strict=True)
            )
            for members in _group_by(weights, lambda weight: (weight.shape, weight.device, weight.dtype)):
                batches.append(
                    (
                        members,
                        torch.stack([nesterov_updates[weight] for weight in members]).contiguous(),
                        group["lr"],
                    )
                )
        orthogonalize_matrices([updates.flatten(2) for _, updates, _ in batches])
        for members, updates, learning_rate in batches:
            scale = ADAM_STEP_SIZE * _get_matrix_shape(members[0])[1] ** 0.5
            torch._foreach_add_(members, updates.unbind(), alpha=-learning_rate * scale)
