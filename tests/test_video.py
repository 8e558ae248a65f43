import tracemalloc
import weakref
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from tests.helpers import run_cli, save_image
from tests.video_helpers import (
    FRAMES,
    PROVENANCE,
    TIMES_MS,
    RedSegmenter,
    compute_mean_error,
    convert_clip,
    decode_clip,
    draw_disc_mask,
    find_tone_onsets_ms,
    read_images,
    write_clip,
)
from wigseg import Predictor, WigsegError
from wigseg.io.provenance import read_provenance
from wigseg.io.video.reader import VideoReader
from wigseg.tracking.tracker import MAX_KEYFRAME_INTERVAL

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:(wigseg|tests)")
each_output = pytest.mark.parametrize("name", ["out.webm", "out.mov", "out.mp4"])


@each_output
@pytest.mark.parametrize(
    ("source_name", "audio_codec", "start_ms"), [("in.mp4", "aac", 0), ("in.mkv", "libopus", 5000)]
)
def test_convert_video_keeps_pixels_timing_and_audio_but_not_location(
    tmp_path, name, source_name, audio_codec, start_ms
):
    source = write_clip(tmp_path / source_name, audio_codec=audio_codec, start_ms=start_ms)
    target = convert_clip(source, tmp_path / name, background="#00f" if name == "out.mp4" else None)
    frames, times_ms = decode_clip(target)
    assert np.subtract(times_ms, times_ms[0]) == pytest.approx(TIMES_MS, abs=1) and abs(times_ms[0]) < 10
    assert find_tone_onsets_ms(target) - times_ms[0] == pytest.approx([300], abs=8)
    for index, frame in enumerate(frames):
        inside = draw_disc_mask(30 + 2 * index, radius=16) > 0
        outside = draw_disc_mask(30 + 2 * index, radius=25) == 0
        assert compute_mean_error(frame[inside][:, :3], FRAMES[index][inside]) < 4
        if name == "out.mp4":
            assert compute_mean_error(frame[outside][:, :3], (0, 0, 255)) < 2
        else:
            assert frame[inside][:, 3].min() > 245 and frame[outside].mean() < 1
    with av.open(source) as before, av.open(target) as after:
        assert "48.85" in str(before.metadata) and "48.85" not in str(after.metadata)
    assert read_provenance(target) == PROVENANCE
    assert len(read_images(target)) == len(TIMES_MS)


@each_output
def test_convert_video_odd_size_mask_spans_full_range(tmp_path, name):
    frames = [frame[:95, :127] for frame in FRAMES]
    source = write_clip(tmp_path / "in.webm", frames, codec="libvpx-vp9", audio_codec=None)
    mask = decode_clip(convert_clip(source, tmp_path / name, "mask"))[0][0][..., 0]
    assert mask.shape == ((96, 128) if name == "out.mp4" else (95, 127))
    assert mask[48, 30] >= 253 and mask[90, 120] <= 1


@pytest.mark.parametrize(
    ("shape", "aspect_ratio", "expected_shape"),
    [((95, 128), 1, (96, 128)), ((96, 127), 1, (96, 128)), ((96, 128), Fraction(4, 3), (96, 172))],
)
def test_convert_video_mp4_has_even_size_and_420_chroma(tmp_path, shape, aspect_ratio, expected_shape):
    source = write_clip(
        tmp_path / "in.mov",
        [frame[: shape[0], : shape[1]] for frame in FRAMES],
        codec="mpeg4",
        configure_stream=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", aspect_ratio),
    )
    with av.open(convert_clip(source, tmp_path / "out.mp4", background="white")) as container:
        frame = next(container.decode(video=0))
    assert (frame.height, frame.width) == expected_shape and frame.format.name == "yuv420p"
    assert frame.to_ndarray(format="rgb24")[-1].min() > 245


