"""The GPU check's steps for the included models: equal masks, few synchronizations, and a mask's time."""

import time
import warnings
from collections.abc import Callable
from functools import cache
from statistics import median

import numpy as np
import torch

from wigseg import Predictor, WigsegError
from wigseg.checkpoints.model_names import INCLUDED_MODELS
from wigseg.datasets.synthetic.scenes import generate_layout

# From the CPU's float32 mask, as a mean from 0 to 1. Padding a small image's crop causes up to 0.001.
MAX_DIFFERENCES = {"float32": 0.002, "auto": 0.005}
# The weights' comparison, the ROIs, the tiles' row indices (twice) and flags, and the mask.
MAX_SYNCHRONIZATION_COUNT = 6


@cache
def _generate_images(shape: tuple[int, int]) -> list[np.ndarray]:
    """Two images of `shape`, a portrait, and one that is small enough for a dense pass."""
    shapes = [shape, shape, (shape[0], shape[0] * 3 // 4), (shape[0] // 7, shape[1] // 9)]
    return [generate_layout(x, np.random.default_rng(seed))[0] for seed, x in enumerate(shapes)]


def _time_calls(call: Callable[[], object], count: int) -> float:
    """Return the median in seconds. `call` must wait for the device."""
    durations = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return median(durations)


def _list_synchronizations(call: Callable[[], object]) -> list[str]:
    with warnings.catch_warnings(record=True, action="always") as records:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{x.filename}:{x.lineno}" for x in records if "called a synchronizing" in str(x.message)]


def _check_model(name: str, device: str, images: list[np.ndarray]) -> str:
    predictor, reference = (Predictor(model=name, device=x) for x in (device, "cpu"))
    expected = [reference(image, precision="float32").astype(np.int16) for image in images]
    assert np.ptp(expected[0]) > 64, f"{name}: the CPU's mask is almost constant"
    tensors, summaries = [torch.from_numpy(image).to(device) for image in images], []
    for precision, max_difference in MAX_DIFFERENCES.items():
        masks = [predictor(image, precision=precision) for image in images]
        masks += [x.cpu().numpy() for x in predictor.predict_batch(tensors, precision=precision)]
        differences = [np.abs(x - y).mean() / 255 for x, y in zip(masks, 2 * expected, strict=True)]
        summaries.append(f"differs by {max(differences):.5f} in {precision}")
        assert max(differences) <= max_difference, f"{name} in {precision}: {np.round(differences, 5)}"
    assert np.array_equal(predictor(images[0]), predictor(images[0])), f"{name}: two runs differ"
    if device != "cpu":
        lines = _list_synchronizations(lambda: predictor(images[0]))
        assert len(lines) <= MAX_SYNCHRONIZATION_COUNT, f"{name} synchronizes at {lines}"
        single_seconds = _time_calls(lambda: predictor(images[0]), 11)
        batch_seconds = _time_calls(lambda: list(predictor.predict_batch(images[:2] * 16)), 3) / 32
        summaries.append(f"{single_seconds * 1000:.1f} ms a mask, {batch_seconds * 1000:.1f} ms in a batch")
    return f"{name} " + ", ".join(summaries)


def check_included_models(device: str, shape: tuple[int, int]) -> str:
    """A model whose encoder has not been downloaded is skipped."""
    summaries, failures = [], []
    for name in INCLUDED_MODELS:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*slower reference implementation")
                summaries.append(_check_model(name, device, _generate_images(shape)))
        except WigsegError as error:
            summaries.append(f"{name} skipped ({error})")
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "; ".join(failures + summaries)
    return "; ".join(summaries)
