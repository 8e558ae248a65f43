"""Encoding VP9 in stages, for frames so large that only one encoder fits in memory.

At 8K, libvpx allocates 2.3 GB, and FFmpeg runs a second instance for alpha. So the frames are first spooled
to disk while the model runs, then alpha is encoded, and then color.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import av
import cv2
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from wigseg.io.encoders import encode_png
from wigseg.io.video.source import FrameTiming

_ALPHA_BLOCK_ID = (1).to_bytes(8)  # Matroska's BlockAddID, which precedes the side data.


def _get_plane_array(plane: Any) -> np.ndarray:
    """A writable uint8 view (h, w)."""
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]


def _read_records(file: IO[bytes]) -> Iterator[Any]:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)


def _decode_frame(encoded_planes: list[bytes]) -> av.VideoFrame:
    """A yuv420p frame from three PNG planes, or from one with neutral chroma."""
    arrays: list[Any] = [
        cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED) for png in encoded_planes
    ]
    height, width = arrays[0].shape
    frame = av.VideoFrame(width, height, "yuv420p")
    for plane, values in zip(frame.planes, [*arrays, 128, 128], strict=False):
        _get_plane_array(plane)[:] = values
    return frame


def _encode_alpha(source: IO[bytes], target: IO[bytes], encoder: Any) -> None:
    """`encoder` has no lookahead, so each frame gives one packet."""
    for png, timing in _read_records(source):
        frame = _decode_frame([png])
        frame.pts, frame.duration, frame.time_base = timing.start, timing.duration, encoder.time_base
        (packet,) = encoder.encode(frame)
        pickle.dump(bytes(packet), target)
        del frame  # Before the next one is allocated.


def spool_frames(
    frames: Iterable[tuple[av.VideoFrame, FrameTiming]],
    directory: Path,
    release_memory: Callable[[], None],
    create_encoder: Callable[[], Any],
) -> Iterator[tuple[av.VideoFrame, FrameTiming, bytes | None]]:
    """Consume all yuv420p or yuva420p `frames`, then yield each as yuv420p with its encoded alpha, if any."""
    with (
        TemporaryFile(dir=directory) as color_file,
        TemporaryFile(dir=directory) as alpha_file,
        TemporaryFile(dir=directory) as packet_file,
    ):
        for frame, timing in frames:
            planes = [encode_png(_get_plane_array(plane)) for plane in frame.planes]
            pickle.dump((planes[:3], timing), color_file)
            if len(planes) == 4:
                pickle.dump((planes[3], timing), alpha_file)
            del frame
        release_memory()
        _encode_alpha(alpha_file, packet_file, create_encoder())
        release_memory()
        alpha_packets = _read_records(packet_file)
        for planes, timing in _read_records(color_file):
            yield _decode_frame(planes), timing, next(alpha_packets, None)


def attach_alpha(packet: av.Packet, encoded_alpha: bytes) -> None:
    content = _ALPHA_BLOCK_ID + encoded_alpha
    side_data = PacketSideData(packet_sidedata_type_from_literal("matroska_block_additional"), len(content))  # type: ignore[call-arg]
    side_data.update(content)
    packet.set_sidedata(side_data)