def test_convert_video_prores_alpha_spans_full_range(tmp_path):
    with av.open(convert_clip(write_clip(tmp_path / "in.mp4"), tmp_path / "out.mov")) as container:
        frame = next(container.decode(video=0))
    alpha = np.frombuffer(frame.planes[3], np.uint16).reshape(-1, frame.planes[3].line_size // 2)
    assert (frame.format.name, alpha[48, 30], alpha[5, 120]) == ("yuva444p12le", 4095, 0)


def test_convert_video_prores_keeps_noise(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2, (2, 256, 512, 3), np.uint8) * np.uint8([120, 255, 255])
    source = write_clip(
        tmp_path / "in.mov",
        noise,
        [0, 40],
        "png",
        configure_stream=lambda stream: setattr(stream.codec_context, "pix_fmt", "rgb24"),
    )
    frames, _ = decode_clip(convert_clip(source, tmp_path / "out.mov", "overlay"))
    assert compute_mean_error(np.array(frames)[..., :3], noise) < 1.5


def test_convert_video_crop_contains_object_in_every_frame(tmp_path):
    target = convert_clip(write_clip(tmp_path / "in.mp4"), tmp_path / "out.mp4", "mask", crop=4)
    masks = [frame[..., 0] > 127 for frame in decode_clip(target)[0]]
    assert masks[0].shape == pytest.approx((41 + 8, 63 + 8), abs=3) and not np.any(np.mod(masks[0].shape, 2))
    expected_area = np.count_nonzero(draw_disc_mask(30))
    assert [mask.sum() for mask in masks] == pytest.approx([expected_area] * len(TIMES_MS), rel=0.08)


def test_convert_video_canvas_has_one_placement_and_a_shadow(tmp_path):
    source = write_clip(tmp_path / "in.mp4")
    frames, _ = decode_clip(convert_clip(source, tmp_path / "out.mov", size="200x160", shadow="drop"))
    boxes = np.array([cv2.boundingRect(np.uint8(frame[..., 0] > 127)) for frame in frames])
    assert np.shape(frames)[1:] == (160, 200, 4) and np.ptp(boxes[:, 0]) > 50
    assert (boxes[:, 0].min(), (boxes[:, 0] + boxes[:, 2]).max()) == pytest.approx((8, 192), abs=4)
    left, top, width, height = boxes[0]
    assert 10 < frames[0][top + height + 3, left + width // 2, 3] < 200


@pytest.mark.parametrize("options", [{"keep": "largest"}, {"shadow": "original"}, {"keep_metadata": True}])
def test_convert_video_option_for_images_raises(tmp_path, options):
    with pytest.raises(WigsegError, match=f"{next(iter(options))}.* not videos"):
        convert_clip(write_clip(tmp_path / "in.mp4"), tmp_path / "out.mov", **options)


@pytest.mark.parametrize("name", ["out.mov", "out.webp"])
def test_convert_video_interrupt_keeps_previous_result(tmp_path, name):
    class InterruptedSegmenter(RedSegmenter):
        call_count = 0

        def encode_context(self, image):
            self.call_count += 1
            if self.call_count > 2:
                raise KeyboardInterrupt

    source = write_clip(tmp_path / "in.mp4")
    target = convert_clip(source, tmp_path / name)
    previous_content = target.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        convert_clip(source, target, segmenter=InterruptedSegmenter())
    assert target.read_bytes() == previous_content and set(tmp_path.iterdir()) == {source, target}


@pytest.mark.parametrize(
    ("name", "existing_name"),
    [(name, name) for name in ("out.webm", "out.mov", "out.mp4", "out.webp")] + [("%d.png", "3.png")],
)
def test_convert_video_keeps_user_file(tmp_path, name, existing_name):
    (tmp_path / existing_name).write_text("user data")
    with pytest.raises(WigsegError, match="Choose another output"):
        convert_clip(write_clip(tmp_path / "in.mp4"), tmp_path / name, "mask")
    assert (tmp_path / existing_name).read_text() == "user data"


def test_convert_video_memory_is_independent_of_length(tmp_path):
    peaks = []
    for frame_count in (4 * MAX_KEYFRAME_INTERVAL, 20 * MAX_KEYFRAME_INTERVAL):
        source = write_clip(
            tmp_path / f"{frame_count}.mp4", [FRAMES[0]] * frame_count, range(0, 40 * frame_count, 40)
        )
        tracemalloc.start()
        convert_clip(source, source.with_suffix(".mov"), "mask")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize(
    ("name", "background"), [("out.webm", None), ("out.webm", "blue"), ("out.mov", None), ("out.mp4", "blue")]
)
def test_convert_video_large_frames_are_not_buffered(tmp_path, monkeypatch, name, background):
    frames = [frame[:95, :127] for frame in FRAMES]
    source = write_clip(tmp_path / "in.mkv", frames, range(0, 480, 40), "libvpx-vp9")
    expected = decode_clip(convert_clip(source, tmp_path / f"buffered-{name}", background=background))
    live_counts, references, convert_to_image = [], [], VideoReader._convert_to_image

    def record_image(*arguments):
        image = convert_to_image(*arguments)
        references.append(weakref.ref(image.rgb))
        live_counts.append(sum(reference() is not None for reference in references))
        return image

    monkeypatch.setattr(VideoReader, "_convert_to_image", record_image)
    for module in ("jobs.video_conversion", "io.video.writer"):
        monkeypatch.setattr(f"wigseg.{module}.LARGE_FRAME_PIXELS", 0)
    frames, times_ms = decode_clip(target := convert_clip(source, tmp_path / name, background=background))
    assert max(live_counts) <= 6
    assert (read_images(target)[0].alpha is None) == bool(background)
    assert find_tone_onsets_ms(target) - times_ms[0] == pytest.approx([300], abs=8)
    assert times_ms == expected[1] and compute_mean_error(frames, expected[0]) < 1


def run_predict(*arguments):
    return run_cli("predict", *arguments, "--checkpoint", "weights.safetensors")


def test_predict_command_matches_python_api(first_release, capsys):
    Path("clips").mkdir()
    source, predictor = write_clip(Path("clips/a.mp4")), Predictor("weights.safetensors")
    masks = list(predictor.track(image.rgb for image in read_images(source)))
    assert list(predictor.track([np.zeros((40, 1100, 3), np.uint8)] * 2))[1].shape == (40, 1100)
    assert run_predict(source, "-o", "frames") == 0
    assert np.array_equal(
        [Image.open(f"frames/a/{index + 1:06}.png") for index in range(len(TIMES_MS))], masks
    )
    assert run_predict("clips", "-o", "out", "--type", "mov", "--format", "cutout") == 0
    predictor.video(source, "python.mov")
    assert np.array_equal(decode_clip(Path("out/a.mov"))[0], decode_clip(Path("python.mov"))[0])
    capsys.readouterr()
    assert run_predict(source, "-o", "python.mov", "--format", "cutout", "--skip-existing") == 0
    assert "1 skipped" in capsys.readouterr().out

    short = write_clip(Path("b.mp4"), FRAMES[:2], TIMES_MS[:2])
    assert run_predict(short, "-o", "frames/a/%06d.png") == 1 and run_predict(short, "-o", "python.mov") == 1
    assert run_predict(short, "-o", "frames/a/%06d.png", "--overwrite") == 0
    assert sorted(path.name for path in Path("frames/a").iterdir()) == ["000001.png", "000002.png"]

    for arguments, message in (
        ([source, "-o", "x.mp4", "--format", "cutout"], "needs a background"),
        ([source, "-o", "x.png"], "a video's output is"),
        ([source, "-o", "x.avi"], "a video's output is"),
        ([source, "-o", "-"], "a video's output is"),
        ([source, "-o", source], "would replace the input"),
        ([source, "-o", short], "no unchanged result"),
        ([save_image(Path("image.png"), FRAMES[0]), "-o", "x.mp4"], "is not a video"),
    ):
        assert run_predict(*arguments) == 1 and message in capsys.readouterr().err


def test_predict_command_animation_keeps_frames_where_output_allows(first_release, capsys):
    other_frames = [Image.fromarray(frame) for frame in FRAMES[1:3]]
    source = save_image(Path("in/50%done.gif"), FRAMES[0], save_all=True, append_images=other_frames)
    save_image(Path("in/still.gif"), FRAMES[0])
    assert run_predict("in", "-o", "out", "--type", "webp", "--format", "overlay") == 0
    assert [Image.open(f"out/{stem}.webp").n_frames for stem in ("50%done", "still")] == [3, 1]
    assert run_predict("in", "-o", "out", "--type", "webm") == 0
    assert len(decode_clip(Path("out/50%done.webm"))[0]) == 3
    assert run_predict(source, "-o", "frames/%d.png") == 0 and len(list(Path("frames").iterdir())) == 3
    assert "first frame" not in capsys.readouterr().err
    assert run_predict(source, "-o", "out") == 0 and Path("out/50%done.png").exists()
    assert "only its first frame" in capsys.readouterr().err
