"""HEIC and AVIF images: FFmpeg decodes each coded item, and this module assembles them."""

import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Interpolation

from wigseg.io.color import UNSPECIFIED, Cicp
from wigseg.io.heif_container import FieldReader, Item
from wigseg.io.orientation import find_exif_orientation

_CODECS = {b"hvc1": ("hevc", b"hvcC"), b"av01": ("libdav1d", b"av1C")}  # Decoder and configuration box.
_ALPHA_TYPES = (b"\0\0\0\0urn:mpeg:hevc:2015:auxid:1", b"\0\0\0\0urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
_BT601_MATRIX = 6
_CODED_PADDING = 128  # A coded frame may exceed its item's size by one block.


def _get_shape(item: Item) -> tuple[int, int]:
    if (extent := item.find_property(b"ispe")) is None:
        raise ValueError("a HEIF image has no size")
    return struct.unpack_from(">4xII", extent)[::-1]


def _compute_geometry(item: Item) -> tuple[tuple[slice, slice], int]:
    """The crop in stored coordinates, and the EXIF orientation, that equal `clap`, `irot` and `imir`."""
    size = np.array(_get_shape(item)[::-1])
    origin, matrix = np.zeros(2, int), np.eye(2, dtype=int)
    for box_type, payload in item.properties:
        if box_type == b"irot":
            matrix = np.linalg.matrix_power([[0, 1], [-1, 0]], payload[0] & 3) @ matrix
        elif box_type == b"imir":
            matrix = np.diag([-1, 1] if payload[0] & 1 else [1, -1]) @ matrix
        elif box_type == b"clap":
            width, height, x, y = (
                dividend / divisor for dividend, divisor in struct.iter_unpack(">ii", payload)
            )
            crop_size = np.abs(matrix.T @ [round(width), round(height)])
            corner = np.floor((size - crop_size) / 2 + matrix.T @ [x, y]).astype(int).clip(0, size)
            origin, size = origin + corner, np.minimum(crop_size, size - corner)
    (left, top), (right, bottom) = origin.tolist(), (origin + size).tolist()
    return np.s_[top:bottom, left:right], find_exif_orientation(matrix)


def decode_frame(codec_name: str, data: bytes, shape: tuple[int, int], extradata: bytes | None = None) -> Any:
    """One `av.VideoFrame` of at least `shape`, which also bounds the decoder's allocation."""
    decoder: Any = av.CodecContext.create(codec_name, "r")
    max_pixels = min((shape[0] + _CODED_PADDING) * (shape[1] + _CODED_PADDING), 2**31 - 1)
    decoder.extradata, decoder.options = extradata, {"err_detect": "explode", "max_pixels": str(max_pixels)}
    decoder.thread_type = "SLICE"
    try:
        frames = decoder.decode(av.Packet(data)) + decoder.decode(None)
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise ValueError(f"its image data is corrupt or unsupported ({error.strerror})") from error
    if not frames or frames[-1].is_corrupt or frames[-1].height < shape[0] or frames[-1].width < shape[1]:
        raise ValueError("its image data is corrupt or truncated")
    return frames[-1]


def _convert_frame(frame: Any, nclx: bytes | None, is_alpha: bool) -> np.ndarray:
    """Full-range (H, W, 1) or (H, W, 3): uint8, or uint16 if the frame has more than 8 bits."""
    components = frame.format.components
    if is_alpha:  # The first plane, at full range regardless of the bitstream's flag.
        bits, plane = components[0].bits, frame.planes[0]
        values = np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16).reshape(frame.height, -1, 1)
        values = values[:, : frame.width]
        return values if bits == 8 else values << (16 - bits) | values >> (2 * bits - 16)
    if nclx:
        matrix, flags = struct.unpack_from(">HB", nclx, 8)
        if flags & 128:  # Either flag suffices: Sony cameras set it only in the bitstream.
            frame.color_range = ColorRange.JPEG
        if matrix != UNSPECIFIED:
            frame.colorspace = matrix
    if frame.colorspace == UNSPECIFIED:
        frame.colorspace = _BT601_MATRIX
    formats = ("gray", "gray16le") if len(components) == 1 else ("rgb24", "rgb48le")
    converted = frame.to_ndarray(
        format=formats[components[0].bits > 8],
        dst_color_range=ColorRange.JPEG,
        # Not bilinear: with FULL_CHR_H_INT, FFmpeg's 48-bit output has wrong colors.
        interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
        threads=1,
    )
    return np.atleast_3d(converted)


