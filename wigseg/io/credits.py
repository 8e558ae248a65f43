"""An image's creator, copyright and caption.

They are read as text and written into new EXIF and XMP blocks, so no other field, such as the location, can
reach an output. Malformed metadata is ignored, as viewers do.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from html import escape
from typing import Any, NamedTuple
from xml.etree import ElementTree

from PIL import Image
from PIL.ExifTags import Base as Tag

# The names of the fields of `Credits` in each standard.
PNG_KEYWORDS = ("Author", "Copyright", "Description")
_EXIF_TAGS = (Tag.Artist, Tag.Copyright, Tag.ImageDescription)
_XMP_NAMES = ("creator", "rights", "description")
_IPTC_DATASETS = (80, 116, 120)

_DC_NAMESPACE, _RDF_NAMESPACE = (
    "http://purl.org/dc/elements/1.1/",
    "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
)
_XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_IPTC_RESOURCE_ID, _IPTC_MARKER, _IPTC_APPLICATION_RECORD = 0x0404, 0x1C, 2
_INVALID_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]+")


class Credits(NamedTuple):
    creators: tuple[str, ...] = ()
    copyright: str = ""
    caption: str = ""

    def to_exif(self) -> Image.Exif:
        """In UTF-8, as the Metadata Working Group recommends. Pillow would reduce a `str` to ASCII."""
        exif, texts = Image.Exif(), ("; ".join(self.creators), self.copyright, self.caption)
        exif.update({tag: text.encode() for tag, text in zip(_EXIF_TAGS, texts, strict=True) if text})
        return exif

    def to_xmp(self) -> bytes:
        """An XMP packet, or nothing if all fields are empty."""
        if not any(self):
            return b""
        creators = "".join(f"<rdf:li>{escape(name)}</rdf:li>" for name in self.creators)
        properties = f"<dc:creator><rdf:Seq>{creators}</rdf:Seq></dc:creator>" if creators else ""
        for name, text in zip(_XMP_NAMES[1:], (self.copyright, self.caption), strict=True):
            item = f'<rdf:li xml:lang="x-default">{escape(text)}</rdf:li>'
            properties += f"<dc:{name}><rdf:Alt>{item}</rdf:Alt></dc:{name}>" if text else ""
        return (
            '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
            f'<rdf:RDF xmlns:rdf="{_RDF_NAMESPACE}"><rdf:Description rdf:about="" xmlns:dc="{_DC_NAMESPACE}">'
            f'{properties}</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
        ).encode()


def select_credit_tags(tags: Mapping[int, Any]) -> dict[int, Any]:
    """The EXIF or TIFF tags that `parse_credits` reads."""
    return {tag: tags[tag] for tag in _EXIF_TAGS if tag in tags}


def select_raw_metadata(info: Mapping[str, Any]) -> dict[str, Any] | None:
    """The entries of `ImageHandle.info` that `parse_credits` reads."""
    keys = ("xmp", "iptc", "photoshop", "credit_tags", *PNG_KEYWORDS)
    return {key: info[key] for key in keys if info.get(key)} or None


def _decode_text(value: object) -> str:
    """Bytes are UTF-8 if they are valid as that, and otherwise Windows-1252."""
    if isinstance(content := value, bytes):
        try:
            value = content.decode()
        except UnicodeDecodeError:
            value = content.decode("cp1252", "replace")
    return _INVALID_XML_CHARACTERS.sub(" ", value).strip() if isinstance(value, str) else ""


def _read_xmp_values(packet: bytes | str) -> list[list[str | None]]:
    """The values of each field. That in the default language is first."""
    values: list[list[str | None]] = [[] for _ in _XMP_NAMES]
    with suppress(ElementTree.ParseError, LookupError, ValueError):
        root = ElementTree.fromstring(
            (packet.encode() if isinstance(packet, str) else packet).strip(b"\0 \n")
        )
        # Only the top level describes this image. Deeper ones describe its ingredients or regions.
        for rdf in root.iter(f"{{{_RDF_NAMESPACE}}}RDF"):
            for description in rdf:
                for name, field_values in zip(_XMP_NAMES, values, strict=True):
                    field_values.append(description.get(f"{{{_DC_NAMESPACE}}}{name}"))
                    for element in description.findall(f"{{{_DC_NAMESPACE}}}{name}"):
                        items = [element, *element.iter(f"{{{_RDF_NAMESPACE}}}li")]
                        items.sort(key=lambda item: item.get(_XML_LANGUAGE) != "x-default")
                        field_values += [item.text for item in items]
    return values


def _iterate_iptc_datasets(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The application record of IPTC-IIM `data`, which may be wrapped in Photoshop's resources."""
    offset = 0
    if resource := re.search(b"8BIM" + _IPTC_RESOURCE_ID.to_bytes(2) + b"(.)", data, re.DOTALL):
        offset = resource.end() + (resource[1][0] | 1) + 4  # After its padded name and its length.
    while len(header := data[offset : offset + 5]) == 5 and header[0] == _IPTC_MARKER:
        start, offset = offset + 5, offset + 5 + int.from_bytes(header[3:])
        if header[1] == _IPTC_APPLICATION_RECORD:
            yield header[2], data[start:offset]


def _find_first_texts(sources: Iterable[list[Any]]) -> tuple[str, ...]:
    """The nonempty texts of the first source that has any."""
    return next(filter(None, (tuple(filter(None, map(_decode_text, values))) for values in sources)), ())


def parse_credits(metadata: Mapping[str, Any] | None) -> Credits:
    """Each field comes from the first of XMP, IPTC, EXIF and PNG text that has it."""
    metadata = metadata or {}
    iptc = metadata.get("iptc") or metadata.get("photoshop", {}).get(_IPTC_RESOURCE_ID, b"")
    datasets = list(_iterate_iptc_datasets(iptc))
    # Pillow decodes these as Latin-1, which preserves the bytes.
    exif_values = (metadata.get("credit_tags", {}).get(tag) for tag in _EXIF_TAGS)
    sources = (
        _read_xmp_values(metadata.get("xmp", b"")),
        [[value for number, value in datasets if number == expected] for expected in _IPTC_DATASETS],
        [[x.encode("latin-1", "replace") if isinstance(x, str) else x] for x in exif_values],
        [[metadata.get(keyword)] for keyword in PNG_KEYWORDS],
    )
    creators, copyrights, captions = map(_find_first_texts, zip(*sources, strict=True))
    return Credits(creators, "".join(copyrights[:1]), "".join(captions[:1]))
