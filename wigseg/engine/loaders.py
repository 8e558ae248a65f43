"""Inspecting and modifying dataloader configs."""

import copy
import os
from collections.abc import Collection, Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any

import torch
from mmseg.registry import DATASETS

from wigseg.datasets.dataset import SaliencyDataset
from wigseg.datasets.layouts import DatasetDirectories, find_dataset
from wigseg.datasets.transforms import LAZY_TRANSFORMS
from wigseg.engine.registry import is_subclass_config
from wigseg.errors import WigsegError

MAX_WORKER_COUNT = 16  # Each worker keeps a decoded image and two prefetched batches in memory.
GPU_TEST_BATCH_SIZE = 4  # Of full images.
DEFAULT_CACHE_GIGABYTES = 20


def find_leaf_datasets(parent: dict) -> Iterator[Any]:
    """Yield a dataloader config's datasets, unwrapping RepeatDataset, ConcatDataset and the like."""
    for dataset in [parent["dataset"]] if "dataset" in parent else parent.get("datasets", []):
        yield from list(find_leaf_datasets(dataset)) or [dataset]


def find_saliency_datasets(dataloader: dict | None) -> list[Any]:
    return [
        dataset
        for dataset in find_leaf_datasets(dataloader or {})
        if is_subclass_config(dataset, DATASETS, SaliencyDataset)
    ]


def find_dataset_directories(dataset: dict) -> dict[str, DatasetDirectories]:
    """Return the directories of a `SaliencyDataset` config's `sets`, and raise if one is missing."""
    names = [dataset["sets"]] if isinstance(dataset["sets"], str) else dataset["sets"]
    return {name: find_dataset(Path(dataset["data_root"]).expanduser(), name) for name in names}


def exclude_samples(dataloader: dict, sample_hashes: Collection[str]) -> dict:
    dataloader = copy.deepcopy(dataloader)
    for dataset in find_saliency_datasets(dataloader):
        dataset["leave_out"] = sample_hashes
    return dataloader


def enable_tile_cache(dataloader: dict, directory: Path, gigabytes: object) -> None:
    """Fill in the arguments of each pipeline's `LoadPair`."""
    if isinstance(gigabytes, bool) or not isinstance(gigabytes, int | float) or not 0 <= gigabytes < 10**9:
        raise WigsegError(f"cache_gigabytes must be a number of at least 0, not {gigabytes!r}")
    for dataset in find_leaf_datasets(dataloader):
        pipeline = dataset.get("pipeline", []) if isinstance(dataset, dict) else []
        types = [step.get("type") if isinstance(step, dict) else None for step in pipeline]
        if types[:1] == ["LoadPair"]:
            is_lazy = next(dropwhile(LAZY_TRANSFORMS.__contains__, types[1:]), None) == "SplitPhoto"
            arguments = {"cache_directory": str(directory), "cache_bytes": int(gigabytes * 10**9)}
            dataset["pipeline"] = [{**arguments, "is_lazy": is_lazy, **pipeline[0]}, *pipeline[1:]]


def resolve_automatic_sizes(dataloader: dict) -> dict:
    """Return the config with integers for `num_workers='auto'` and, in testing, `batch_size='auto'`."""
    worker_count, max_worker_count = dataloader.get("num_workers", 0), MAX_WORKER_COUNT
    if dataloader.get("batch_size") == "auto":
        dataloader = {**dataloader, "batch_size": GPU_TEST_BATCH_SIZE if torch.cuda.is_available() else 1}
        max_worker_count //= dataloader["batch_size"]
    if worker_count == "auto":
        cpu_count = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # Without a GPU, the model is the bottleneck and needs the CPUs.
        worker_count = min(
            max(cpu_count - 1 if torch.cuda.is_available() else cpu_count // 4, 1), max_worker_count
        )
    is_persistent = worker_count > 0 and dataloader.get("persistent_workers", False)
    return {**dataloader, "num_workers": worker_count, "persistent_workers": is_persistent}