class HeifImage:
    """The primary image. The constructor decodes no pixels.

    Attributes:
        shape: Height and width after the crop, before the orientation.
        coded_shape: Height and width before the crop.
        orientation: As in EXIF. It comes from the container: HEIF declares the EXIF tag informative.
        info: 'icc_profile', 'exif', 'xmp' and 'cicp'. `decode` adds a 'cicp' that only the bitstream has.
    """

    def __init__(self, primary_id: int, items: dict[int, Item]) -> None:
        self._items, self._primary_id, self._primary = items, primary_id, items[primary_id]
        self._crop, self.orientation = _compute_geometry(self._primary)
        self.shape = (self._crop[0].stop - self._crop[0].start, self._crop[1].stop - self._crop[1].start)
        self.coded_shape = _get_shape(self._primary)
        self.info: dict[str, Any] = {}
        if profile := self._find_color_box(self._primary, (b"prof", b"rICC")):
            self.info["icc_profile"] = profile[4:]
        if nclx := self._find_color_box(self._primary, b"nclx"):
            self.info["cicp"] = Cicp(*struct.unpack_from(">HH", nclx, 4))
        for item in self._list_referrers(b"cdsc"):
            with suppress(ValueError):  # Invalid metadata does not affect the pixels.
                if item.item_type == b"Exif":
                    data = item.read_data()
                    self.info["exif"] = data[4 + int.from_bytes(data[:4]) :]
                elif item.item_type == b"mime":
                    self.info["xmp"] = item.read_data()

    def _list_referrers(self, reference_type: bytes) -> list[Item]:
        return [
            item
            for item in self._items.values()
            if self._primary_id in item.references.get(reference_type, ())
        ]

    def _list_inputs(self, item: Item) -> list[Item]:
        return [self._items[item_id] for item_id in item.references.get(b"dimg", ())]

    def _find_color_box(self, item: Item, color_types: bytes | tuple[bytes, ...]) -> bytes | None:
        """Some cameras tag the tiles of a grid, and not the grid."""
        boxes = (
            tagged.find_property(b"colr", color_types) for tagged in [item, *self._list_inputs(item)[:1]]
        )
        return next(filter(None, boxes), None)

    def _decode_coded_item(self, item: Item, nclx: bytes | None, is_alpha: bool) -> np.ndarray:
        if item.item_type not in _CODECS:
            raise ValueError(
                f"HEIF images of the type {item.item_type.decode('latin-1')!r} are not supported"
            )
        (codec_name, configuration), (height, width) = _CODECS[item.item_type], _get_shape(item)
        frame = decode_frame(codec_name, item.read_data(), (height, width), item.find_property(configuration))
        if not is_alpha and self.info.get("cicp", Cicp()) == Cicp():
            self.info["cicp"] = Cicp(frame.color_primaries, frame.color_trc)
        return _convert_frame(frame, nclx, is_alpha)[:height, :width]

    def _decode_item(self, item: Item, is_alpha: bool = False) -> np.ndarray:
        """(H, W, 1 or 3), before the item's crop and orientation."""
        nclx, tiles = self._find_color_box(item, b"nclx"), self._list_inputs(item)
        if item.item_type != b"grid":
            return self._decode_coded_item(item, nclx, is_alpha)
        grid = FieldReader(memoryview(item.read_data())[2:])
        row_count, column_count = grid.read_integer(1) + 1, grid.read_integer(1) + 1
        if len(tiles) != row_count * column_count or len({_get_shape(tile) for tile in tiles}) != 1:
            raise ValueError(f"its {column_count}×{row_count} HEIF grid has missing or unequal tiles")
        (height, width), (tile_height, tile_width) = _get_shape(item), _get_shape(tiles[0])
        for size, tile_size, count in ((height, tile_height, row_count), (width, tile_width, column_count)):
            if not (count - 1) * tile_size <= size <= count * tile_size <= 2 * size + 1024:
                raise ValueError(f"its HEIF tiles of {tile_width}×{tile_height} do not fit {width}×{height}")
        with ThreadPoolExecutor(max(cv2.getNumThreads(), 1)) as pool:
            decoded = pool.map(lambda tile: self._decode_coded_item(tile, nclx, is_alpha), tiles)
            for index, pixels in enumerate(decoded):
                if not index:
                    canvas = np.empty((height, width, pixels.shape[2]), pixels.dtype)
                row, column = divmod(index, column_count)
                target = canvas[row * tile_height :, column * tile_width :][:tile_height, :tile_width]
                np.copyto(target, pixels[: target.shape[0], : target.shape[1]], casting="no")
        return canvas

    def decode(self) -> np.ndarray:
        """uint8 or uint16 (H, W, C) as gray, gray and alpha, RGB or RGBA, with straight alpha."""
        colors = self._decode_item(self._primary)[self._crop]
        alpha_items = [
            item for item in self._list_referrers(b"auxl") if item.find_property(b"auxC", _ALPHA_TYPES)
        ]
        if not alpha_items:
            return np.ascontiguousarray(colors)
        alpha_shape = _get_shape(alpha_items[0])
        if any(
            size > limit + _CODED_PADDING for size, limit in zip(alpha_shape, self.coded_shape, strict=True)
        ):
            raise ValueError("its HEIF alpha image is larger than its color image")
        alpha = self._decode_item(alpha_items[0], is_alpha=True)
        alpha = alpha[self._crop if alpha_shape == self.coded_shape else _compute_geometry(alpha_items[0])[0]]
        max_value = np.iinfo(colors.dtype).max
        opacity = np.atleast_3d(cv2.resize(alpha / np.float32(np.iinfo(alpha.dtype).max), self.shape[::-1]))
        if b"prem" in self._primary.references:
            colors = np.rint(colors / np.maximum(opacity, 1e-6)).clip(0, max_value).astype(colors.dtype)
        return np.dstack([colors, np.rint(opacity * max_value).astype(colors.dtype)])
