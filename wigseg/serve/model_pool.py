"""The server's own model, and the included ones that requests select."""

from collections.abc import Callable
from dataclasses import dataclass, field

from wigseg.checkpoints.model_names import INCLUDED_MODELS
from wigseg.errors import WigsegError
from wigseg.predictor import Predictor


@dataclass
class ModelPool:
    """It is not thread-safe: only the model thread calls `get_predictor`.

    Args:
        default_name: The key of `default_predictor` in `INCLUDED_MODELS`, or None for a user's checkpoint.
        load_predictor: Loads an included model by name. None if the server cannot run them.
    """

    default_predictor: Predictor
    default_name: str | None = None
    load_predictor: Callable[[str], Predictor] | None = None
    _predictors: dict[str, Predictor] = field(default_factory=dict, init=False)

    def list_names(self) -> list[str]:
        return list(INCLUDED_MODELS) if self.load_predictor else []

    def get_predictor(self, name: str | None) -> Predictor:
        """A model is loaded on first use, and then stays in memory."""
        if name is None or name == self.default_name:
            return self.default_predictor
        if not self.load_predictor:
            raise WigsegError(f"This server runs an ONNX file, so it cannot run model={name!r}")
        if name not in self._predictors:
            self._predictors[name] = self.load_predictor(name)
        return self._predictors[name]
