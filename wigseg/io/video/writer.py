"""Encoding frames as WebM, ProRes, MP4 or animated WebP, with the timestamps and audio of their source."""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from wigseg.errors import WigsegError
from wigseg.io.color import BT709, Cicp
from wigseg.io.video.audio import AAC_AUDIO, OPUS_AUDIO, PCM_AUDIO, AudioMuxer, AudioSettings
from wigseg.io.video.container import open_container
from wigseg.io.video.reader import VideoReader
from wigseg.io.video.source import LARGE_FRAME_PIXELS, FrameTiming, VideoSource
from wigseg.io.video.spool import attach_alpha, spool_frames

type TimedPixels = tuple[np.ndarray, FrameTiming]  # uint8 gray (H, W), RGB (H, W, 3) or RGBA (H, W, 4).

_QP_TO_LAMBDA = 118  # FFmpeg's unit for `global_quality`.


class _OutputSettings(NamedTuple):
    encoder: str
    options: dict[str, str]
    large_frame_options: dict[str, str]  # They limit how many frames the encoder buffers.
    opaque_pixel_format: str
    alpha_pixel_format: str | None
    needs_even_size: bool
    audio: AudioSettings


_OUTPUT_SETTINGS = {
    "webm": _OutputSettings(
        encoder="libvpx-vp9",
        options={"crf": "18", "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"},
        # A fixed interval aligns the keyframes of color and alpha.
        large_frame_options={"lag-in-frames": "0", "g": "128", "keyint_min": "128"},
        opaque_pixel_format="yuv420p",
        alpha_pixel_format="yuva420p",
        needs_even_size=False,
        audio=OPUS_AUDIO,
    ),
    "mov": _OutputSettings(
        # ProRes 4444. prores_aw cannot write opaque alpha. A fixed quantizer skips the slow rate search.
        encoder="prores_ks",
        options={"profile": "4", "vendor": "apl0", "global_quality": str(2 * _QP_TO_LAMBDA)},
        large_frame_options={},
        opaque_pixel_format="yuv444p10le",
        alpha_pixel_format="yuva444p10le",
        needs_even_size=False,
        audio=PCM_AUDIO,
    ),
    "mp4": _OutputSettings(
        encoder="libx264",
        options={"crf": "17", "preset": "veryfast", "bf": "0"},  # B-frames break variable frame durations.
        large_frame_options={"tune": "zerolatency"},
        opaque_pixel_format="yuv420p",
        alpha_pixel_format=None,
        needs_even_size=True,
        audio=AAC_AUDIO,
    ),
}


def _create_frame(pixels: np.ndarray) -> av.VideoFrame:
    pixel_format = {1: "gray", 3: "rgb24", 4: "rgba"}[np.atleast_3d(pixels).shape[2]]
    return av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), pixel_format)


def _pad_to_even_size(pixels: np.ndarray) -> np.ndarray:
    """Replicate the last row and column, so that no pixel moves or is resampled."""
    bottom, right = (length % 2 for length in pixels.shape[:2])
    return (
        cv2.copyMakeBorder(pixels, 0, bottom, 0, right, cv2.BORDER_REPLICATE) if bottom or right else pixels
    )


def _convert_frames(
    frames: Iterable[TimedPixels], pixel_format: str, needs_even_size: bool
) -> Iterator[tuple[av.VideoFrame, FrameTiming]]:
    reformatter = VideoReformatter()
    for pixels, timing in frames:
        frame = reformatter.reformat(
            _create_frame(_pad_to_even_size(pixels) if needs_even_size else pixels),
            format=pixel_format,
            dst_colorspace=Colorspace.ITU709,
            src_color_range=ColorRange.JPEG,
            dst_color_range=ColorRange.MPEG,
            interpolation=Interpolation.BILINEAR | Interpolation.ACCURATE_RND,
        )
        yield frame, timing


def _configure_encoder(
    encoder: Any, source: VideoSource, settings: _OutputSettings, shape: tuple[int, ...], pixel_format: str
) -> Any:
    """Returns `encoder`. `shape` is that of the frames' arrays."""
    is_large = prod(shape[:2]) > LARGE_FRAME_PIXELS
    encoder.options = settings.options | (settings.large_frame_options if is_large else {})
    encoder.height, encoder.width = (length + length % 2 * settings.needs_even_size for length in shape[:2])
    encoder.pix_fmt, encoder.time_base, encoder.framerate = pixel_format, source.time_base, source.frame_rate
    encoder.thread_type = "SLICE" if is_large else "AUTO"  # Each frame thread has its own frame buffers.
    encoder.colorspace, encoder.color_range = BT709, ColorRange.MPEG
    # A gray frame holds mask values, to which the source's color tags do not apply.
    encoder.color_primaries, encoder.color_trc = Cicp(BT709, BT709) if len(shape) == 2 else source.cicp
    return encoder


@contextmanager
def _translate_write_errors(file_type: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, OSError | MemoryError):
            raise
        raise WigsegError(
            f"FFmpeg cannot write the video as {file_type} ({error.strerror}). Use another file type."
        ) from error


@contextmanager
def _open_output(file: BinaryIO, file_type: str) -> Iterator[Any]:
    # By name, because `faststart` opens the file a second time.
    output = av.open(
        f"file:{file.name}", "w", file_type, {} if file_type == "webm" else {"movflags": "+faststart"}
    )
    try:
        with _translate_write_errors(file_type):
            yield output
            output.close()
    finally:
        with suppress(av.FFmpegError):  # Closing an incomplete file must not hide the original error.
            output.close()


