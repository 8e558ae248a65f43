"""The items of a HEIC or AVIF file (ISO/IEC 23008-12). PyAV exposes neither tile grids nor alpha items."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field


class FieldReader:
    """Reads consecutive big-endian fields."""

    def __init__(self, data: memoryview) -> None:
        self.remaining = data

    def read_bytes(self, byte_count: int) -> memoryview:
        if not 0 <= byte_count <= len(self.remaining):
            raise ValueError("a HEIF box is corrupt or truncated")
        data, self.remaining = self.remaining[:byte_count], self.remaining[byte_count:]
        return data

    def read_integer(self, byte_count: int) -> int:
        return int.from_bytes(self.read_bytes(byte_count))

    def read_version_and_flags(self) -> tuple[int, int]:
        return self.read_integer(1), self.read_integer(3)

    def iterate_boxes(self) -> Iterator[tuple[bytes, FieldReader]]:
        """The type and the payload of each remaining box."""
        while len(self.remaining) >= 8:
            size, box_type = self.read_integer(4), bytes(self.read_bytes(4))
            if size == 1:
                size = self.read_integer(8) - 8
            yield box_type, FieldReader(self.read_bytes(size - 8 if size else len(self.remaining)))


@dataclass
class Item:
    item_type: bytes = b""  # Such as b"hvc1", b"av01", b"grid" or b"Exif".
    storage: memoryview | None = None  # What `extents` point into.
    extents: list[tuple[int, int]] = field(default_factory=list)  # Offsets and lengths.
    properties: list[tuple[bytes, memoryview]] = field(default_factory=list)  # In the order of application.
    references: dict[bytes, list[int]] = field(default_factory=dict)  # Item IDs by reference type.

    def find_property(self, box_type: bytes, prefix: bytes | tuple[bytes, ...] = b"") -> bytes | None:
        """The payload of the first property of `box_type` that starts with `prefix`."""
        payloads = (bytes(payload) for name, payload in self.properties if name == box_type)
        return next((payload for payload in payloads if payload.startswith(prefix)), None)

    def read_data(self) -> bytes:
        if self.storage is None or sum(length for _, length in self.extents) > len(self.storage):
            raise ValueError("a HEIF item has no valid location")
        parts = [self.storage[offset:][: length or None] for offset, length in self.extents]
        if any(len(part) < length for part, (_, length) in zip(parts, self.extents, strict=True)):
            raise ValueError("a HEIF item is truncated")
        return b"".join(parts)


def _parse_types(iinf: FieldReader, items: dict[int, Item]) -> None:
    iinf.read_bytes(4 if iinf.read_version_and_flags()[0] else 2)
    for _, entry in iinf.iterate_boxes():
        item_id = entry.read_integer(4 if entry.read_version_and_flags()[0] > 2 else 2)
        items[item_id].item_type = bytes(entry.read_bytes(6)[2:])


def _parse_locations(iloc: FieldReader, items: dict[int, Item], storages: dict[int, memoryview]) -> None:
    """`storages` maps a construction method to the bytes that its offsets point into."""
    version, _ = iloc.read_version_and_flags()
    offset_size, length_size = divmod(iloc.read_integer(1), 16)
    base_offset_size, index_size = divmod(iloc.read_integer(1), 16)
    id_size = 4 if version == 2 else 2
    for _ in range(iloc.read_integer(id_size)):
        item = items[iloc.read_integer(id_size)]
        item.storage = storages.get(iloc.read_integer(2) & 15 if version else 0)
        iloc.read_bytes(2)  # data_reference_index
        base_offset, extent_count = iloc.read_integer(base_offset_size), iloc.read_integer(2)
        for _ in range(extent_count if length_size else 1):  # Without a length, there is one extent.
            iloc.read_bytes(index_size if version else 0)
            item.extents.append(
                (base_offset + iloc.read_integer(offset_size), iloc.read_integer(length_size))
            )


def _parse_properties(iprp: FieldReader, items: dict[int, Item]) -> None:
    properties: dict[int, tuple[bytes, memoryview]] = {}
    for box_type, box in iprp.iterate_boxes():
        if box_type == b"ipco":
            properties = dict(enumerate(((name, child.remaining) for name, child in box.iterate_boxes()), 1))
        elif box_type == b"ipma":
            version, flags = box.read_version_and_flags()
            index_size, index_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
            for _ in range(box.read_integer(4)):
                item = items[box.read_integer(4 if version else 2)]
                indices = [box.read_integer(index_size) & index_mask for _ in range(box.read_integer(1))]
                item.properties += [properties[index] for index in indices if index in properties]


def _parse_references(iref: FieldReader, items: dict[int, Item]) -> None:
    id_size = 4 if iref.read_version_and_flags()[0] else 2
    for reference_type, box in iref.iterate_boxes():
        targets = items[box.read_integer(id_size)].references.setdefault(reference_type, [])
        targets += [box.read_integer(id_size) for _ in range(box.read_integer(2))]


def parse_items(content: bytes) -> tuple[int, dict[int, Item]] | None:
    """The ID of the primary item and all items by ID, or None if the file has no primary item."""
    file = memoryview(content)
    meta = next((box for box_type, box in FieldReader(file).iterate_boxes() if box_type == b"meta"), None)
    if meta is None:
        return None
    meta.read_version_and_flags()
    boxes, items = dict(meta.iterate_boxes()), defaultdict[int, Item](Item)
    if not boxes.keys() >= {b"pitm", b"iinf", b"iloc", b"iprp"}:
        return None
    _parse_types(boxes[b"iinf"], items)
    _parse_locations(
        boxes[b"iloc"], items, {0: file, 1: boxes[b"idat"].remaining if b"idat" in boxes else file[:0]}
    )
    _parse_properties(boxes[b"iprp"], items)
    if b"iref" in boxes:
        _parse_references(boxes[b"iref"], items)
    return boxes[b"pitm"].read_integer(4 if boxes[b"pitm"].read_version_and_flags()[0] else 2), items
