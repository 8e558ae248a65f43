"""Finds a model's submodules and instruments their forward calls."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

ScopeFactory = Callable[[str], AbstractContextManager]


def find_submodules(module: nn.Module, depth: int, prefix: str = "") -> dict[str, nn.Module]:
    """Return the submodules at `depth` by name, and the leaf modules above that depth."""
    submodules: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        descendants = find_submodules(child, depth - 1, f"{prefix}{name}.") if depth > 1 else {}
        submodules |= descendants or {prefix + name: child}
    return submodules


@contextmanager
def instrument_submodules(submodules: dict[str, nn.Module], open_scope: ScopeFactory) -> Iterator[None]:
    """Run each outermost forward call of one of `submodules` inside `open_scope(name)`."""
    active_names: list[str] = []

    def wrap_forward(name: str, forward: Callable) -> Callable:
        def call_forward(*args: Any, **kwargs: Any) -> Any:
            if active_names:
                return forward(*args, **kwargs)
            active_names.append(name)
            try:
                with open_scope(name):
                    return forward(*args, **kwargs)
            finally:
                active_names.pop()

        return call_forward

    with ExitStack() as stack:
        for name, submodule in submodules.items():
            for module in _iterate_callable_modules(submodule):
                # A hook alone would miss mmseg's heads, whose `predict` calls `forward` directly.
                stack.enter_context(patch.object(module, "forward", wrap_forward(name, module.forward)))
        yield


def _iterate_callable_modules(submodule: nn.Module) -> Iterator[nn.Module]:
    """Yield `submodule`, or its children if it is a container such as a `ModuleList`."""
    if type(submodule).forward is not nn.Module.forward:
        yield submodule
    else:
        for child in submodule.children():
            yield from _iterate_callable_modules(child)
