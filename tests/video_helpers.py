"""Synthetic clips of a red disc, and fake models that segment by color."""

from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import numpy as np

from wigseg.io.images import read_image
from wigseg.io.provenance import Provenance
from wigseg.io.video.reader import VideoReader
from wigseg.jobs.video_conversion import convert_video
from wigseg.rendering.options import RenderOptions
from wigseg.runtime.matting import run_matting_network
from wigseg.tracking.keyframe_segmenter import KeyframeSegmenter

PROVENANCE = Provenance("a1", "cutout")
TIMES_MS = [0, 40, 80, 100, 200, 240, 333, 400, 440, 600, 640, 680]
CONSTANT_TIMES_MS = range(0, 480, 40)


def create_texture(seed):
    return cv2.resize(np.random.default_rng(seed).integers(0, 90, (12, 16, 3), np.uint8), (128, 96))


def draw_disc_mask(x, y=48, radius=20):
    return cv2.circle(np.zeros((96, 128), np.uint8), (x, y), radius, 255, -1)


def draw_frame(x, background_seed=0):
    """A red, textured disc on a dark background."""
    disc_texture = np.roll(create_texture(99), x, axis=1) + np.uint8([160, 0, 0])
    return np.where(draw_disc_mask(x)[..., None], disc_texture, create_texture(background_seed))


FRAMES = [draw_frame(30 + 2 * index) for index in range(len(TIMES_MS))]


def segment_red(image):
    return (read_image(image).rgb[..., 0] > 125) * np.uint8(255)


class RedSegmenter:
    """An `ImageSegmenter` stub for which every red pixel is salient."""

    def encode_context(self, image):
        return "context"

    def __call__(self, image, context=None, **settings):
        return segment_red(image)

    def refine_mask(self, image, mask, context):
        return segment_red(image) * (mask > 0)

    def refine_boundary(self, image, mask, context):
        return segment_red(image)


def convert_clip(source, target, *arguments, segmenter=None, **options):
    track_frames = KeyframeSegmenter(SimpleNamespace(segmenter=segmenter or RedSegmenter())).track_frames
    convert_video(
        source, target, track_frames, run_matting_network, RenderOptions(*arguments, **options), PROVENANCE
    )
    return target


def compute_iou(first, second):
    return ((first > 127) & (second > 127)).sum() / ((first > 127) | (second > 127)).sum()


def compute_mean_error(first, second):
    return np.abs(np.subtract(first, second, dtype=float)).mean()


def get_tone_frequency(channel_index):
    """Channel 3 is the LFE of 5.1, which codecs low-pass."""
    return 60 if channel_index == 3 else 440 + 200 * channel_index


def write_clip(
    path,
    frames=FRAMES,
    times_ms=TIMES_MS,
    codec="libx264",
    audio_codec="aac",
    layout="mono",
    start_ms=0,
    configure_stream=None,
    pixel_format="rgb24",
    **options,
):
    """Each audio channel is a tone of its own frequency that starts at 300 ms."""
    with av.open(path, "w", options=options) as output:
        output.metadata["location"] = "+48.8577+002.2950/"
        stream = output.add_stream(codec, 25, {"crf": "8"} if codec.startswith("lib") else {})
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        stream.time_base = encoder.time_base = Fraction(1, 1000)
        encoder.bit_rate, encoder.max_b_frames = 2_000_000, 0
        if configure_stream:
            configure_stream(stream)
        packets = []
        if audio_codec:
            audio_stream = output.add_stream(audio_codec, 48000, layout=layout)
            seconds = np.arange(48 * (times_ms[-1] + 40))[:, None] / 48000
            frequencies = [get_tone_frequency(index) for index in range(av.AudioLayout(layout).nb_channels)]
            tones = (np.sin(2 * np.pi * seconds * frequencies) * (seconds >= 0.3) / 2).astype(np.float32)
            samples = av.AudioFrame.from_ndarray(tones.reshape(1, -1), "flt", layout)
            samples.sample_rate, samples.pts, samples.time_base = 48000, 48 * start_ms, Fraction(1, 48000)
            packets += audio_stream.encode(samples) + audio_stream.encode()
        for pixels, time_ms in zip(frames, times_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format)
            frame.pts, frame.time_base = start_ms + time_ms, Fraction(1, 1000)
            frame.color_primaries, frame.color_trc = encoder.color_primaries, encoder.color_trc
            packets += stream.encode(frame)
        output.mux(packets + stream.encode())
    return path


def concatenate_files(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def decode_clip(path):
    """The RGBA frames and their times in milliseconds, decoded without wigseg."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        decoder = (
            av.CodecContext.create("libvpx-vp9", "r") if path.suffix == ".webm" else stream.codec_context
        )
        frames = [frame for packet in container.demux(stream) for frame in decoder.decode(packet)]
        times_ms = [float(1000 * frame.pts * stream.time_base) for frame in frames]
        return [frame.to_ndarray(format="rgba") for frame in frames], times_ms


def decode_audio(path):
    """Samples (channel count, n) played back to back, and the time of the first in milliseconds."""
    with av.open(path) as container:
        frames, resampler = list(container.decode(audio=0)), av.AudioResampler("flt")
        samples = np.hstack([result.to_ndarray() for frame in frames for result in resampler.resample(frame)])
        return samples.reshape(-1, frames[0].layout.nb_channels).T, 1000 * frames[0].time


def find_tone_onsets_ms(path):
    samples, start_ms = decode_audio(path)
    loud_times_ms = start_ms + np.flatnonzero(np.abs(samples[0]) > 0.2) / 48
    return loud_times_ms[np.diff(loud_times_ms, prepend=-np.inf) > 100]


def read_images(path):
    return [image for image, _ in VideoReader(path).read_frames()]
