import av
import numpy as np
import pytest

from tests.video_helpers import (
    CONSTANT_TIMES_MS,
    concatenate_files,
    convert_clip,
    decode_audio,
    decode_clip,
    find_tone_onsets_ms,
    get_tone_frequency,
    write_clip,
)
from wigseg import WigsegError

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:(wigseg|tests)")
each_output = pytest.mark.parametrize("name", ["out.webm", "out.mov", "out.mp4"])


@each_output
@pytest.mark.parametrize(
    "layout", ["stereo", "3.0", "quad", "4.0", "5.0(side)", "5.1", "6.1", "7.1", "4 channels"]
)
def test_convert_video_keeps_each_audio_channel(tmp_path, name, layout):
    source = write_clip(
        tmp_path / ("in.mkv" if layout == "4 channels" else "in.mov"), audio_codec="pcm_s16le", layout=layout
    )
    samples, _ = decode_audio(convert_clip(source, tmp_path / name, "mask"))
    amplitudes = np.abs(np.fft.rfft(samples[:, 19200:28800])) / 4800  # The bins are 5 Hz apart.
    expected = [get_tone_frequency(index) for index in range(av.AudioLayout(layout).nb_channels)]
    if (layout, name) == ("6.1", "out.mp4"):  # AAC orders the back center channel last.
        expected.append(expected.pop(4))
    # Opus has no 4.0, so its channels keep their speakers within 6.1.
    assert len(samples) == (7 if (layout, name) == ("4.0", "out.webm") else len(expected))
    assert list(5 * np.nonzero(amplitudes > 0.1)[1]) == expected


def test_convert_video_too_many_channels_names_working_type(tmp_path):
    source = write_clip(tmp_path / "in.mkv", audio_codec="pcm_s24le", layout="10 channels")
    with pytest.raises(WigsegError, match=r"10 channels.*Use MOV"):
        convert_clip(source, tmp_path / "out.mp4", "mask")
    assert len(decode_audio(convert_clip(source, tmp_path / "out.mov", "mask"))[0]) == 10


@each_output
@pytest.mark.parametrize("audio_codec", ["aac", "libopus"])
@pytest.mark.parametrize("repeat_count", [1, 3])
def test_convert_video_repeated_audio_timestamp_keeps_sync(tmp_path, name, audio_codec, repeat_count):
    valid, source = write_clip(tmp_path / "valid.mkv", audio_codec=audio_codec), tmp_path / "in.mkv"
    with av.open(valid) as container, av.open(source, "w") as output:
        streams = [output.add_stream_from_template(stream, opaque=True) for stream in container.streams]
        packets = [packet for packet in container.demux() if packet.size]
        audio_packets = [packet for packet in packets if packet.stream.type == "audio"]
        for packet in audio_packets[5 : 5 + repeat_count]:
            packet.pts = packet.dts = audio_packets[4].pts
        for packet in packets:
            packet.stream = streams[packet.stream_index]
            output.mux(packet)
    expected = convert_clip(valid, tmp_path / f"valid-{name}", "mask")
    target = convert_clip(source, tmp_path / name, "mask")
    assert decode_audio(target)[0].shape[1] == pytest.approx(decode_audio(expected)[0].shape[1], abs=96)
    assert find_tone_onsets_ms(target) == pytest.approx(find_tone_onsets_ms(expected), abs=2)


@each_output
@pytest.mark.parametrize("starts_ms", [(1000, 1000, 1000), (9000, 2000, 500_000), (1000, 1480, 1960)])
def test_convert_video_concatenated_recordings_play_in_sequence(tmp_path, name, starts_ms):
    parts = [
        write_clip(
            tmp_path / f"{index}.mts",
            times_ms=CONSTANT_TIMES_MS,
            audio_codec="ac3",
            layout="stereo",
            start_ms=start_ms,
        )
        for index, start_ms in enumerate(starts_ms)
    ]
    target = convert_clip(concatenate_files(tmp_path / "in.mts", *parts), tmp_path / name, "mask")
    _, times_ms = decode_clip(target)
    assert np.subtract(times_ms, times_ms[0]) == pytest.approx(range(0, 1440, 40), abs=1)
    # Within one AC-3 packet.
    assert find_tone_onsets_ms(target) - times_ms[0] == pytest.approx([300, 780, 1260], abs=32)


def test_convert_video_audio_layout_change_keeps_sync(tmp_path):
    parts = [
        write_clip(
            tmp_path / f"{layout}.ts",
            times_ms=CONSTANT_TIMES_MS,
            audio_codec="ac3",
            layout=layout,
            start_ms=1000,
        )
        for layout in ("stereo", "5.1")
    ]
    target = convert_clip(concatenate_files(tmp_path / "in.ts", *parts), tmp_path / "out.mov", "mask")
    assert find_tone_onsets_ms(target) - decode_clip(target)[1][0] == pytest.approx([300, 780], abs=32)


def test_convert_video_long_still_frame_keeps_its_duration(tmp_path):
    times_ms = [*CONSTANT_TIMES_MS[:10], 11_000, 11_040]
    source = write_clip(tmp_path / "in.ts", times_ms=times_ms, audio_codec="mp2", start_ms=1000)
    _, output_times_ms = decode_clip(convert_clip(source, tmp_path / "out.mov", "mask"))
    assert np.subtract(output_times_ms, output_times_ms[0]) == pytest.approx(times_ms, abs=1)
