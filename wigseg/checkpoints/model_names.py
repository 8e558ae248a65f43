"""The included pretrained models. This module imports no torch, so that `--help` can list them."""

from pathlib import Path
from typing import NamedTuple

from wigseg.errors import WigsegError
from wigseg.io.files import StrPath

WEIGHTS_DIRECTORY = Path(__file__).parent.parent / "weights"


class IncludedModel(NamedTuple):
    url: str  # Accepted wherever a checkpoint is.
    weights_path: Path


# The keys are the values of `--model`.
INCLUDED_MODELS = {
    "default": IncludedModel("wigseg://shipped", WEIGHTS_DIRECTORY / "wigseg.safetensors"),
    "small": IncludedModel("wigseg://small", WEIGHTS_DIRECTORY / "small.safetensors"),
    "lite": IncludedModel("wigseg://lite", WEIGHTS_DIRECTORY / "lite.safetensors"),
}
DEFAULT_MODEL_URL = INCLUDED_MODELS["default"].url


def resolve_checkpoint(model: str | None, checkpoint: StrPath | None) -> StrPath:
    """Return the path or URL of the weights for a model name, a checkpoint or neither."""
    if model is None:
        return DEFAULT_MODEL_URL if checkpoint is None else checkpoint
    if checkpoint is not None:
        raise WigsegError(f"Pass model={model!r} or checkpoint={str(checkpoint)!r}, not both")
    if model not in INCLUDED_MODELS:
        raise WigsegError(
            f"model must be one of {list(INCLUDED_MODELS)}, not {model!r}. Pass a file as `checkpoint`."
        )
    return INCLUDED_MODELS[model].url


def is_onnx_file(checkpoint: StrPath | None) -> bool:
    return checkpoint is not None and Path(checkpoint).suffix.lower() == ".onnx"
