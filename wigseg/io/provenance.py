"""The stamp that identifies a file as an unmodified result of wigseg.

A stamp holds a `Provenance` and a checksum of the content. An edited file fails the checksum, and belongs to
the user from then on. Images, videos, PDFs and descriptions embed their stamp. Tables and weights must stay
readable by strict parsers, so their stamp is a sidecar file in `SIDECAR_DIRECTORY`.
"""

import hashlib
import os
import re
import struct
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from wigseg.errors import WigsegError
from wigseg.io.files import StrPath

SIDECAR_DIRECTORY = ".wigseg-stamps"
_MAX_STAMP_SIZE = 256  # Bytes.
# Version 2 has no variant. Only the trailer of the file's format may follow the checksum.
_STAMP_PATTERN = re.compile(
    rb"wigseg-result/[23] source=(\w+) kind=(\w+) recipe=(\w*)(?: variant=(\w*))?"
    rb"(?: confidence=([01]\.[0-9]{3}))? crc=(?P<crc>[0-9a-f]{8})"
    rb'(?:.{8}IEND.{4}|\xff\xd9|\0|\n|"}\n|)\Z',
    re.DOTALL,
)


class Provenance(NamedTuple):
    """What a result was made from, and how. It contains hashes, and never a path."""

    source: str  # The hash of the input, such as an image file or a model's weights.
    kind: str  # Such as 'mask' or 'cutout'.
    recipe: str = ""  # The hash of the model and all settings.
    # The hash of the settings that select another result of the same source: the prompt or the canvas.
    # It is empty if there are none, and None if the stamp does not record it.
    variant: str | None = ""
    confidence: float | None = None  # Of an image's mask, for the report of a batch that skips this result.


def compute_hash(content: StrPath | bytes) -> str:
    """A short hash of bytes, or of the content of the file at a path."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()[:24]
    try:
        with open(content, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    except OSError as error:
        raise WigsegError(f"{content}: cannot be read: {error.strerror}") from error


def hash_values(*values: object) -> str:
    """A short hash of values whose `repr` is the same in every process."""
    return compute_hash(ascii(values).encode())


def _compute_checksum(file: BinaryIO, length: int) -> bytes:
    file.seek(0)
    checksum = 0
    for start in range(0, length, 2**20):
        checksum = zlib.crc32(file.read(min(2**20, length - start)), checksum)
    return b"%08x" % checksum


def _format_stamp_prefix(provenance: Provenance) -> bytes:
    source, kind, recipe, variant, confidence = provenance
    fields = f"source={source} kind={kind} recipe={recipe} variant={variant or ''}"
    fields += "" if confidence is None else f" confidence={confidence:.3f}"
    return f"wigseg-result/3 {fields} crc=".encode()


def get_sidecar_path(path: Path) -> Path:
    # Hashed, so that no search for '*.csv' finds it and no file name is too long.
    return path.parent / SIDECAR_DIRECTORY / compute_hash(os.fsencode(path.name))


def build_sidecar_stamp(file: BinaryIO, provenance: Provenance) -> bytes:
    return _format_stamp_prefix(provenance) + _compute_checksum(file, file.seek(0, os.SEEK_END)) + b"\n"


def read_provenance(path: Path) -> Provenance | None:
    """None unless `path` is an unmodified result."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            length = path.stat().st_size
            start = file.seek(max(length - _MAX_STAMP_SIZE, 0))
            if stamp := _STAMP_PATTERN.search(file.read()):
                length = start + stamp.start("crc")
            else:
                stamp = _STAMP_PATTERN.match(get_sidecar_path(path).read_bytes())
            if not stamp or _compute_checksum(file, length) != stamp["crc"]:
                return None
    except OSError:
        return None
    source, kind, recipe, variant, confidence, _ = stamp.groups()
    return Provenance(
        source.decode(),
        kind.decode(),
        recipe.decode(),
        None if variant is None else variant.decode(),
        float(confidence) if confidence else None,
    )


def embed_stamp(file: BinaryIO, provenance: Provenance) -> None:
    """Append the stamp to a complete file, as a comment or as padding of the file's format."""
    text = _format_stamp_prefix(provenance)
    length = len(text) + 8
    file.seek(0)
    magic, end = file.read(12), file.seek(0, os.SEEK_END)
    is_png, trailer = magic.startswith(b"\x89PNG"), b""
    if is_png:
        file.seek(end - 12)
        header, trailer = struct.pack(">I", length + 7) + b"tEXtwigseg\0", file.read()
        end -= 12
    elif magic.startswith(b"\xff\xd8"):  # JPEG
        header, trailer = b"\xff\xfe" + struct.pack(">H", length + 2), b"\xff\xd9"
        end -= 2
    elif magic.startswith(b"RIFF"):  # WebP
        header, trailer = b"WSEG" + struct.pack("<I", length), b"\0" * (length % 2)
        file.seek(4)
        file.write(struct.pack("<I", end + length + len(trailer)))
    elif magic[4:8] == b"ftyp":  # MP4 and QuickTime
        header = struct.pack(">I", length + 8) + b"free"
    elif magic.startswith(b"\x1aE\xdf\xa3"):  # WebM
        header = b"\xec" + struct.pack(">H", 0x4000 | length)
    elif magic.startswith(b"%PDF"):
        header, trailer = b"%", b"\n"
    elif magic.startswith(b"{"):  # JSON
        header, trailer = b', "stamp": "', b'"}\n'
        end -= 1
    else:  # TIFF allows unreferenced bytes.
        header = b""
    file.seek(end)
    file.write(header + text)
    checksum = _compute_checksum(file, file.tell())
    chunk_crc = struct.pack(">I", zlib.crc32(header[4:] + text + checksum)) if is_png else b""
    file.write(checksum + chunk_crc + trailer)
