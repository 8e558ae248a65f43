import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image, ImageSequence

from tests.video_helpers import (
    CONSTANT_TIMES_MS,
    FRAMES,
    compute_iou,
    compute_mean_error,
    concatenate_files,
    convert_clip,
    decode_clip,
    draw_disc_mask,
    draw_frame,
    read_images,
    write_clip,
)
from wigseg import WigsegError
from wigseg.io.video.animation import AnimationReader
from wigseg.io.video.reader import VideoReader

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:(wigseg|tests)")


def set_aspect_ratio(ratio):
    return lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", ratio)


@pytest.mark.parametrize(
    ("degrees", "is_mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)]
)
def test_video_reader_applies_display_matrix(tmp_path, degrees, is_mirrored):
    source = write_clip(
        tmp_path / "in.mp4",
        [np.rot90(frame[:, ::-1] if is_mirrored else frame, -degrees // 90) for frame in FRAMES],
        configure_stream=lambda stream: stream.set_display_rotation(degrees, is_mirrored),
    )
    assert compute_mean_error(read_images(source)[0].rgb, FRAMES[0]) < 4
    assert VideoReader(source).shape == (96, 128)


@pytest.mark.parametrize("name", ["in.mp4", "in.ts"])
def test_video_reader_resamples_to_square_pixels(tmp_path, name):
    source = write_clip(tmp_path / name, configure_stream=set_aspect_ratio(Fraction(4, 3)))
    assert read_images(source)[0].rgb.shape == (96, 171, 3)


@pytest.mark.parametrize("name", ["cutout.webm", "cutout.mov"])
def test_video_reader_reads_alpha(tmp_path, name):
    source = convert_clip(write_clip(tmp_path / "in.mp4"), tmp_path / name)
    assert compute_iou(read_images(source)[0].alpha, draw_disc_mask(30)) > 0.9


@pytest.mark.parametrize(
    ("second_frame", "aspect_ratio", "expected_diameter"),
    [
        (np.rot90(draw_frame(64)), 1, 41 * 96 / 128),
        (draw_frame(64)[::2, ::2], 1, 41),
        (cv2.resize(np.pad(draw_frame(64), ((0, 0), (64, 64), (0, 0))), (128, 96)), 2, 41 / 2),
    ],
)
@pytest.mark.parametrize("crop", [None, 200])
def test_convert_video_format_change_keeps_proportions(
    tmp_path, second_frame, aspect_ratio, expected_diameter, crop
):
    source = concatenate_files(
        tmp_path / "in.ts",
        write_clip(tmp_path / "first.ts", times_ms=CONSTANT_TIMES_MS, audio_codec=None),
        write_clip(
            tmp_path / "second.ts",
            [second_frame] * 12,
            CONSTANT_TIMES_MS,
            audio_codec=None,
            start_ms=480,
            configure_stream=set_aspect_ratio(aspect_ratio),
        ),
    )
    masks, _ = decode_clip(convert_clip(source, tmp_path / "out.mov", "mask", crop=crop))
    assert np.shape(masks) == (24, 96, 128, 4)
    boxes = np.array([cv2.boundingRect(np.uint8(mask[..., 0] > 127)) for mask in masks])
    assert boxes[:12, 2:] == pytest.approx(41, abs=3)
    assert boxes[12:, 2:] == pytest.approx(expected_diameter, abs=3)
    assert boxes[12:, :2] + boxes[12:, 2:] / 2 - (64, 48) == pytest.approx(0, abs=2)


@pytest.mark.parametrize(("field_order", "first_row"), [("tff", 0), ("bff", 1)])
def test_video_reader_deinterlaces_to_first_field(tmp_path, field_order, first_row):
    expected = [draw_frame(20 + 16 * index) for index in range(6)]
    frames = [draw_frame(28 + 16 * index) for index in range(6)]
    for frame, first_field in zip(frames, expected, strict=True):
        frame[first_row::2] = first_field[first_row::2]
    source = tmp_path / "in.mts"
    with av.open(source, "w") as output:
        stream = output.add_stream("libx264", 25, {"crf": "8", "flags": "+ildct"}, width=128, height=96)
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add("buffer", "video_size=128x96:pix_fmt=rgb24:time_base=1/25"),
            graph.add("setfield", field_order),
            graph.add("scale", "interl=1"),
            graph.add("format", "yuv420p"),
            graph.add("buffersink"),
        ).configure()
        for pixels in frames:
            graph.vpush(av.VideoFrame.from_ndarray(pixels, "rgb24"))
            output.mux(stream.encode(graph.vpull()))
        output.mux(stream.encode())
    images, timings = zip(*VideoReader(source).read_frames(), strict=True)
    assert [timing.start for timing in timings] == list(range(0, 6 * 3600, 3600))
    for image, combed, first_field in zip(images, frames, expected, strict=True):
        assert (
            compute_iou(image.rgb[..., 0], first_field[..., 0])
            > 0.9
            > compute_iou(combed[..., 0], first_field[..., 0])
        )


def test_video_reader_applies_clean_aperture(tmp_path):
    source = write_clip(tmp_path / "in.mov", audio_codec=None)
    content = bytearray(source.read_bytes())
    # Width, height and the center's offset, each as a fraction.
    box = struct.pack(">I4s8i", 40, b"clap", 100, 1, 70, 1, -9, 1, 2, 1)
    moov_index = content.rindex(b"moov")
    insert_index = content.index(b"avcC", moov_index) - 4
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        size_index = content.index(parent, moov_index) - 4
        struct.pack_into(
            ">I", content, size_index, struct.unpack_from(">I", content, size_index)[0] + len(box)
        )
    source.write_bytes(content[:insert_index] + box + content[insert_index:])
    assert compute_mean_error(read_images(source)[0].rgb, FRAMES[0][15:85, 5:105]) < 4


@pytest.mark.parametrize("name", ["in.mp4", "in.mov", "in.mkv", "in.avi"])
@pytest.mark.parametrize("kept_fraction", [0, 0.4, 0.8])
def test_convert_video_truncated_input_leaves_no_file(tmp_path, name, kept_fraction):
    noise = np.random.default_rng(0).integers(0, 256, (30, 64, 64, 3), np.uint8)
    options = {"movflags": "faststart"} if name == "in.mp4" else {}
    source = write_clip(tmp_path / name, noise, range(0, 1200, 40), audio_codec=None, **options)
    assert len(read_images(source)) == 30
    source.write_bytes(source.read_bytes()[: int(kept_fraction * source.stat().st_size)])
    with pytest.raises(WigsegError, match=f"{name}: .*truncated"):
        convert_clip(source, tmp_path / "out.webm", "mask")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("seed", range(6))
def test_video_reader_rejects_transport_stream_with_lost_packets(tmp_path, seed):
    random = np.random.default_rng(seed)
    noise = random.integers(0, 256, (30, 64, 64, 3), np.uint8)
    source = write_clip(tmp_path / "in.ts", noise, range(0, 1200, 40), audio_codec=None)
    content = source.read_bytes()
    offset = 188 * int(random.uniform(0.2, 0.8) * len(content) / 188)
    source.write_bytes(content[:offset] + content[offset + 5 * 188 :])
    with pytest.raises(WigsegError, match="corrupt"):
        read_images(source)


def test_video_reader_rejects_playlist(tmp_path):
    write_clip(tmp_path / "other.mp4")
    (tmp_path / "in.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(WigsegError, match="not a video"):
        VideoReader(tmp_path / "in.mp4")


def test_video_reader_rejects_oversized_frame_before_decoding(tmp_path, monkeypatch):
    source = write_clip(
        tmp_path / "in.mov",
        [np.zeros((4400, 8192), np.uint8)],
        [0],
        "png",
        None,
        pixel_format="gray",
        configure_stream=lambda stream: setattr(stream.codec_context, "pix_fmt", "gray"),
    )
    monkeypatch.delattr(VideoReader, "_decode_frames")
    with pytest.raises(WigsegError, match="8192×4400 exceeds the limit of 8192×4352"):
        VideoReader(source)


def write_animation(path, frames=FRAMES[:6], **options):
    first, *remaining = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=remaining, **options)
    return path


@pytest.mark.parametrize("source_name", ["in.gif", "in.png", "in.webp", "in.avif"])
@pytest.mark.parametrize("target_name", ["out.webp", "out.webm"])
def test_convert_video_animation_keeps_frames_and_durations(tmp_path, source_name, target_name):
    durations = [80, 40, 200, 60, 80, 300]
    source = write_animation(tmp_path / source_name, duration=durations)
    target = convert_clip(source, tmp_path / target_name)
    if target_name == "out.webm":
        frames, times_ms = decode_clip(target)
        assert times_ms == list(np.cumsum([0, *durations[:-1]]))
    else:
        with Image.open(target) as image:
            decoded = [(np.array(frame), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]
        frames, output_durations = zip(*decoded, strict=True)
        assert list(output_durations) == durations
    for index, frame in enumerate(frames):
        assert compute_iou(frame[..., 3], draw_disc_mask(30 + 2 * index)) > 0.9
        assert compute_mean_error(frame[40:56, 30:46, :3], FRAMES[index][40:56, 30:46]) < 6


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [("in.gif", {}, 1), ("in.gif", {"loop": 0}, 0), ("in.gif", {"loop": 2}, 3), ("in.webp", {"loop": 2}, 2)],
)
def test_convert_video_animation_keeps_loop_count(tmp_path, name, options, expected):
    with Image.open(
        convert_clip(write_animation(tmp_path / name, **options), tmp_path / "out.webp")
    ) as image:
        assert image.info["loop"] == expected


def test_convert_video_equal_frames_give_valid_webp(tmp_path):
    source = write_animation(tmp_path / "in.gif", [draw_frame(30, seed) // 4 for seed in range(3)], loop=2)
    with Image.open(convert_clip(source, tmp_path / "out.webp", "mask")) as image:
        assert not np.any(image.convert("L"))


def test_animation_reader_zero_duration_becomes_100_ms(tmp_path):
    reader = AnimationReader(write_animation(tmp_path / "in.gif", duration=0))
    assert [timing for _, timing in reader.read_frames()] == [(100 * index, 100) for index in range(6)]


def test_convert_video_truncated_animation_leaves_no_file(tmp_path):
    source = write_animation(tmp_path / "in.gif")
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    with pytest.raises(WigsegError, match=r"in\.gif: cannot be read"):
        convert_clip(source, tmp_path / "out.webp")
    assert list(tmp_path.iterdir()) == [source]


def test_convert_video_16_bit_animation_gives_8_bit_frames(tmp_path):
    source = write_animation(tmp_path / "in.png", [frame[..., 0] * np.uint16(257) for frame in FRAMES[:2]])
    frames, _ = decode_clip(convert_clip(source, tmp_path / "out.mov"))
    assert compute_mean_error(frames[0][40:56, 22:38, 0], FRAMES[0][40:56, 22:38, 0]) < 2
