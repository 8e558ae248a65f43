"""The guarded writer for every output of a command. It replaces only an earlier version of the same result.

Call `check_output_path` before slow work, so that a command fails early. The writers check again.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from wigseg.errors import ResultConflictError, WigsegError
from wigseg.io.files import StrPath, atomic_write, is_read_only, write_bytes
from wigseg.io.provenance import (
    Provenance,
    build_sidecar_stamp,
    embed_stamp,
    get_sidecar_path,
    read_provenance,
)


def is_absent_or_empty(path: Path) -> bool:
    return not os.path.lexists(path) or (path.is_file() and not path.is_symlink() and not path.stat().st_size)


def _is_same_variant(existing: Provenance, new: Provenance) -> bool:
    if existing.variant is None:  # Only the recipe of a version 2 stamp covers the prompt and the background.
        return not new.variant or existing.recipe == new.recipe
    return existing.variant == new.variant


def check_output_path(path: StrPath, provenance: Provenance, overwrite: bool = False) -> None:
    """Raise unless a result with `provenance` may be written to `path`.

    Args:
        overwrite: Allow replacing a result with another source, kind or variant; never a user's file.
    """
    path = Path(path)
    if is_read_only(path):
        raise WigsegError(f"{path}: is read-only. Choose another output.")
    if is_absent_or_empty(path):
        return
    existing = None if path.is_symlink() else read_provenance(path)
    if existing is None:
        raise WigsegError(
            f"{path}: exists, and contains no unchanged result of wigseg. Choose another output."
        )
    if overwrite:
        return
    if existing.kind != provenance.kind:
        raise ResultConflictError(
            f"{path}: has the format {existing.kind}, not {provenance.kind}. Choose another output."
        )
    if existing.source != provenance.source:
        raise ResultConflictError(f"{path}: is the result of another input. Choose another output.")
    if not _is_same_variant(existing, provenance):
        raise ResultConflictError(
            f"{path}: is the result for another object, background or method. Choose another output."
        )


@contextmanager
def _open_guarded(path: StrPath, provenance: Provenance, overwrite: bool) -> Iterator[BinaryIO]:
    check_output_path(path, provenance, overwrite)
    # Checked again before the rename, since a file can appear while a video is written.
    with atomic_write(path, lambda: check_output_path(path, provenance, overwrite)) as file:
        yield file


@contextmanager
def open_result(path: StrPath, provenance: Provenance, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Open the output file for an image, a PDF, a video or a JSON object, and embed the stamp at the end."""
    with _open_guarded(path, provenance, overwrite) as file:
        yield file
        embed_stamp(file, provenance)


def write_result(
    path: StrPath, content: bytes | memoryview, provenance: Provenance, overwrite: bool = False
) -> None:
    with open_result(path, provenance, overwrite) as file:
        file.write(content)


def write_verbatim_result(
    path: StrPath, content: bytes | str, provenance: Provenance, overwrite: bool = False
) -> None:
    """Write exactly `content`, such as a table or weights, with the stamp in a sidecar file."""
    with _open_guarded(path, provenance, overwrite) as file:
        # Text can contain a file name that is not valid Unicode.
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        stamp = build_sidecar_stamp(file, provenance)
    write_bytes(get_sidecar_path(Path(path)), stamp)


def write_json_result(path: StrPath, value: Any, provenance: Provenance, overwrite: bool = False) -> None:
    write_verbatim_result(path, json.dumps(value, indent=2, allow_nan=False) + "\n", provenance, overwrite)
