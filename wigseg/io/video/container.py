"""Demuxing a video file onto one continuous timeline that starts at 0, and helpers for PyAV."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

import av
import av.filter

from wigseg.errors import WigsegError

# No playlist formats: they would make FFmpeg open other files and URLs.
_ALLOWED_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf"
# A larger jump of the decoding timestamp starts a new segment. These are the ffmpeg command's thresholds.
_MAX_BACKWARD_JUMP_SECONDS, _MAX_FORWARD_JUMP_SECONDS = 0.1, 10


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise FFmpeg's errors about the file at `path` as `WigsegError`."""
    try:
        yield
    except MemoryError:
        raise
    except av.FFmpegError as error:
        cause = error.strerror if isinstance(error, OSError) else "it is corrupt, truncated, or not a video"
        raise WigsegError(f"{path}: cannot be read: {cause}") from error


@contextmanager
def open_container(path: Path) -> Iterator[Any]:
    with translate_read_errors(path):
        container = av.open(f"file:{path}", options={"format_whitelist": _ALLOWED_FORMATS})
    with container:
        yield container


def run_filter_graph(graph: av.filter.Graph, frame: Any) -> Iterator[Any]:
    """Push one audio or video frame, or None to flush, and yield the frames that are ready."""
    graph.push(frame)
    with suppress(av.BlockingIOError, av.EOFError):
        while True:
            yield graph.pull()


@dataclass
class _Segment:
    """The presentation interval, in seconds, of consecutive packets of one stream."""

    start: Fraction
    end: Fraction


def _enumerate_segments(packets: Iterable[av.Packet]) -> Iterator[tuple[int, av.Packet]]:
    """Yield each packet with the index of its segment within its stream."""
    segment_indices, expected_dts = defaultdict[int, int](int), dict[int, int]()
    for packet in packets:
        stream_index = packet.stream_index
        if packet.dts is not None:
            jump = (packet.dts - expected_dts.get(stream_index, packet.dts)) * packet.time_base
            if not -_MAX_BACKWARD_JUMP_SECONDS <= jump <= _MAX_FORWARD_JUMP_SECONDS:
                segment_indices[stream_index] += 1
            expected_dts[stream_index] = packet.dts + (packet.duration or 0)
        yield segment_indices[stream_index], packet


def _find_segments(packets: Iterable[av.Packet], frame_rate: Fraction) -> dict[int, list[_Segment]]:
    """The segments of each stream, by stream index."""
    segments = defaultdict[int, list[_Segment]](list)
    for segment_index, packet in _enumerate_segments(packets):
        if (timestamp := packet.dts if packet.pts is None else packet.pts) is None:
            continue
        start = timestamp * packet.time_base
        end = start + ((packet.duration or 0) * packet.time_base or 1 / frame_rate)
        if segment_index == len(stream_segments := segments[packet.stream_index]):
            stream_segments.append(_Segment(start, end))
        segment = stream_segments[-1]
        segment.start, segment.end = min(segment.start, start), max(segment.end, end)
    return segments


def _compute_offsets(
    segments: dict[int, list[_Segment]], video_index: int, first_offset: Fraction
) -> dict[int, list[Fraction]]:
    """The seconds to add to each segment. Audio reuses the video's offsets, which keeps them in sync."""
    audio_segments = {index: values for index, values in segments.items() if index != video_index}
    video_offsets = [first_offset]
    for previous, current in pairwise(segments[video_index]):
        is_still_frame = any(  # The audio plays on while no new frame arrives.
            audio.start <= previous.end < current.start <= audio.end
            for values in audio_segments.values()
            for audio in values
        )
        video_offsets.append(video_offsets[-1] + (0 if is_still_frame else previous.end - current.start))
    offsets = {video_index: video_offsets}
    for index, values in audio_segments.items():
        offsets[index], end = [], Fraction(0)
        for segment in values:
            _, offset = min((abs(segment.start + offset - end), offset) for offset in video_offsets)
            offsets[index].append(offset)
            end = segment.end + offset
    return offsets


class Timeline:
    """Maps the timestamps of a file's packets to the output's.

    MPEG streams can be concatenated byte by byte, so their timestamps can restart or jump. Constructing
    the timeline of such a file demuxes it once.
    """

    def __init__(self, container: Any, video_stream: Any, frame_rate: Fraction) -> None:
        self.start_seconds = Fraction(container.start_time or 0, av.time_base)
        self.allows_discontinuities = bool(container.format.flags & av.format.Flags.ts_discont.value)
        self._offsets: dict[int, list[Fraction]] = {}
        if self.allows_discontinuities:
            segments = _find_segments(container.demux(video_stream, *container.streams.audio), frame_rate)
            self._offsets = _compute_offsets(segments, video_stream.index, -self.start_seconds)

    def shift_packets(self, packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
        """`packets` are demuxed from the start of the file."""
        for segment_index, packet in _enumerate_segments(packets):
            if packet.pts is not None or packet.dts is not None:
                offsets = self._offsets.get(packet.stream_index)
                offset = round(
                    (offsets[segment_index] if offsets else -self.start_seconds) / packet.time_base
                )
                packet.pts, packet.dts = (
                    None if timestamp is None else timestamp + offset
                    for timestamp in (packet.pts, packet.dts)
                )
            yield packet
