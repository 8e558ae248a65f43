"""Time the conversion of a directory of 24-megapixel JPEGs to cut-outs, against inference alone."""

import argparse
import tempfile
import time
from collections import deque
from pathlib import Path

import cv2
import numpy as np

from wigseg import Predictor
from wigseg.datasets.samples import list_images
from wigseg.io.encoders import RenderedImage
from wigseg.io.images import read_image
from wigseg.jobs.batch import Batch
from wigseg.jobs.output_paths import plan_outputs
from wigseg.rendering.options import RenderOptions

PIXEL_COUNT = 24_000_000


def read_clocks() -> np.ndarray:
    """The elapsed time, and the CPU time of all threads."""
    return np.array([time.perf_counter(), time.process_time()])


def print_row(name: str, seconds: np.ndarray, inference_seconds: np.ndarray) -> None:
    print(
        f"{name:24}"
        + "".join(f"{x:8.3f} ({x / y:.2f}×)" for x, y in zip(seconds, inference_seconds, strict=True))
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.folder", description=__doc__)
    parser.add_argument("images", type=Path, metavar="DIR", help="images, which are resized to 24 megapixels")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--formats", nargs="+", default=["cutout", "mask"])
    parser.add_argument("--checkpoint")
    arguments = parser.parse_args()
    predictor, paths = Predictor(arguments.checkpoint), list_images(arguments.images)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, images = Path(temporary_directory, "images"), []
        directory.mkdir()
        for index in range(arguments.count):
            rgb = read_image(paths[index * len(paths) // arguments.count]).rgb
            scale = (PIXEL_COUNT / rgb[..., 0].size) ** 0.5
            resized = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
            (directory / f"{index:03}.jpg").write_bytes(RenderedImage(resized).encode("jpeg"))
            images.append(read_image(directory / f"{index:03}.jpg"))

        predictor(images[0])  # Warm up.
        start = read_clocks()
        for image in images:
            predictor(image)
        inference_seconds = (read_clocks() - start) / arguments.count
        print(f"{'Seconds per image':24}{'elapsed':>16}{'CPU':>16}")
        print_row("inference alone", inference_seconds, inference_seconds)
        start = read_clocks()
        deque(predictor.predict_batch(sorted(directory.iterdir())), maxlen=0)
        print_row("predict_batch", (read_clocks() - start) / arguments.count, inference_seconds)
        for output_type in arguments.formats:
            batch = Batch(predictor, RenderOptions(output_type))
            jobs = plan_outputs([directory], Path(temporary_directory, output_type)).jobs
            start = read_clocks()
            assert all(result.status == "written" for result in batch.run(jobs))
            print_row(f"{output_type} files", (read_clocks() - start) / arguments.count, inference_seconds)


if __name__ == "__main__":
    main()
