"""Rendering with the matting network, and writers for image files that Pillow cannot make."""

import struct
import zlib
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image

from wigseg.rendering.render import render_image, render_to_bytes
from wigseg.runtime.matting import run_matting_network


def render_pixels(image, mask, options):
    return render_image(image, mask, options, run_matting_network).pixels


def render_bytes(image, mask, options):
    return render_to_bytes(image, mask, options, run_matting_network)


def encode_image(pixels, file_type, **options):
    file = BytesIO()
    Image.fromarray(pixels).save(file, file_type, **options)
    return file.getvalue()


def insert_png_chunk(png, chunk_type, content, offset=33):
    """The default `offset` is the end of the header."""
    chunk = chunk_type + content
    return (
        png[:offset] + struct.pack(">I", len(content)) + chunk + zlib.crc32(chunk).to_bytes(4) + png[offset:]
    )


def pack_box(box_type, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), box_type) + b"".join(parts)


def pack_size(height, width):
    return pack_box(b"ispe", struct.pack(">4xII", width, height))


def pack_nclx(primaries, transfer, matrix=6, is_full_range=True):
    return pack_box(b"colr", b"nclx", struct.pack(">HHHB", primaries, transfer, matrix, 128 * is_full_range))


def encode_hevc_item(pixels, pixel_format="yuv444p", is_full_range=True, vui=""):
    """A lossless item from uint8 or uint16 RGB or gray, as (type, data, properties)."""
    formats = ("gray", "gray16le") if pixels.ndim == 2 else ("rgb24", "rgb48le")
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), formats[pixels.itemsize - 1])
    frame = frame.reformat(format=pixel_format, dst_colorspace="itu601", dst_color_range=1 + is_full_range)
    with TemporaryDirectory() as directory:
        path = Path(directory, "item.mp4")
        with av.open(path, "w") as output:
            parameters = "lossless=1:log-level=none:pools=none:frame-threads=1:info=0" + vui
            stream = output.add_stream("libx265", 1, {"x265-params": parameters, "preset": "ultrafast"})
            stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            stream.cctx.pix_fmt, stream.cctx.color_range = pixel_format, 1 + is_full_range
            output.mux(stream.encode(frame) + stream.encode())
        with av.open(path) as container:
            configuration = pack_box(b"hvcC", container.streams.video[0].cctx.extradata)
            return b"hvc1", bytes(next(container.demux())), [configuration, pack_size(*pixels.shape[:2])]


def pack_heic(items, references=()):
    """Item IDs start at 1, the primary item. A reference is (type, source ID, *target IDs)."""
    header = pack_box(b"ftyp", b"heic\0\0\0\0mif1heic")
    entries, locations, associations, properties, offset = [], [], [], [], len(header) + 8
    for item_id, (item_type, data, item_properties) in enumerate(items, 1):
        entries.append(pack_box(b"infe", struct.pack(">B3xHH4sx", 2, item_id, 0, item_type)))
        locations.append(struct.pack(">HHHII", item_id, 0, 1, offset, len(data)))
        indices = range(len(properties) + 1, len(properties) + len(item_properties) + 1)
        associations.append(
            struct.pack(">HB", item_id, len(indices)) + bytes(128 + index for index in indices)
        )
        properties += item_properties
        offset += len(data)
    reference_boxes = [
        pack_box(name, struct.pack(f">{len(targets) + 2}H", source, len(targets), *targets))
        for name, source, *targets in references
    ]
    ipma = pack_box(b"ipma", struct.pack(">4xI", len(items)), *associations)
    meta = pack_box(
        b"meta",
        bytes(4),
        pack_box(b"hdlr", bytes(8), b"pict", bytes(13)),
        pack_box(b"pitm", struct.pack(">4xH", 1)),
        pack_box(b"iinf", struct.pack(">4xH", len(items)), *entries),
        pack_box(b"iloc", struct.pack(">4xBxH", 0x44, len(items)), *locations),
        pack_box(b"iref", bytes(4), *reference_boxes),
        pack_box(b"iprp", pack_box(b"ipco", *properties), ipma),
    )
    return header + pack_box(b"mdat", *(data for _, data, _ in items)) + meta


def encode_heic(pixels, *properties, **options):
    item_type, data, item_properties = encode_hevc_item(pixels, **options)
    return pack_heic([(item_type, data, [*item_properties, *properties])])
