"""Salient object masks for 4K-8K images at their native resolution."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wigseg import compat
from wigseg.errors import WigsegError

if TYPE_CHECKING:
    from wigseg.models import WiGNet
    from wigseg.predictor import Predictor
    from wigseg.rendering.confidence import estimate_confidence

__version__ = "0.1.0"
__all__ = ["Predictor", "WiGNet", "WigsegError", "estimate_confidence"]

# Imported on first use, because torch and mmseg take seconds to load.
_LAZY_NAMES = {
    "Predictor": "wigseg.predictor",
    "WiGNet": "wigseg.models",
    "estimate_confidence": "wigseg.rendering.confidence",
}

compat.prepare_imports()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module 'wigseg' has no attribute {name!r}")
    return getattr(import_module(_LAZY_NAMES[name]), name)
