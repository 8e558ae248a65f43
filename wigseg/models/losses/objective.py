"""The weighted list of losses that a model trains on."""

import re
from collections.abc import Collection, Sequence

from mmengine.logging import print_log
from torch import Tensor, nn

from wigseg.errors import WigsegError
from wigseg.models.builder import build_module
from wigseg.models.losses.step import Step
from wigseg.models.losses.terms import SideLoss

DEFAULT_LOSSES = (
    {"type": "CoarseLoss"},
    {"type": "MaskLoss"},
    {"type": "SideLoss", "weight": 0.125},
    {"type": "EdgeLoss", "weight": 0},
    {"type": "GradientLoss", "weight": 0},
    {"type": "SettledLoss", "weight": 0.01},
    {"type": "AttentionLoss"},
)


def _get_loss_name(loss: nn.Module) -> str:
    """`SoftDiceLoss` -> 'soft_dice'."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(loss).__name__.removesuffix("Loss")).lower()


class Objective(nn.Module):
    """Maps a `Step` to its weighted losses, keyed by their names in the log.

    Args:
        losses: Their configs. Besides its constructor arguments, each may have a `weight` and a `name`.
        weights: Weights by name, which override those in `losses`.
        excluded_types: The loss classes to omit.
    """

    def __init__(
        self, losses: Sequence[dict], weights: dict[str, float], excluded_types: Collection[type] = ()
    ) -> None:
        super().__init__()
        self.terms = nn.ModuleDict()
        self.weights: dict[str, float] = {}
        self._skipped_names: set[str] = set()
        for config in map(dict, losses):
            weight, name = config.pop("weight", 1.0), config.pop("name", None)
            loss = build_module(config, None)
            name = name or _get_loss_name(loss)
            if name in self.weights:
                raise WigsegError(f"model.losses has two losses called {name!r}; give one another `name`")
            self.weights[name] = weights.get(name, weight)
            # Even at weight 0 the auxiliary heads stay in the optimizer, whose state checkpoints store.
            if (self.weights[name] or isinstance(loss, SideLoss)) and type(loss) not in excluded_types:
                self.terms[f"loss_{name}"] = loss
        if unknown := sorted(weights.keys() - self.weights.keys()):
            raise WigsegError(
                f"model.train_cfg.{unknown[0]}_weight belongs to no loss. "
                f"The names in model.losses are {', '.join(self.weights)}."
            )

    def has_loss(self, loss_type: type) -> bool:
        return any(isinstance(loss, loss_type) for loss in self.terms.values())

    def forward(self, step: Step) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for key, loss in self.terms.items():
            name, result = key.removeprefix("loss_"), loss(step)
            if result is None and name not in self._skipped_names:
                self._skipped_names.add(name)
                print_log(f"{key} is skipped: it does not apply to this model", logger="current")
            terms = {name: result} if isinstance(result, Tensor) else result or {}
            losses |= {f"loss_{term}": self.weights[name] * value for term, value in terms.items()}
        if not losses:
            raise WigsegError("No loss in model.losses applies to this model, so it cannot learn")
        return losses
