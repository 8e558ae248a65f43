"""Compare the cut-outs of ONNX files with those of their torch model in float32."""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from wigseg import Predictor
from wigseg.datasets.samples import list_images
from wigseg.io.images import read_image


def place_on_canvas(images: list[np.ndarray], shape: tuple[int, int], size: int) -> np.ndarray:
    """Return a canvas of `shape` with `images` at `size`², evenly spaced along its diagonal."""
    canvas = np.full((*shape, 3), np.median(images[0][0], axis=0), np.uint8)
    for image, (top, left) in zip(
        images, np.linspace(0, np.subtract(shape, size), len(images), dtype=int), strict=True
    ):
        canvas[top : top + size, left : left + size] = cv2.resize(
            image, (size, size), interpolation=cv2.INTER_AREA
        )
    return canvas


def load_image_sets(directories: list[Path], count: int) -> dict[str, list[np.ndarray]]:
    """Return `count` evenly spaced images of each directory, and composites of them."""
    image_sets = {}
    for directory in directories:
        paths = list_images(directory)
        image_sets[str(directory)] = [read_image(path).rgb for path in paths[:: -(-len(paths) // count)]]
    groups = [[images[index % len(images)] for index in range(3)] for images in image_sets.values()]
    return image_sets | {
        "far-apart objects": [place_on_canvas(images[:2], (1200, 1800), 300) for images in groups],
        "panoramas": [place_on_canvas(images, (400, 4000), 360) for images in groups],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.onnx_files", description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR", help="images")
    parser.add_argument("--files", nargs="+", required=True, metavar="FILE", help="the ONNX files")
    parser.add_argument("--checkpoint", metavar="FILE", help="the checkpoint that they were exported from")
    parser.add_argument("--count", type=int, default=6, help="images from each directory")
    arguments = parser.parse_args()

    predictors = {"torch": Predictor(arguments.checkpoint, "cpu", precision="float32")}
    predictors |= {path: Predictor(path, "cpu") for path in arguments.files}
    seconds: dict[str, float] = defaultdict(float)
    for set_name, images in load_image_sets(arguments.directories, arguments.count).items():
        errors = defaultdict(list)
        for image in images:
            alphas = {}
            for name, predictor in predictors.items():
                start = time.process_time()
                alphas[name] = predictor.render_cutout(image).pixels[..., 3] / 255
                seconds[name] += time.process_time() - start
                errors[name].append(np.abs(alphas[name] - alphas["torch"]).mean())
        for name in arguments.files:
            median, maximum = np.median(errors[name]), max(errors[name])
            print(
                f"{set_name}, {len(images)} images, {name}: median alpha MAE {median:.5f}, max {maximum:.5f}"
            )
    for name in arguments.files:
        megabytes, time_ratio = Path(name).stat().st_size / 1e6, seconds[name] / seconds["torch"]
        print(f"{name}: {megabytes:.0f} MB, {time_ratio:.2f} of torch's CPU time")


if __name__ == "__main__":
    main()
