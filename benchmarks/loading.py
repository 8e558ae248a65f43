"""Time each transform of a config's training pipeline on one sample, with and without the tile cache."""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from mmseg.registry import TRANSFORMS

from wigseg.accelerate.memory import retain_freed_memory
from wigseg.engine.config.aliases import fill_split_transforms
from wigseg.engine.config.loading import load_config
from wigseg.engine.loaders import DEFAULT_CACHE_GIGABYTES, enable_tile_cache


def time_transforms(dataloader: dict, source: dict, count: int) -> np.ndarray:
    """Return each transform's mean CPU seconds over `count` samples, after one that fills any cache."""
    transforms = [TRANSFORMS.build(transform) for transform in dataloader["dataset"]["pipeline"]]
    seconds = np.zeros((1 + count, len(transforms)))
    np.random.seed(0)
    for row in seconds:
        sample = dict(source)
        for index, transform in enumerate(transforms):
            start = time.process_time()
            sample = transform(sample)
            row[index] = time.process_time() - start
    return seconds[1:].mean(0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loading", description=__doc__)
    parser.add_argument("image")
    parser.add_argument("mask")
    parser.add_argument("--config", default="wignet_grafting_uhrsd", help="(default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=40, help="(default: %(default)s)")
    arguments = parser.parse_args()

    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    retain_freed_memory()
    config = load_config(arguments.config)
    fill_split_transforms(config.train_dataloader, config, config.model)
    sample = {"img_path": arguments.image, "seg_map_path": arguments.mask}
    columns = [time_transforms(config.train_dataloader, sample, max(arguments.repeats // 4, 1))]
    with tempfile.TemporaryDirectory() as directory:
        enable_tile_cache(config.train_dataloader, Path(directory), DEFAULT_CACHE_GIGABYTES)
        columns.append(time_transforms(config.train_dataloader, sample, arguments.repeats))
    print(f"{'CPU milliseconds':18}{'decoded':>9}{'cached':>9}")
    for step, row in zip(config.train_dataloader.dataset.pipeline, np.transpose(columns), strict=True):
        print(f"{step['type']:18}" + "".join(f"{1000 * seconds:9.1f}" for seconds in row))
    print(f"{'Samples a second':18}" + "".join(f"{1 / column.sum():9.1f}" for column in columns))


if __name__ == "__main__":
    main()
