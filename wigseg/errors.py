"""The errors that users can act on, and helpers for reporting them."""

from importlib.util import find_spec

# How torch, OpenCV, threads and the dynamic loader report a failed allocation. None raises MemoryError.
_OUT_OF_MEMORY_MESSAGES = (
    *("allocate memory", "out of memory", "insufficient memory", "not enough memory", "bad_alloc"),
    *("can't start new thread", "failed to map segment"),
)


class WigsegError(ValueError):
    """An error in a user's files or settings. Commands print its message without a traceback."""


class ResultConflictError(WigsegError):
    """The output path contains a different result of wigseg, which `overwrite` would replace."""


def require_package(name: str, feature: str) -> None:
    """Raise if the package `name`, which requirements/runtime.txt or an extra leaves optional, is missing."""
    if find_spec(name) is None:
        raise WigsegError(f"{feature} needs the package {name}. Run: pip install {name}")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return not isinstance(error, WigsegError) and any(
        message in str(error).lower() for message in _OUT_OF_MEMORY_MESSAGES
    )


def escape_control_characters(text: str) -> str:
    """Keeps a file name from injecting escape sequences into a terminal, or line breaks into a table."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
