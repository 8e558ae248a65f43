"""JPEG decoding that detects corrupt scan data.

libjpeg only warns about it, and fills in wrong pixels. libvips and Pillow drop the warning about unused
data after the last block, which is often the only sign. simplejpeg raises the first warning.
"""

import re

import numpy as np
import simplejpeg

MAX_PADDING_BYTES = 256  # More unused scan data means that the decoder lost synchronization.
_ZERO_RUN = bytes(64)
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")  # Not a stuffed byte, a fill byte or a restart marker.
_SEQUENTIAL_FRAMES, _START_OF_SCAN, _END_OF_IMAGE, _ADOBE = (0xC0, 0xC1, 0xC9), 0xDA, 0xD9, 0xEE
_UNSUPPORTED = re.compile("subsampling|Adobe color transform")  # In errors about files that libvips reads.


def _decode_strictly(content: bytes, colorspace: str) -> np.ndarray:
    return simplejpeg.decode_jpeg(content, colorspace, fastdct=False, fastupsample=False, strict=True)


def _normalize_segments(content: bytes) -> tuple[bytes, list[bytes]]:
    """The file without the header defects that libjpeg warns about, and the coded data of each scan."""
    parts, scans, position, is_sequential = [content[:2]], [], 2, False
    while (match := _MARKER.search(content, position)) and (marker := match[0][1]) != _END_OF_IMAGE:
        position = match.end() + int.from_bytes(content[match.end() : match.end() + 2])
        segment = content[match.start() : position]
        is_sequential |= marker in _SEQUENTIAL_FRAMES
        if marker == _START_OF_SCAN:
            scan_end = _MARKER.search(content, position)
            scans.append(content[position : scan_end.start() if scan_end else None])
            position += len(scans[-1])
            # Some phones write zeros for the spectral selection, which a sequential scan does not use.
            parts += [segment[:-3] + b"\x00\x3f\x00" if is_sequential else segment, scans[-1]]
        elif marker < 0xE0 or marker == _ADOBE:
            parts.append(segment)
    return b"".join([*parts, b"\xff\xd9"]), scans


def _is_padding(warning: str, scans: list[bytes]) -> bool:
    """Whether `warning` is about bytes that an encoder appended to intact scan data."""
    if not (match := re.search(r"(\d+) extraneous bytes", warning)):
        return False
    if any(_ZERO_RUN in scan.rstrip(b"\0") for scan in scans):
        return False
    byte_count = int(match[1])
    return byte_count <= MAX_PADDING_BYTES or len(set(scans[-1][-byte_count:])) == 1


def decode_jpeg(content: bytes, channel_count: int) -> np.ndarray | None:
    """uint8 (H, W, 1) or (H, W, 3). Raises `ValueError` if the scan data is corrupt.

    Returns None for an intact file that needs a more tolerant decoder: one with padding after a scan,
    with CMYK, or with unusual chroma subsampling.
    """
    colorspace = {1: "GRAY", 3: "RGB", 4: "CMYK"}[channel_count]
    try:
        samples = _decode_strictly(content, colorspace)
    except ValueError:  # A harmless warning about the header would hide one about the scan data.
        normalized, scans = _normalize_segments(content)
        try:
            samples = _decode_strictly(normalized, colorspace)
        except ValueError as error:
            if not _UNSUPPORTED.search(str(error)) and not _is_padding(str(error), scans):
                raise ValueError(f"it is corrupt or truncated ({error})") from error
            return None
    return None if colorspace == "CMYK" else samples
