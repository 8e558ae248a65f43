"""Score a model on small objects that are pasted onto backgrounds, and on the backgrounds alone."""

import argparse
from pathlib import Path

import cv2
import numpy as np

from wigseg import Predictor
from wigseg.datasets.layouts import find_dataset
from wigseg.datasets.samples import list_images
from wigseg.datasets.split import split_samples
from wigseg.datasets.synthetic.backgrounds import synthesize_background
from wigseg.datasets.validation import list_validated_samples
from wigseg.io.images import blend_images, read_image
from wigseg.io.masks import MASK_THRESHOLD, read_image_and_mask
from wigseg.regions import find_roi

MIN_IOU = 0.85
GENERATED_SIZE = 1280
# The image's height and width, the objects' long edge, and the object count.
SCENES = {
    "100 px in 4K": ((2160, 3840), 100, 1),
    "220 px in 20000×300": ((300, 20000), 220, 1),
    "Two of 300 px in 4K": ((2160, 3840), 300, 2),
    "No object": ((2160, 3840), 0, 0),
}


def crop_background(image: np.ndarray, index: int) -> np.ndarray:
    """A 4K crop from the bottom of `image`, where the ground is. An odd `index` takes the right part."""
    width = image.shape[1] * 2 // 3
    crop = image[-(width * 9 // 16) :, -width:] if index % 2 else image[-(width * 9 // 16) :, :width]
    return cv2.resize(crop, (3840, 2160), interpolation=cv2.INTER_CUBIC)


def paste_objects(
    background: np.ndarray, image: np.ndarray, mask: np.ndarray, scene_name: str, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A scene of `SCENES` and its mask. Each object has a range of columns to itself."""
    (height, width), size, count = SCENES[scene_name]
    scene = cv2.copyMakeBorder(background, 0, height, 0, width, cv2.BORDER_REFLECT)
    scene = scene[:height, :width].copy()
    ground_truth, roi = np.zeros((height, width), np.uint8), find_roi(mask, 0)
    for index in range(count):
        scale = size / max(mask[roi].shape)
        colors, alpha = (
            cv2.resize(x[roi], None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for x in (image, mask)
        )
        top, left = rng.integers(height - size), index * width // count + rng.integers(width // count - size)
        region = np.s_[top : top + alpha.shape[0], left : left + alpha.shape[1]]
        scene[region], ground_truth[region] = blend_images(scene[region], colors, alpha), alpha
    return scene, ground_truth


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.far_objects", description=__doc__)
    parser.add_argument("set", metavar="SET", help="its validation split has the objects")
    parser.add_argument(
        "--backgrounds", type=Path, metavar="DIR", help="real landscapes; by default, generated backgrounds"
    )
    parser.add_argument("--data", type=Path, default="data", metavar="DIR")
    parser.add_argument("--checkpoint", metavar="FILE")
    parser.add_argument("--count", type=int, default=8, metavar="N", help="scenes of each type")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    predictor, rng = Predictor(arguments.checkpoint), np.random.default_rng(arguments.seed)
    samples = split_samples(list_validated_samples(find_dataset(arguments.data, arguments.set)))["val"]
    paths = list_images(arguments.backgrounds) if arguments.backgrounds else []
    scores: dict[str, list[float]] = {scene_name: [] for scene_name in SCENES}
    for index, sample_index in enumerate(np.resize(rng.permutation(len(samples)), 50 * arguments.count)):
        image, mask = read_image_and_mask(samples[sample_index].image, samples[sample_index].mask)
        background = (
            crop_background(read_image(paths[index // 2 % len(paths)]).rgb, index)
            if paths
            else synthesize_background(image.rgb, mask, GENERATED_SIZE, rng)
        )
        if background is None or not mask.any():
            continue
        for scene_name, ious in scores.items():
            scene, ground_truth = paste_objects(background, image.rgb, mask, scene_name, rng)
            predicted, expected = predictor(scene) > MASK_THRESHOLD, ground_truth > MASK_THRESHOLD
            union = (predicted | expected).sum()
            ious.append((predicted & expected).sum() / union if union else 1)
        if len(ious) == arguments.count:
            break
    print(f"| Objects | Scenes | IoU above {MIN_IOU} | Median IoU |\n| --- |" + " ---: |" * 3)
    for scene_name, ious in scores.items():
        print(f"| {scene_name} | {len(ious)} | {np.sum(np.array(ious) > MIN_IOU)} | {np.median(ious):.2f} |")


if __name__ == "__main__":
    main()
