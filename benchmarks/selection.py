"""Reproduce the results in docs/selecting.md, which says where to get each dataset."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from benchmarks.selection_data import Instance, Scene, read_scenes
from wigseg import Predictor
from wigseg.evaluation.boundary import compute_boundary_accuracy
from wigseg.io.images import read_image
from wigseg.io.masks import MASK_THRESHOLD
from wigseg.selection import Prompt
from wigseg.selection.selection import Selection
from wigseg.selection.selector import Selector

MIN_AREA_RATIO = 0.02  # Of an object, relative to its image.
CLICK_COUNT = 3
ABSENT_NAME_COUNT = 5  # Sampled for each image.

Measurements = Iterator[tuple[str, float]]


def compute_iou(mask: np.ndarray, instance: Instance) -> float:
    foreground = mask > MASK_THRESHOLD
    intersection, union = foreground & instance.region, foreground | instance.region
    return (intersection & instance.valid).sum() / (union & instance.valid).sum()


def make_sam_predictor(selector: Selector, image_path: Path) -> Callable[[Prompt], np.ndarray]:
    """SAM's own mask for a prompt, upsampled."""
    rgb, sam = read_image(image_path).rgb, selector.sam
    embedding = sam.encode_window(rgb, (0, 0, rgb.shape[1], rgb.shape[0]))

    def predict_mask(prompt: Prompt) -> np.ndarray:
        logits, quality = sam.predict_masks(
            embedding, prompt, multimask=len(prompt.points) == 1 and not prompt.exclude
        )
        return (cv2.resize(logits[quality.argmax()], rgb.shape[1::-1]) > 0) * np.uint8(255)

    return predict_mask


def simulate_clicks(
    predict_mask: Callable[[Prompt], np.ndarray], instance: Instance, count: int
) -> Iterator[np.ndarray]:
    """The mask after each click. Each click is at the error pixel farthest from any correct pixel."""
    prompt, mask = Prompt(), np.zeros(instance.region.shape, np.uint8)
    for _ in range(count):
        is_error = ((mask > MASK_THRESHOLD) != instance.region) & instance.valid
        errors = (
            np.pad(is_error & region, 1).view(np.uint8) for region in (instance.region, ~instance.region)
        )
        depths = np.stack([cv2.distanceTransform(error, cv2.DIST_L2, 0)[1:-1, 1:-1] for error in errors])
        if depths.any():
            is_excluded, y, x = np.unravel_index(depths.argmax(), depths.shape)
            points, exclude = ((), ((x, y),)) if is_excluded else (((x, y),), ())
            prompt = Prompt(points=prompt.points + points, exclude=prompt.exclude + exclude)
            mask = predict_mask(prompt)
        yield mask


def _filter_large_instances(scene: Scene) -> list[Instance]:
    return [instance for instance in scene.instances if instance.region.mean() >= MIN_AREA_RATIO]


def measure_boxes(selector: Selector, selection: Selection, scene: Scene) -> Measurements:
    """IoU from the true box, for an image's three largest objects."""
    sam = make_sam_predictor(selector, scene.image_path)
    for instance in _filter_large_instances(scene)[:3]:
        for name, predict_mask in (("wigseg", selection.mask), ("SAM alone", sam)):
            yield f"IoU, {name}", (score := compute_iou(predict_mask(Prompt(instance.box)), instance))
            if instance is scene.instances[0]:
                yield f"IoU of the largest object, {name}", score


def measure_edges(selector: Selector, selection: Selection, scene: Scene) -> Measurements:
    """mBA from the true box."""
    prompt, ground_truth = Prompt(scene.instances[0].box), scene.instances[0].region * np.uint8(255)
    masks = {"box": selection.mask(prompt), "automatic": selection.mask(Prompt())}
    masks["SAM alone"] = make_sam_predictor(selector, scene.image_path)(prompt)
    without_saliency = selector.open(scene.image_path)
    # Simulate an object that the automatic mask misses.
    without_saliency._salient = np.zeros_like(selection._salient)
    masks["box, without the automatic mask"] = without_saliency.mask(prompt)
    for name, mask in masks.items():
        yield f"mBA, {name}", compute_boundary_accuracy(mask, ground_truth) or 0


