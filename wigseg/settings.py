"""`model.train_cfg` and `model.test_cfg`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from wigseg.errors import WigsegError

PRECISIONS = ("auto", "bfloat16", "float32")


def _validate_names(names: Iterable[str], valid_names: Sequence[str], category: str) -> None:
    if unknown := [name for name in names if name not in valid_names]:
        raise WigsegError(f"{unknown[0]!r} is not {category} setting. Valid names: {', '.join(valid_names)}.")


@dataclass(frozen=True)
class TrainSettings:
    rehearse: float = 0.0  # Self-conditioning: the fraction of crops whose prior is the model's own output.
    norm_momentum: float | None = None  # Of every BatchNorm. If low, the last batches cannot bias the mask.
    freeze_context: bool = False  # Train only the detail branch and the decoder.
    crop_sizes: Sequence[int] | None = None  # Resize each batch of crops to one of these, as PGNet does.
    view_sizes: Sequence[int] | None = None  # Resize each batch of context inputs to one of these.
    widest_error: int | None = None  # Losses ignore confident errors of the prior that are wider than this.
    loss_weights: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_config(cls, config: dict) -> TrainSettings:
        """`edge_weight=0.5` sets the weight of the loss named 'edge', at any index of `model.losses`."""
        weights = {key.removesuffix("_weight"): config[key] for key in config if key.endswith("_weight")}
        settings = {key: value for key, value in config.items() if not key.endswith("_weight")}
        valid_names = [setting.name for setting in fields(cls) if setting.name != "loss_weights"]
        _validate_names(settings, [*valid_names, "NAME_weight"], "a training")
        return cls(**settings, loss_weights=weights)


def _is_integer(value: Any, minimum: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


def _is_size_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_integer, value))


def _is_scale_list(value: Any) -> bool:
    is_nonempty_list = isinstance(value, list | tuple) and len(value) > 0
    return is_nonempty_list and all(isinstance(scale, Real) and 0 < float(scale) <= 4 for scale in value)


_BOOLEAN_RULE = ("True or False", lambda value: value in (True, False))
_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "dense": _BOOLEAN_RULE,
    "flip": _BOOLEAN_RULE,
    "coarse_only": _BOOLEAN_RULE,
    "second_look": _BOOLEAN_RULE,
    "precision": ("auto, bfloat16 or float32", lambda value: value in PRECISIONS),
    "resize": (
        "a long edge or (height, width), in pixels",
        lambda value: value is None or _is_integer(value) or (_is_size_list(value) and len(value) == 2),
    ),
    "passes": ("a list of long edges, in pixels", _is_size_list),
    "cnn_side": ("a long edge in pixels", lambda value: value is None or _is_integer(value, 0)),
    "global_size": ("a size in pixels", lambda value: value is None or _is_integer(value)),
    "scales": ("a list of numbers above 0 and at most 4", _is_scale_list),
    "tile": ("an integer of at least 1", _is_integer),
    "halo": ("an integer of at least 0", lambda value: _is_integer(value, 0)),
    "sure": ("a number above 0", lambda value: isinstance(value, Real) and float(value) > 0),
}


@dataclass(frozen=True)
class InferenceSettings:
    """docs/architecture.md describes each field."""

    dense: bool = False
    flip: bool = False
    precision: str = "auto"
    resize: int | Sequence[int] | None = None
    passes: Sequence[int] = ()
    tile: int = 192
    halo: int = 32
    sure: float = 4.0
    coarse_only: bool = False
    second_look: bool = False
    cnn_side: int | None = None
    global_size: int | None = None
    scales: Sequence[float] = (1,)

    def __post_init__(self) -> None:
        for name, (expected, is_valid) in _RULES.items():
            if not is_valid(getattr(self, name)):
                raise WigsegError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    def replace_settings(self, **overrides: Any) -> InferenceSettings:
        _validate_names(overrides, list(_RULES), "an inference")
        return replace(self, **overrides)

    def describe_mode(self, is_coarse_only: bool, precision: str) -> str:
        mode = "dense" if self.dense else "skipping confident tiles"
        return f"{'coarse mask only' if is_coarse_only else mode}, {precision}"
