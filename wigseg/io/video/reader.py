"""The frames of a video file as a player displays them, in 8-bit RGB, with their timestamps."""

import struct
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from fractions import Fraction
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np

from wigseg.errors import WigsegError
from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.color import BT709, UNSPECIFIED, Cicp, build_cicp_profile, tone_map_to_srgb
from wigseg.io.images import DecodedImage, read_image
from wigseg.io.orientation import apply_exif_orientation, find_exif_orientation, orient_axes
from wigseg.io.video.container import Timeline, open_container, run_filter_graph, translate_read_errors
from wigseg.io.video.source import FrameTiming, check_frame_size

_ASPECT_RATIO_TOLERANCE = 0.01  # 854×480 and 1280×720 count as the same aspect ratio.
# At a concatenation point, the MPEG-TS demuxer flags one of the packets just before the keyframe as corrupt.
_MAX_PACKETS_BEFORE_JOIN = 2


class _FrameFormat(NamedTuple):
    """The properties of a decoded frame that its filter graph depends on. They can change within a stream."""

    width: int
    height: int
    sample_aspect_ratio: Fraction
    pixel_format: str
    color_matrix: int
    cicp: Cicp


def _get_orientation(frame: av.VideoFrame) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    # FFmpeg's 3×3 matrix multiplies row vectors.
    return find_exif_orientation(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].T)


def _create_decoder(stream: Any) -> Any:
    name = stream.codec_context.name
    if name in ("vp8", "vp9") and "alpha_mode" in map(str.lower, stream.metadata):
        # FFmpeg's native decoders drop the alpha channel.
        return av.CodecContext.create("libvpx" if name == "vp8" else "libvpx-vp9", "r")
    return stream.codec_context