def measure_clicks(selector: Selector, selection: Selection, scene: Scene) -> Measurements:
    """IoU of the largest object after each click."""
    for instance in _filter_large_instances(scene)[:1] or scene.instances[:1]:
        for name, predict_mask in (
            ("wigseg", selection.mask),
            ("SAM alone", make_sam_predictor(selector, scene.image_path)),
        ):
            for count, mask in enumerate(simulate_clicks(predict_mask, instance, CLICK_COUNT), 1):
                yield f"IoU after {count}, {name}", compute_iou(mask, instance)


def measure_phrases(selector: Selector, selection: Selection, scene: Scene) -> Measurements:
    """Text prompts: the class of each sole instance in an image with other objects, and absent classes."""
    names = [instance.name for instance in scene.instances]
    for instance in _filter_large_instances(scene) if len(names) > 1 else []:
        if names.count(instance.name) == 1:
            yield (
                "IoU above .5, the name",
                compute_iou(selection.mask(Prompt(phrase=instance.name)), instance) > 0.5,
            )
            yield "IoU above .5, the automatic mask", compute_iou(selection.mask(Prompt()), instance) > 0.5
    rng = np.random.default_rng(list(scene.image_path.name.encode()))
    for name in rng.choice(scene.absent_names, ABSENT_NAME_COUNT, replace=False):
        yield "Empty, an absent name", not selection.mask(Prompt(phrase=str(name))).any()


def measure_speed(selector: Selector, selection: Selection, scene: Scene) -> Measurements:
    """Seconds at 3840×2160. One timed click excludes a part, and one adds the background."""

    def time_call(step: Callable[..., object], *arguments: object) -> float:
        start = time.perf_counter()
        step(*arguments)
        return time.perf_counter() - start

    size = 3840, 2160
    rgb = cv2.resize(selection.image.rgb, size, interpolation=cv2.INTER_AREA)
    y, x = cv2.resize(scene.instances[0].region.view(np.uint8), size).nonzero()
    points = [(x[i], y[i]) for i in (len(x) // 2 + size[0] // 9, len(x) // 5)]
    selection = selector.open(rgb)
    yield "The automatic mask, for comparison", time_call(selector.segmenter, rgb)
    yield "Embedding", time_call(selection.embed)
    selection.mask(Prompt(points=points[0]))
    for prompt in (Prompt(None, points[0], points[1]), Prompt(None, [points[0], (200, 200)], points[1])):
        yield "A further click, preview", (preview := time_call(selection.preview, prompt))
        yield "A further click, native mask", preview + time_call(selection.mask, prompt)


def main() -> None:
    measures = {
        "boxes": measure_boxes,
        "edges": measure_edges,
        "clicks": measure_clicks,
        "phrases": measure_phrases,
        "speed": measure_speed,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.selection", description=__doc__)
    parser.add_argument("directory", type=Path, help="COCO, GrabCut, or a dataset with `images` and `masks`")
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth image")
    arguments = parser.parse_args()

    selector, results = Predictor().selector, defaultdict(list)
    for scene in tqdm(list(read_scenes(arguments.directory))[:: arguments.every], disable=None):
        for measure in arguments.measures:
            for name, value in measures[measure](selector, selector.open(scene.image_path), scene):
                results[measure, name].append(float(value))
    print("| Measure | Metric | Cases | Mean | Median | Maximum |\n| --- | --- | ---: | ---: | ---: | ---: |")
    for (measure, name), values in results.items():
        summary = " | ".join(
            f"{statistic(values):.3f}" for statistic in (statistics.mean, statistics.median, max)
        )
        print(f"| {measure} | {name} | {len(values)} | {summary} |")


if __name__ == "__main__":
    main()
