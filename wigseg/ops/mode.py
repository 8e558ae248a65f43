"""The switch between the reference implementations and the fast paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_reference_mode: ContextVar[bool] = ContextVar("reference_mode", default=False)


@contextmanager
def plain_path() -> Iterator[None]:
    """Run the reference implementations: no fused kernels, BatchNorm folding or row chunking."""
    token = _reference_mode.set(True)
    try:
        yield
    finally:
        _reference_mode.reset(token)


def is_traced() -> bool:
    """Whether a compiler, an exporter or a FLOP counter is tracing torch's operators."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def is_reference_mode() -> bool:
    # Tracers support only standard operators, and would record the chunk count as a constant.
    return is_traced() or _reference_mode.get()
