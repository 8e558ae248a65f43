"""Optimizations of a command's startup time."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

# mmengine and mmseg import each of these slow modules for one name, which prediction never calls.
# Deferring them saves 1 to 2 seconds of an 8-second start.
UNUSED_IMPORTS = {
    "transformers": "Adafactor",
    "scipy.optimize": "linear_sum_assignment",
    "scipy.ndimage": "distance_transform_edt",
    "scipy.interpolate": "interp2d",
    "mmseg.utils.tokenizer": "tokenize",
}


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Exclude the million long-lived objects of torch, timm and mmseg from garbage collection.

    The collector would traverse them several times during the imports and at exit, which takes 2 seconds.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    atexit.register(_discard_native_stderr)  # Registered first, so it runs after the libraries' handlers.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _discard_native_stderr() -> None:
    """Send file descriptor 2 to the null device for the interpreter's teardown; `sys.stderr` still prints.

    Triton's nanobind reports every frozen object as a leak there. Collecting them instead takes a second.
    """
    if sys.stderr is not None:
        sys.stderr.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class _LazyModule(ModuleType):
    """A proxy that imports its module when `function_name` is called or another attribute is read."""

    def __init__(self, name: str, function_name: str) -> None:
        super().__init__(name)

        def call_function(*args: Any, **kwargs: Any) -> Any:
            return self.__getattr__(function_name)(*args, **kwargs)

        setattr(self, function_name, call_function)

    def uninstall(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.uninstall()
        return getattr(import_module(self.__name__), name)


@contextmanager
def defer_unused_imports() -> Iterator[None]:
    """Install lazy proxies while mmseg is imported for prediction. Only the CLI does this."""
    lazy_modules = [_LazyModule(*names) for names in UNUSED_IMPORTS.items()]
    for lazy_module in lazy_modules:
        sys.modules.setdefault(lazy_module.__name__, lazy_module)
    try:
        yield
    finally:
        for lazy_module in lazy_modules:
            lazy_module.uninstall()
