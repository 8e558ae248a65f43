"""Copying or transcoding the audio streams of a video into an output container."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
import av.filter

from wigseg.errors import WigsegError
from wigseg.io.video.container import run_filter_graph, translate_read_errors
from wigseg.io.video.reader import VideoReader

_SAMPLE_RATE = 48000
_BIT_RATE_PER_CHANNEL = 80_000
_MAX_DRIFT_SECONDS = 0.03  # The resampler fills a longer gap with silence, and trims a longer overlap.
# The layouts of Opus, by channel count. AAC has them too, and "4.0".
_OPUS_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")


class AudioSettings(NamedTuple):
    encoder: str
    surround_options: dict[str, str]  # For more than two channels.
    copied_codecs: tuple[str, ...]  # Those that players expect in the container. Others are transcoded.
    layouts: tuple[str, ...] | None  # Those that the encoder supports, by channel count. None means any.


# With its default mapping family, FFmpeg's libopus encoder permutes the channels of 5.0 and 6.1.
OPUS_AUDIO = AudioSettings("libopus", {"mapping_family": "1"}, ("opus", "vorbis"), _OPUS_LAYOUTS)
AAC_AUDIO = AudioSettings(
    "aac", {}, ("aac", "mp3", "ac3", "eac3", "alac"), (*_OPUS_LAYOUTS[:4], "4.0", *_OPUS_LAYOUTS[4:])
)
PCM_AUDIO = AudioSettings(
    "pcm_s16le", {}, ("aac", "alac", "pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be"), None
)


def _get_speakers(layout: av.AudioLayout) -> set[str]:
    """The channel names. A side pair counts as the back pair if there is none, as in the resampler."""
    names = {channel.name for channel in layout.channels}
    return names if "BL" in names else {{"SL": "BL", "SR": "BR"}.get(name, name) for name in names}


def _select_layout(source: av.AudioLayout, settings: AudioSettings) -> tuple[av.AudioLayout, bool] | None:
    """The output layout, and whether channels map to it by index instead of by speaker. None if none fits."""
    if settings.layouts is None:
        return source, False
    layouts = [av.AudioLayout(name) for name in settings.layouts]
    matches = [(layout, False) for layout in layouts if _get_speakers(source) <= _get_speakers(layout)]
    matches += [(layout, True) for layout in layouts if layout.nb_channels == source.nb_channels]
    return matches[0] if matches else None


class _StreamCopier:
    """Passes packets through, and repairs timestamps that a muxer would reject."""

    def __init__(self, stream: Any, output: Any, drops_overlaps: bool) -> None:
        self.output_stream = output.add_stream_from_template(stream, opaque=True)
        self._drops_overlaps = drops_overlaps
        self._previous: tuple[int, int] | None = None  # The last packet's timestamp and duration.

    def convert_packet(self, packet: av.Packet) -> Iterator[av.Packet]:
        if not packet.size:  # The demuxer's end-of-stream marker.
            return
        timestamp = packet.pts
        if self._previous:
            previous_timestamp, previous_duration = self._previous
            expected = previous_timestamp + max(previous_duration, 1)
            if (
                self._drops_overlaps
                and timestamp is not None
                and timestamp < expected - previous_duration / 2
            ):
                return  # The previous recording's audio is longer than its video.
            if timestamp is None or timestamp <= previous_timestamp:
                timestamp = expected
        packet.pts = packet.dts = timestamp = timestamp or 0
        self._previous, packet.stream = (timestamp, packet.duration or 0), self.output_stream
        yield packet


class _StreamTranscoder:
    def __init__(
        self, output: Any, settings: AudioSettings, layout: av.AudioLayout, maps_by_index: bool
    ) -> None:
        options = settings.surround_options if layout.nb_channels > 2 else {}
        self.output_stream = output.add_stream(settings.encoder, _SAMPLE_RATE, options, layout=layout.name)
        self.output_stream.codec_context.bit_rate = _BIT_RATE_PER_CHANNEL * layout.nb_channels
        self._layout, self._maps_by_index = layout, maps_by_index
        self._graph: av.filter.Graph | None = None
        self._input_format: tuple[str, str, int] | None = None
        self._next_sample: int | None = None

    def convert_packet(self, packet: av.Packet[Any]) -> Iterator[av.Packet]:
        for frame in packet.decode():
            input_format = frame.format.name, frame.layout.name, frame.sample_rate
            if input_format != self._input_format:  # Broadcasts and concatenated files change it.
                yield from self._encode_frame(None)
                self._graph, self._input_format = self._build_graph(frame), input_format
            yield from self._encode_frame(frame)
        if not packet.size:
            yield from self._encode_frame(None)
            yield from self.output_stream.encode()

    def _build_graph(self, frame: av.AudioFrame) -> av.filter.Graph:
        graph, layout = av.filter.Graph(), self._layout.name
        nodes = [graph.add_abuffer(frame)]
        if self._maps_by_index and frame.layout.nb_channels == self._layout.nb_channels:
            indices = "|".join(map(str, range(self._layout.nb_channels)))
            nodes.append(graph.add("channelmap", map=indices, channel_layout=layout))
        resampling = f"{_SAMPLE_RATE}:async=1:min_hard_comp={_MAX_DRIFT_SECONDS}"
        if self._next_sample is not None:  # In samples of the input.
            resampling += f":first_pts={self._next_sample * frame.sample_rate // _SAMPLE_RATE}"
        nodes.append(graph.add("aresample", resampling))
        nodes.append(graph.add("aformat", sample_fmts="fltp", channel_layouts=layout))
        graph.link_nodes(*nodes, graph.add("abuffersink")).configure()
        return graph

    def _encode_frame(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        """None flushes the graph."""
        if self._graph is None:
            return
        for resampled in run_filter_graph(self._graph, frame):
            if self._next_sample is not None:
                resampled.pts = self._next_sample
            self._next_sample = (resampled.pts or 0) + resampled.samples
            yield from self.output_stream.encode(resampled)


class AudioMuxer:
    """Adds every audio stream of `container`, which is the opened `source`, to `output`."""

    def __init__(self, source: VideoReader, container: Any, output: Any, settings: AudioSettings) -> None:
        self._source, self._output = source, output
        # An iPhone's spatial audio stream has no decoder, and comes with a stereo stream.
        streams = [stream for stream in container.streams.audio if stream.codec_context]
        if container.streams.audio and not streams:
            raise WigsegError(f"{source.path}: has no decodable audio stream")
        self._converters = {stream.index: self._add_stream(stream, settings) for stream in streams}
        self._packets = self._convert_packets(container, streams) if streams else iter(())

    def mux_until(self, seconds: Fraction | None) -> None:
        """None means the end. The muxer would buffer any audio that is ahead of the video."""
        for packet in self._packets:
            is_ahead = seconds is not None and (packet.pts or 0) * packet.time_base > seconds
            self._output.mux(packet)
            if is_ahead:
                return

    def _add_stream(self, stream: Any, settings: AudioSettings) -> _StreamCopier | _StreamTranscoder:
        decoder = stream.codec_context
        converter: _StreamCopier | _StreamTranscoder
        if decoder.codec.canonical_name in settings.copied_codecs:
            converter = _StreamCopier(stream, self._output, self._source.timeline.allows_discontinuities)
        elif selected := _select_layout(decoder.layout, settings):
            converter = _StreamTranscoder(self._output, settings, *selected)
        else:
            raise WigsegError(
                f"{self._source.path}: an audio stream has {decoder.layout.nb_channels} channels, and "
                f"{self._output.format.name} takes 1 to 8. Use MOV."
            )
        if stream.language:
            converter.output_stream.metadata["language"] = stream.language
        return converter

    def _convert_packets(self, container: Any, streams: list[Any]) -> Iterator[av.Packet]:
        with translate_read_errors(self._source.path):
            for packet in self._source.timeline.shift_packets(container.demux(streams)):
                yield from self._converters[packet.stream_index].convert_packet(packet)
