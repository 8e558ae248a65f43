"""Time a video's cut-out per frame, from file to file, against cut-outs of its frames as JPEG images."""

import argparse
import tempfile
import time
from pathlib import Path

from wigseg import Predictor
from wigseg.io.encoders import RenderedImage
from wigseg.io.video.reader import VideoReader

IMAGE_INTERVAL = 6  # One of this many frames is also timed as an image.
OUTPUTS = {"cutout.webm": {}, "cutout.mov": {}, "white.mp4": {"background": "white"}}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.video_files", description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+", metavar="VIDEO")
    parser.add_argument("--checkpoint")
    arguments = parser.parse_args()
    predictor = Predictor(arguments.checkpoint)
    for video in arguments.videos:
        jpegs = [RenderedImage(image.rgb).encode("jpeg") for image, _ in VideoReader(video).read_frames()]
        predictor.render_cutout(jpegs[0])  # Warm up.
        start = time.perf_counter()
        pngs = [predictor.render_cutout(jpeg).encode("png") for jpeg in jpegs[::IMAGE_INTERVAL]]
        image_seconds = (time.perf_counter() - start) / len(pngs)
        print(f"{video.name}, an image: {image_seconds:.3f} s")
        for name, options in OUTPUTS.items():
            with tempfile.TemporaryDirectory() as directory:
                start = time.perf_counter()
                predictor.video(video, Path(directory, name), **options)  # type: ignore[arg-type]
                seconds = (time.perf_counter() - start) / len(jpegs)
            print(f"{video.name}, a frame of {name}: {seconds / image_seconds:.2f} times that", flush=True)


if __name__ == "__main__":
    main()
