"""Generate a fine-tuning task: images of three objects side by side, of which only one is labeled."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from wigseg.datasets.layouts import find_dataset
from wigseg.datasets.validation import list_validated_samples
from wigseg.io.images import write_png
from wigseg.io.masks import MASK_THRESHOLD, read_image_and_mask
from wigseg.regions import downsample_to_long_edge

HEIGHT, TRAIN_COUNT, TEST_COUNT = 1080, 20, 12


def iterate_portrait_samples(
    data_root: Path, name: str, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In random order, each image in portrait orientation whose object covers 3 to 30% of it."""
    samples = list_validated_samples(find_dataset(data_root, name))
    for index in rng.permutation(len(samples)):
        image, mask = read_image_and_mask(samples[index].image, samples[index].mask)
        if 0.03 < (mask > MASK_THRESHOLD).mean() < 0.3 and mask.shape[0] > mask.shape[1]:
            yield downsample_to_long_edge(image.rgb, HEIGHT), downsample_to_long_edge(mask, HEIGHT)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lineups", description=__doc__)
    parser.add_argument("out", type=Path, metavar="DIR")
    parser.add_argument("target", metavar="SET", help="images of the object to label")
    parser.add_argument("others", nargs="+", metavar="OTHER", help="two or more datasets of other objects")
    parser.add_argument("--data", type=Path, default="data", metavar="DIR")
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    targets, *distractors = (
        iterate_portrait_samples(arguments.data, name, rng) for name in (arguments.target, *arguments.others)
    )
    for index in range(TRAIN_COUNT + TEST_COUNT):
        panels = [next(targets)]
        for choice in rng.permutation(len(distractors))[:2]:
            image, mask = next(distractors[choice])
            panels.append((image, np.zeros_like(mask)))
        images, masks = zip(
            *(panels[panel_index] for panel_index in rng.permutation(len(panels))), strict=True
        )
        directory = arguments.out / ("train" if index < TRAIN_COUNT else "test")
        write_png(directory / "images" / f"{index}.png", np.hstack(images))
        write_png(directory / "masks" / f"{index}.png", np.hstack(masks))


if __name__ == "__main__":
    main()
