"""The layout of an exported ONNX file, and a reader that does not need the `onnx` package.

The file's graph maps `photos` to `masks`, for programs without wigseg. The ONNX backend instead runs each
network alone, which loads faster and lets it share `wigseg.geometry` with torch. So the metadata holds a
`Manifest` with each network as an ONNX model, less the weights that the graph's loop over images has.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from wigseg.errors import WigsegError
from wigseg.io.files import StrPath

FORMAT_VERSION = 1
METADATA_KEY = "wigseg"
DETAIL_NETWORK, DETAIL_NETWORK_WITHOUT_CNN, MATTING_NETWORK = "detail", "detail_without_cnn", "matting"
# Field numbers in onnx.proto.
_MODEL_GRAPH, _MODEL_METADATA, _ENTRY_KEY, _ENTRY_VALUE = 7, 14, 1, 2
_GRAPH_NODE, _GRAPH_INITIALIZER, _NODE_ATTRIBUTE, _ATTRIBUTE_GRAPH, _TENSOR_NAME = 1, 5, 5, 6, 8
_VARINT_TYPE, _BYTES_TYPE, _FIXED_LENGTHS = 0, 2, {1: 8, 5: 4}  # Wire types of Protocol Buffers.


class Manifest(NamedTuple):
    """What inference needs besides the networks."""

    precision: str
    weights_hash: str
    settings: dict[str, Any]  # The model's `test_cfg`.
    view_size: int
    coarse_gain: float
    is_antialiased: bool  # Whether the context networks downsample their input with antialiasing.


def get_context_network_name(size: int) -> str:
    return f"context_{size}"


def encode_metadata(manifest: Manifest, networks: dict[str, tuple[bytes, list[str]]]) -> dict[str, str]:
    """Return the file's metadata. `networks` has each serialized model, and the weights that it lacks."""
    header = {
        "format_version": FORMAT_VERSION,
        "manifest": manifest._asdict(),
        "shared_weights": {name: weight_names for name, (_, weight_names) in networks.items()},
    }
    models = {f"{METADATA_KEY}.{name}": b64encode(model).decode() for name, (model, _) in networks.items()}
    return {METADATA_KEY: json.dumps(header), **models}


class OnnxFile:
    """The content of a file from `wigseg export`."""

    def __init__(self, path: StrPath) -> None:
        try:
            self._read_content(memoryview(Path(path).read_bytes()))
        except OSError as error:
            raise WigsegError(f"{path}: cannot be read: {error.strerror}") from error
        except WigsegError as error:
            raise WigsegError(f"{path}: {error}") from None
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise WigsegError(f"{path}: is truncated, or is not an ONNX file from `wigseg export`") from error

    def _read_content(self, model: memoryview) -> None:
        entries = (dict(_iterate_fields(entry)) for entry in _find_messages(model, _MODEL_METADATA))
        metadata = {str(entry[_ENTRY_KEY], "utf-8"): entry.get(_ENTRY_VALUE, b"") for entry in entries}
        if METADATA_KEY not in metadata:
            raise WigsegError("has no networks for wigseg. Write it with this version's `wigseg export`.")
        header = json.loads(bytes(metadata[METADATA_KEY]))
        if header["format_version"] != FORMAT_VERSION:
            raise WigsegError(f"has format_version {header['format_version']}. Upgrade wigseg to read it.")
        self.manifest = Manifest(**header["manifest"])
        field_path = _MODEL_GRAPH, _GRAPH_NODE, _NODE_ATTRIBUTE, _ATTRIBUTE_GRAPH, _GRAPH_INITIALIZER
        weights = {
            str(next(_find_messages(tensor, _TENSOR_NAME), b""), "utf-8"): tensor
            for tensor in _find_messages(model, *field_path)
        }
        self._networks = {
            name: (b64decode(metadata[f"{METADATA_KEY}.{name}"]), [weights[key] for key in weight_names])
            for name, weight_names in header["shared_weights"].items()
        }

    @property
    def network_names(self) -> list[str]:
        return list(self._networks)

    def assemble_network(self, name: str) -> bytes:
        """Return a complete ONNX model. Protocol Buffers merges a repeated message field, here the graph."""
        model, tensors = self._networks[name]
        graph = [chunk for x in tensors for chunk in (_encode_field_header(_GRAPH_INITIALIZER, len(x)), x)]
        return b"".join([model, _encode_field_header(_MODEL_GRAPH, sum(map(len, graph))), *graph])


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the integer at `offset`, and the offset after it."""
    value = 0
    for index in range(10):
        byte = message[offset + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("a varint has more than 10 bytes")


def _iterate_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the content of each field that is a string or a message."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        field_number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT_TYPE:
            offset = _read_varint(message, offset)[1]
        elif wire_type == _BYTES_TYPE:
            length, start = _read_varint(message, offset)
            if (offset := start + length) > len(message):
                raise ValueError(f"field {field_number} extends past the end of its message")
            yield field_number, message[start:offset]
        else:
            offset += _FIXED_LENGTHS[wire_type]


def _find_messages(message: memoryview, *field_path: int) -> Iterator[memoryview]:
    """Yield the values that the nested field numbers in `field_path` lead to."""
    for field_number, value in _iterate_fields(message):
        if field_number == field_path[0]:
            yield from _find_messages(value, *field_path[1:]) if field_path[1:] else [value]


def _encode_field_header(field_number: int, length: int) -> bytes:
    """Return the bytes that precede a message of `length` bytes. `field_number` is below 16."""
    groups = [length >> shift & 0x7F for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([8 * field_number + _BYTES_TYPE, *(group | 0x80 for group in groups[:-1]), groups[-1]])
