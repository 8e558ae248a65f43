"""What the Python bindings of LittleCMS lack: creating a matrix/TRC profile, and reading a raw tag."""

import struct

import numpy as np
from numpy.typing import ArrayLike

Chromaticities = tuple[tuple[float, float], ...]  # CIE x and y of red, green, blue and white.
# A gamma, the five parameters of ICC's parametric curve type 3, or linear light at evenly spaced values.
ToneCurve = float | tuple[float, ...] | np.ndarray

SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_HEADER_BYTES = 128


def _compute_adaptation(white_xy: tuple[float, float]) -> np.ndarray:
    """The (3, 3) Bradford matrix that takes XYZ from this white point to D50."""
    x, y = white_xy
    gains = (_BRADFORD @ _D50) / (_BRADFORD @ [x / y, 1, (1 - x - y) / y])
    return np.linalg.solve(_BRADFORD, gains[:, None] * _BRADFORD)


def compute_rgb_to_xyz(chromaticities: Chromaticities) -> np.ndarray:
    """The (3, 3) matrix from linear RGB to XYZ, adapted to D50."""
    primaries = (
        _compute_adaptation(chromaticities[3])
        @ np.array([(x, y, 1 - x - y) for x, y in chromaticities[:3]]).transpose()
    )
    return primaries * np.linalg.solve(primaries, _D50)


def find_tag(profile: bytes, signature: bytes) -> bytes | None:
    """The content of a tag, in a profile that LittleCMS accepts."""
    tag_count = int.from_bytes(profile[_HEADER_BYTES : _HEADER_BYTES + 4])
    entries = struct.iter_unpack(">4sII", profile[_HEADER_BYTES + 4 :][: 12 * tag_count])
    return next(
        (profile[offset : offset + size] for name, offset, size in entries if name == signature), None
    )


def _pack_fixed_point(values: ArrayLike) -> bytes:
    return np.rint(np.ravel(values) * 65536).astype(">i4").tobytes()


def _pack_text(text: str) -> bytes:
    encoded = text.encode("utf-16-be")
    return struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", len(encoded), 28) + encoded


def _pack_curve(curve: ToneCurve) -> bytes:
    if isinstance(curve, np.ndarray):
        table = np.rint(curve.clip(0, 1) * 65535).astype(">u2")
        return struct.pack(">4s4xI", b"curv", len(table)) + table.tobytes()
    return struct.pack(">4s4xH2x", b"para", 3 if isinstance(curve, tuple) else 0) + _pack_fixed_point(curve)


def build_rgb_profile(description: str, chromaticities: Chromaticities, curve: ToneCurve) -> bytes:
    """An ICC 4.3 display profile. Equal arguments give equal bytes."""
    tags = {
        b"desc": _pack_text(description),
        b"cprt": _pack_text("No copyright"),
        b"wtpt": b"XYZ \0\0\0\0" + _pack_fixed_point(_D50),
        b"chad": b"sf32\0\0\0\0" + _pack_fixed_point(_compute_adaptation(chromaticities[3])),
    }
    for channel, xyz in zip((b"r", b"g", b"b"), compute_rgb_to_xyz(chromaticities).T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_fixed_point(xyz)
        tags[channel + b"TRC"] = _pack_curve(curve)
    tag_table, tag_data = struct.pack(">I", len(tags)), b""
    data_offset = _HEADER_BYTES + 4 + 12 * len(tags)
    for signature, content in tags.items():
        tag_table += struct.pack(">4sII", signature, data_offset + len(tag_data), len(content))
        tag_data += content + bytes(-len(content) % 4)
    size, version, date = data_offset + len(tag_data), 0x04300000, (2000, 1, 1)
    header = struct.pack(">I4xI12s3H6x4s28x", size, version, b"mntrRGB XYZ ", *date, b"acsp")
    return (header + _pack_fixed_point(_D50)).ljust(_HEADER_BYTES, b"\0") + tag_table + tag_data
