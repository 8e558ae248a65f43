from io import BytesIO
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from tests.image_helpers import encode_image, render_bytes
from wigseg import WigsegError
from wigseg.io.credits import Credits, parse_credits
from wigseg.io.encoders import RenderedImage
from wigseg.io.images import read_image
from wigseg.rendering.options import RenderOptions

RGB = np.full((24, 32, 3), 99, np.uint8)
CREDITS = Credits(("Zoë <Ng> 李",), "© 2026 A & B", "A red mug")
TEXTS = (CREDITS.creators[0], CREDITS.copyright, CREDITS.caption)
EXIF_TAGS = (Tag.Artist, Tag.Copyright, Tag.ImageDescription)
XMP = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<r:Description xmlns:d="http://purl.org/dc/elements/1.1/" xmlns:e="urn:e" e:GPSLatitude="secret">
<e:Pantry><r:Description><d:creator><r:Seq><r:li>secret</r:li></r:Seq></d:creator></r:Description></e:Pantry>
<d:creator><r:Seq><r:li>Zoë &lt;Ng&gt; 李</r:li></r:Seq></d:creator><d:coverage>secret</d:coverage>
<d:rights>© 2026 A &amp; B</d:rights><d:description><r:Alt><r:li xml:lang="de">Tasse</r:li>
<r:li xml:lang="x-default">A red mug</r:li></r:Alt></d:description>
</r:Description></r:RDF></x:xmpmeta>""".encode()


def make_exif(texts=TEXTS):
    exif = Image.Exif()
    exif.update({tag: text.encode() for tag, text in zip(EXIF_TAGS, texts, strict=True)})
    exif.update({Tag.GPSInfo: {1: "N", 18: "secret"}, Tag.Model: "secret"})
    return exif.tobytes()


def make_iptc_jpeg():
    datasets = zip((90, 80, 116, 120), (text.encode() for text in ("secret", *TEXTS)), strict=True)
    iptc = b"".join(bytes([0x1C, 2, number]) + len(text).to_bytes(2) + text for number, text in datasets)
    segment = b"Photoshop 3.0\08BIM\4\4\0\0" + len(iptc).to_bytes(4) + iptc + b"\0" * (len(iptc) % 2)
    return b"\xff\xd8\xff\xed" + (len(segment) + 2).to_bytes(2) + segment + encode_image(RGB, "jpeg")[2:]


def make_png(texts):
    chunks = PngImagePlugin.PngInfo()
    for keyword, text in texts.items():
        chunks.add_itxt(keyword, text)
    return encode_image(RGB, "png", pnginfo=chunks)


SOURCES = {
    **{f"{name} exif": encode_image(RGB, name, exif=make_exif()) for name in ("jpeg", "png", "webp", "avif")},
    **{
        f"{name} xmp": encode_image(RGB, name, xmp=XMP, exif=make_exif("abc"))
        for name in ("jpeg", "webp", "avif")
    },
    "tiff tags": encode_image(
        RGB, "tiff", tiffinfo=dict(zip(EXIF_TAGS, map(str.encode, TEXTS), strict=True)), software="secret"
    ),
    "tiff xmp": encode_image(RGB, "tiff", tiffinfo={Tag.XMLPacket: XMP}),
    "png xmp": make_png({"XML:com.adobe.xmp": XMP.decode()}),
    "png text": make_png(
        dict(zip(("Location", "Author", "Copyright", "Description"), ("secret", *TEXTS), strict=True))
    ),
    "jpeg iptc": make_iptc_jpeg(),
}


@pytest.mark.parametrize("name", SOURCES)
def test_parse_credits_reads_each_standard_from_file_and_pil_image(name):
    for source in (SOURCES[name], Image.open(BytesIO(SOURCES[name]))):
        assert parse_credits(read_image(source).metadata) == CREDITS


@pytest.mark.parametrize(
    ("file_type", "dtype"),
    [*((name, np.uint8) for name in ("png", "jpeg", "webp", "tiff")), ("tiff", np.uint16)],
)
def test_encode_credits_are_readable_by_pillow(file_type, dtype):
    content = RenderedImage(RGB.astype(dtype), dpi=(300, 300), credits=CREDITS).encode(file_type)
    image = Image.open(BytesIO(content))
    assert tuple(image.getexif()[tag].encode("latin-1").decode() for tag in EXIF_TAGS) == TEXTS
    assert tuple(ElementTree.fromstring(image.info["xmp"]).itertext()) == TEXTS
    assert parse_credits(read_image(content).metadata) == CREDITS and read_image(content).dpi == (300, 300)


@pytest.mark.parametrize("name", SOURCES)
def test_render_copies_credits_only_on_request_and_never_location(name):
    assert b"secret" in SOURCES[name]
    image, mask = read_image(SOURCES[name]), np.zeros((24, 32), np.uint8)
    for keep_metadata in (False, True):
        options = RenderOptions(background="white", file_type="jpeg", size=20, keep_metadata=keep_metadata)
        content = render_bytes(image, mask, options)
        assert b"secret" not in content and Tag.GPSInfo not in Image.open(BytesIO(content)).getexif()
        assert (b"A red mug" in content) == keep_metadata


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.binary(max_size=40), st.integers(0, len(XMP)))
def test_parse_credits_malformed_metadata_gives_valid_xmp(noise, length):
    metadata = {
        "xmp": XMP[:length] + noise,
        "iptc": b"\x1c\2\x50\0" + noise,
        "credit_tags": {Tag.Copyright: noise},
    }
    credits = parse_credits(metadata)
    assert not any(credits) or ElementTree.fromstring(credits.to_xmp()) is not None


def test_encode_jpeg_with_oversized_credits_raises():
    with pytest.raises(WigsegError, match="JPEG allows"):
        RenderedImage(RGB, credits=Credits(caption="x" * 70000)).encode("jpeg")