def write_video(
    file: BinaryIO,
    file_type: str,
    frames: Iterable[TimedPixels],
    source: VideoSource,
    has_alpha: bool,
    release_memory: Callable[[], None],
) -> None:
    """Write 'webm', 'mov' or 'mp4'. No metadata of `source`, such as its location, is copied.

    Args:
        release_memory: Called between the stages of a large WebM file.
    """
    settings, frames = _OUTPUT_SETTINGS[file_type], iter(frames)
    first = next(frames)
    shape, frames = first[0].shape, chain(iter([first]), frames)
    del first  # `chain` frees it once it is consumed.
    pixel_format = (has_alpha and settings.alpha_pixel_format) or settings.opaque_pixel_format
    converted = _convert_frames(frames, pixel_format, settings.needs_even_size)
    configure_encoder = partial(_configure_encoder, source=source, settings=settings, shape=shape)
    items: Iterator[tuple[av.VideoFrame, FrameTiming, bytes | None]]
    if is_spooled := file_type == "webm" and prod(shape[:2]) > LARGE_FRAME_PIXELS:
        pixel_format = settings.opaque_pixel_format
        items = spool_frames(
            converted,
            Path(file.name).parent,  # The system's temporary directory can be in memory.
            release_memory,
            lambda: configure_encoder(
                av.CodecContext.create(settings.encoder, "w"), pixel_format=pixel_format
            ),
        )
    else:
        items = ((frame, timing, None) for frame, timing in converted)

    with _open_output(file, file_type) as output, ExitStack() as stack:
        stream = output.add_stream(settings.encoder, source.frame_rate)
        stream.time_base = source.time_base
        if is_spooled and has_alpha:
            stream.metadata["alpha_mode"] = "1"
        encoder, audio = configure_encoder(stream.codec_context, pixel_format=pixel_format), None
        if isinstance(source, VideoReader):
            audio = AudioMuxer(
                source, stack.enter_context(open_container(source.path)), output, settings.audio
            )
        pending: dict[int | None, tuple[int, bytes | None]] = {}  # The duration and alpha, by timestamp.

        def mux_packets(packets: Iterable[av.Packet]) -> None:
            for packet in packets:
                packet.duration, encoded_alpha = pending.pop(packet.pts, (0, None))
                if encoded_alpha:
                    attach_alpha(packet, encoded_alpha)
                output.mux(packet)

        for frame, timing, encoded_alpha in items:
            # ProRes stores the color tags in every frame header, and decoders prefer those.
            frame.color_primaries, frame.color_trc = encoder.color_primaries, encoder.color_trc
            frame.pts, frame.duration, frame.time_base = *timing, source.time_base
            pending[timing.start] = timing.duration, encoded_alpha
            mux_packets(stream.encode(frame))
            del frame  # Before the next one is allocated.
            if audio:
                audio.mux_until(timing.start * source.time_base)
        mux_packets(stream.encode())
        if audio:
            audio.mux_until(None)


def _set_webp_playback(content: bytearray, loop_count: int, total_duration_ms: int) -> None:
    """Set the loop count and the last frame's duration, which FFmpeg's encoder does not pass to libwebp.

    If all frames are equal, `content` is a still image, which has neither field.
    """
    chunk_offset, duration_fields = 12, []
    while chunk_offset < len(content):
        chunk_type, size = struct.unpack_from("<4sI", content, chunk_offset)
        if chunk_type == b"ANIM":
            struct.pack_into("<H", content, chunk_offset + 12, min(loop_count, 2**16 - 1))
        elif chunk_type == b"ANMF":
            duration_fields.append(slice(chunk_offset + 20, chunk_offset + 23))
        chunk_offset += 8 + size + size % 2
    if duration_fields:
        elapsed_ms = sum(int.from_bytes(content[field], "little") for field in duration_fields[:-1])
        content[duration_fields[-1]] = min(max(total_duration_ms - elapsed_ms, 1), 2**24 - 1).to_bytes(
            3, "little"
        )


def write_animated_webp(
    file: BinaryIO, frames: Iterable[TimedPixels], source: VideoSource, quality: int
) -> None:
    """Write sRGB or gray frames. Alpha is lossless, and so is everything for gray frames or `quality` 100."""
    encoder: Any = av.CodecContext.create("libwebp_anim", "w")
    first_start = 0
    with _translate_write_errors("webp"):
        for pixels, timing in frames:
            if not encoder.is_open:
                encoder.height, encoder.width = pixels.shape[:2]
                encoder.pix_fmt, encoder.time_base, encoder.compression_level = "bgra", source.time_base, 1
                is_lossless = quality == 100 or pixels.ndim == 2
                encoder.options = {"lossless": str(int(is_lossless)), "quality": str(quality)}
                first_start = timing.start
            frame = _create_frame(pixels).reformat(format="bgra")
            frame.pts, frame.time_base = timing.start - first_start, source.time_base
            encoder.encode(frame)
        (packet,) = encoder.encode()  # The complete file.
    content, duration = bytearray(packet), timing.start + timing.duration - first_start
    _set_webp_playback(content, source.loop_count, round(1000 * duration * source.time_base))
    file.write(content)
