"""Workarounds that let OpenMMLab's unmaintained releases run with current Python and torch."""

import importlib.util
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn


class _MmcvExtensionFinder:
    """Supplies `mmcv._ext`, which mmseg imports on start-up and mmcv-lite lacks.

    It is last on `sys.meta_path`, so a compiled mmcv takes precedence.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "mmcv._ext" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__dict__["__getattr__"] = _make_operator_stub


def _make_operator_stub(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def raise_unavailable(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"The operator {name} needs a compiled mmcv; only mmcv-lite is installed.")

    return raise_unavailable


def prepare_imports() -> None:
    """Make mmseg and albumentations importable without warnings or network access. Imports neither."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    sys.meta_path.append(_MmcvExtensionFinder())
    # Removed in Python 3.14. mmengine and mmcv only compare its result with None.
    vars(pkgutil).setdefault("find_loader", importlib.util.find_spec)
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
    warnings.filterwarnings("ignore", message="Fail to import ``MultiScaleDeformableAttention``")
    warnings.filterwarnings("ignore", message=r"`torch\.jit\.(script|interface)` is deprecated")


def allow_mmengine_checkpoints() -> None:
    """Let `torch.load` read the logs in mmengine's and timm's checkpoints with `weights_only` left on."""
    import argparse

    import numpy as np
    import torch
    from mmengine.logging import HistoryBuffer

    def get_history_statistic(owner: type, name: str) -> Any:
        # HistoryBuffer pickles its methods through `getattr`; the built-in would allow arbitrary code.
        if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
            raise ValueError(f"it accesses the attribute {name!r}, which could run code")
        return getattr(HistoryBuffer, name)

    array_constructors: list[Any] = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
    safe_globals: list[Any] = [
        argparse.Namespace,
        HistoryBuffer,
        (get_history_statistic, "builtins.getattr"),
        np.ndarray,
        np.dtype,
        *(type(np.dtype(code)) for code in "?BilLfd"),
        *array_constructors,
        # Their names in files written with numpy 1.
        *(
            (constructor, f"numpy.core.multiarray.{constructor.__name__}")
            for constructor in array_constructors
        ),
    ]
    torch.serialization.add_safe_globals(safe_globals)
