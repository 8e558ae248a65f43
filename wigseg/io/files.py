"""Writing files atomically, so that a crash or a full disk never leaves a truncated one.

These functions replace any file, so they are for caches and run state. Outputs go through `results`.
"""

import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from wigseg.errors import WigsegError

if sys.platform != "win32":
    import fcntl

StrPath = str | os.PathLike[str]
PARTIAL_FILE_PATTERN = ".wigseg-*.partial"


@contextmanager
def _lock_directory(directory: Path, exclusive: bool) -> Iterator[None]:
    """Writers take a shared lock, and cleanup an exclusive one. A lock is released if its process dies."""
    with ExitStack() as stack:
        if sys.platform != "win32":  # Windows does not allow removing an open file.
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_EX | fcntl.LOCK_NB) if exclusive else fcntl.LOCK_SH)
        yield


def remove_partial_files(directory: Path) -> None:
    """Remove the partial files of killed processes, unless a process is writing in `directory`."""
    with suppress(OSError), _lock_directory(directory, exclusive=True):
        for path in directory.glob(PARTIAL_FILE_PATTERN):
            path.unlink()


_remove_partial_files_once = lru_cache(maxsize=4096)(remove_partial_files)


def is_read_only(path: Path) -> bool:
    # The mode is checked too, because os.access always succeeds for root.
    return path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


@contextmanager
def atomic_write(path: StrPath, before_rename: Callable[[], None] | None = None) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` after it has been completely written and synced.

    Args:
        before_rename: Called just before the rename, and may raise to discard the file.
    """
    path = Path(path)
    partial_path = path.parent / PARTIAL_FILE_PATTERN.replace("*", secrets.token_hex(8))
    try:
        if is_read_only(path):
            raise PermissionError("it is read-only")
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_partial_files_once(path.parent)
        with ExitStack() as stack:
            with suppress(OSError):  # On a file system without locks, there is no cleanup either.
                stack.enter_context(_lock_directory(path.parent, exclusive=False))
            stack.callback(partial_path.unlink, missing_ok=True)
            with partial_path.open("xb+") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if before_rename:
                before_rename()
            partial_path.replace(path)
    except OSError as error:
        raise WigsegError(f"{path}: cannot be written: {error.strerror or error}") from error


def write_bytes(path: StrPath, content: bytes | memoryview) -> None:
    with atomic_write(path) as file:
        file.write(content)


def write_text(path: StrPath, text: str) -> None:
    # A file name need not be valid Unicode.
    write_bytes(path, text.encode(errors="backslashreplace"))