class VideoReader:
    """A `VideoSource`. The constructor validates the file's header and its first frame."""

    loop_count = 0

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_container(path) as container, translate_read_errors(path):
            stream = self._select_stream(container)
            check_frame_size(path, stream.codec_context.width, stream.codec_context.height)
            self.time_base = Fraction(stream.time_base)
            self.frame_rate = Fraction(stream.guessed_rate or stream.average_rate or 25)
            self.timeline = Timeline(container, stream, self.frame_rate)
            seconds = (container.duration or 0) / av.time_base
            self.estimated_frame_count: int | None = stream.frames or round(seconds * self.frame_rate) or None
            # Top, bottom, left and right, from QuickTime's `clap` or Matroska's PixelCrop.
            self._crop = struct.unpack(
                "<4I", stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
            )
        with open_container(path) as container, translate_read_errors(path):
            frame, frame_format = next(self._decode_frames(container))
        # Orientation and sample aspect ratio are applied to the pixels: not every player reads the tags.
        self._orientation, self._size = _get_orientation(frame), self._compute_display_size(frame_format)
        check_frame_size(path, *self._size)
        self.shape = orient_axes(self._size[::-1], self._orientation)
        self.cicp = Cicp(BT709, BT709) if frame_format.cicp.is_hdr else frame_format.cicp

    def read_frames(self) -> Generator[tuple[DecodedImage, FrameTiming]]:
        """A frame with another aspect ratio than the first is smaller than `shape` in one dimension."""
        timings: deque[FrameTiming] = deque()  # The deinterlacer delays its output by one frame.
        timing: FrameTiming | None = None

        def record_timings(items: Iterable[tuple[av.VideoFrame, _FrameFormat]]) -> Iterator[av.VideoFrame]:
            nonlocal timing
            for frame, _ in items:
                timings.append(timing := self._compute_timing(frame, timing))
                frame.pts, frame.time_base = timing.start, self.time_base
                yield frame

        with open_container(self.path) as container, translate_read_errors(self.path):
            for frame_format, items in groupby(self._decode_frames(container), key=lambda item: item[1]):
                for samples in self._filter_frames(record_timings(items), frame_format):
                    yield self._convert_to_image(samples, frame_format.cicp), timings.popleft()

    def _select_stream(self, container: Any) -> Any:
        streams = [
            stream
            for stream in container.streams.video
            if stream.codec_context and not stream.disposition & av.stream.Disposition.attached_pic
        ]
        if not streams:
            raise WigsegError(f"{self.path}: has no decodable video stream")
        return max(streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height)

    def _decode_frames(self, container: Any) -> Iterator[tuple[av.VideoFrame, _FrameFormat]]:
        """Every frame, or an error: FFmpeg conceals corruption, and treats truncation as a normal end."""
        stream = self._select_stream(container)
        decoder, is_mpeg = _create_decoder(stream), container.format.name in ("mpegts", "mpeg")
        frame_count, end_seconds = 0, Fraction(0)
        packets_since_corrupt: int | None = None
        stream_aspect_ratio, aspect_ratios = stream.sample_aspect_ratio, {}

        def create_corruption_error() -> WigsegError:
            return WigsegError(f"{self.path}: is corrupt or truncated after {frame_count} frames")

        for packet in self.timeline.shift_packets(container.demux(stream, *container.streams.audio)):
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end_seconds = max(end_seconds, (timestamp + (packet.duration or 0)) * packet.time_base)
            if packet.stream is not stream:
                continue
            try:
                frames = decoder.decode(packet)
            except av.InvalidDataError:
                if frame_count:
                    raise
                continue  # A recording may start between two keyframes.
            if packets_since_corrupt is not None:
                packets_since_corrupt = None if packet.is_keyframe else packets_since_corrupt + 1
            elif packet.is_corrupt:
                packets_since_corrupt = 0
            is_join_possible = (
                is_mpeg and packet.size and (packets_since_corrupt or 0) < _MAX_PACKETS_BEFORE_JOIN
            )
            if (packets_since_corrupt is not None and not is_join_possible) or any(
                frame.is_corrupt for frame in frames
            ):
                raise create_corruption_error()
            # In MPEG streams the ratio can change, and the decoder's value is that of the last packet.
            aspect_ratio = decoder.sample_aspect_ratio if is_mpeg else stream_aspect_ratio
            aspect_ratios[packet.pts] = aspect_ratio
            for frame in frames:
                check_frame_size(self.path, frame.width, frame.height)
                frame_count += 1
                yield (
                    frame,
                    _FrameFormat(
                        frame.width,
                        frame.height,
                        Fraction(aspect_ratios.pop(frame.pts, aspect_ratio) or 1),
                        frame.format.name,
                        frame.colorspace,
                        Cicp(frame.color_primaries, frame.color_trc),
                    ),
                )
        if not frame_count or self._is_truncated(container, stream, end_seconds):
            raise create_corruption_error()

    def _is_truncated(self, container: Any, stream: Any, end_seconds: Fraction) -> bool:
        if self.timeline.allows_discontinuities:  # Such a format declares no duration.
            return False
        start_seconds = self.timeline.start_seconds
        declared_end = (container.duration or 0) / av.time_base + min(float(start_seconds), 0)
        if container.format.name == "avi":  # Its duration is estimated from the file size.
            declared_end = stream.frames * self.time_base
        return start_seconds + end_seconds < declared_end - 0.1 - 2 / self.frame_rate

    def _compute_timing(self, frame: av.VideoFrame, previous: FrameTiming | None) -> FrameTiming:
        """A frame with a missing or non-increasing timestamp starts where `previous` ends."""
        start = frame.best_effort_timestamp
        if start is None or (previous and start <= previous.start):
            start = previous.start + previous.duration if previous else 0
        return FrameTiming(start, frame.duration or max(round(1 / (self.frame_rate * self.time_base)), 1))

    def _compute_cropped_size(self, frame_format: _FrameFormat) -> tuple[int, int]:
        top, bottom, left, right = self._crop
        width, height = frame_format.width - left - right, frame_format.height - top - bottom
        if min(width, height) < 1:
            raise WigsegError(
                f"{self.path}: the crop (top, bottom, left, right) = {self._crop} leaves nothing of a "
                f"{frame_format.width}×{frame_format.height} frame"
            )
        return width, height

    def _compute_display_size(self, frame_format: _FrameFormat) -> tuple[int, int]:
        """Width and height, cropped and with square pixels, before the orientation is applied."""
        width, height = self._compute_cropped_size(frame_format)
        return max(round(width * frame_format.sample_aspect_ratio), 1), height

    def _compute_fitted_size(self, frame_format: _FrameFormat) -> tuple[int, int]:
        """The largest size within the first frame's that keeps the display aspect ratio."""
        width, height = self._compute_display_size(frame_format)
        scale, max_scale = sorted((self._size[0] / width, self._size[1] / height))
        if max_scale / scale <= 1 + _ASPECT_RATIO_TOLERANCE:
            return self._size
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def _build_graph(self, frame_format: _FrameFormat, deinterlace: bool) -> av.filter.Graph:
        """Its output is RGB or RGBA at the fitted size: 16-bit for HDR, otherwise 8-bit."""
        width, height, _, pixel_format, color_matrix, cicp = frame_format
        video_format = av.VideoFormat(pixel_format)
        filters = [
            ("buffer", f"video_size={width}x{height}:pix_fmt={pixel_format}:time_base={self.time_base}")
        ]
        if deinterlace:
            filters.append(("bwdif", "mode=send_frame:deint=interlaced"))
        if any(self._crop):
            top, _, left, _ = self._crop
            filters.append(
                ("crop", "{}:{}:{}:{}:exact=1".format(*self._compute_cropped_size(frame_format), left, top))
            )
        scale = "{}:{}:flags=bicubic+accurate_rnd+full_chroma_int".format(
            *self._compute_fitted_size(frame_format)
        )
        if color_matrix == UNSPECIFIED and not video_format.is_rgb:  # The heuristic that players use.
            is_high_definition = width >= 1280 or height > 576
            scale += (
                f":in_color_matrix={'bt2020' if cicp.is_hdr else 'bt709' if is_high_definition else 'bt601'}"
            )
        has_alpha = any(component.is_alpha for component in video_format.components)
        output_format = (("rgb24", "rgba"), ("rgb48le", "rgba64le"))[cicp.is_hdr][has_alpha]
        filters += [("scale", scale), ("format", output_format), ("buffersink", "")]
        graph = av.filter.Graph()
        graph.link_nodes(*(graph.add(name, arguments) for name, arguments in filters)).configure()
        return graph

    def _filter_frames(
        self, frames: Iterable[av.VideoFrame], frame_format: _FrameFormat
    ) -> Iterator[np.ndarray]:
        """Yield one array (H, W, 3 or 4) for each frame. Progressive frames bypass the deinterlacer."""
        for is_interlaced, group in groupby(frames, key=lambda frame: frame.interlaced_frame):
            graph = self._build_graph(frame_format, is_interlaced)
            for frame in chain(group, [None]):
                for filtered in run_filter_graph(graph, frame):
                    yield filtered.to_ndarray()

    def _convert_to_image(self, samples: np.ndarray, cicp: Cicp) -> DecodedImage:
        if cicp.is_hdr:
            rgb, alpha = tone_map_to_srgb(np.ascontiguousarray(samples[..., :3]), cicp), samples[..., 3:]
            samples = np.dstack([rgb, convert_bit_depth(alpha, np.uint8)]) if alpha.size else rgb
        return read_image(apply_exif_orientation(samples, self._orientation))._replace(
            profile=build_cicp_profile(cicp)
        )
