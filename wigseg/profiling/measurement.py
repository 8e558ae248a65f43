"""Each quantity is measured in separate runs, since one instrument would distort another's readings."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.flop_counter import FlopCounterMode

from wigseg.profiling.instrumentation import find_submodules, instrument_submodules
from wigseg.profiling.targets import ProfileTarget

OTHER_KEY, TOTAL_KEY = "(the rest)", "total"
_EVENT_PREFIX = "wigseg submodule "


class Cost(NamedTuple):
    parameters: int
    flops: int  # Two for each multiply-add.
    seconds: float
    peak_bytes: int | None  # Of all tensors while the submodule runs, excluding the weights and the image.


def _measure_increments(target: ProfileTarget, depth: int, read_counter: Callable[[], float]) -> Counter:
    """Return the increase of a monotonic counter, such as a clock, in each submodule during one run."""
    increments: Counter = Counter()

    @contextmanager
    def record_increment(name: str) -> Iterator[None]:
        start = read_counter()
        yield
        increments[name] += read_counter() - start  # type: ignore[assignment]

    with (
        instrument_submodules(find_submodules(target.model, depth), record_increment),
        record_increment(TOTAL_KEY),
    ):
        target()
    return increments


def count_flops(target: ProfileTarget, depth: int) -> Counter:
    """Uses torch's `FlopCounterMode`, under which the model runs its reference implementations."""

    def count_target_flops(target: ProfileTarget) -> Counter:
        with FlopCounterMode(display=False) as counter:
            return _measure_increments(target, depth, counter.get_total_flops)

    if target.dense:  # Shapes are sufficient. At 4K, fake tensors save almost a minute and gigabytes.
        with suppress(RuntimeError, TypeError), FakeTensorMode(allow_non_fake_inputs=True) as fake_mode:
            return count_target_flops(replace(target, image=fake_mode.from_tensor(target.image)))
    return count_target_flops(target)  # The control flow depends on tensor values.


def measure_time(target: ProfileTarget, depth: int, repeats: int) -> Counter:
    """Return the times of the median run, after one warm-up run."""
    device = target.image.device

    def read_clock() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    runs = [_measure_increments(target, depth, read_clock) for _ in range(1 + repeats)][1:]
    median = statistics.median_low(run[TOTAL_KEY] for run in runs)
    return next(run for run in runs if run[TOTAL_KEY] == median)


def measure_memory(target: ProfileTarget, depth: int) -> dict[str, int]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler logs an error if there is no GPU.
    submodules = find_submodules(target.model, depth)
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
        instrument_submodules(submodules, lambda name: record_function(_EVENT_PREFIX + name)),
        record_function(_EVENT_PREFIX + TOTAL_KEY),
    ):
        target()
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    device = target.image.device.type.upper()
    memory_events = [
        event for event in events if event.name() == "[memory]" and event.device_type().name == device
    ]
    memory_events.sort(key=lambda event: event.start_ns())
    timestamps = [event.start_ns() for event in memory_events]
    allocated_bytes = np.cumsum([0, *(event.nbytes() for event in memory_events)])
    peaks: dict[str, int] = {}
    for event in events:
        if (name := event.name().removeprefix(_EVENT_PREFIX)) != event.name():
            first, last = np.searchsorted(timestamps, [event.start_ns(), event.end_ns()])
            peaks[name] = max(peaks.get(name, 0), int(allocated_bytes[first : last + 1].max()))
    return peaks


def measure_costs(target: ProfileTarget, depth: int = 1, repeats: int = 3) -> dict[str, Cost]:
    """Return the costs of the submodules that have parameters or run, then the remainder and the total."""
    submodules = find_submodules(target.model, depth)
    parameters: Counter = Counter()
    for name, weight in target.model.named_parameters():
        owner = next((submodule for submodule in submodules if name.startswith(submodule + ".")), OTHER_KEY)
        parameters.update(dict.fromkeys((owner, TOTAL_KEY), weight.numel()))
    seconds, flops = measure_time(target, depth, repeats), count_flops(target, depth)
    peaks = measure_memory(target, depth)
    for increments in (seconds, flops):
        increments[OTHER_KEY] = increments[TOTAL_KEY] - sum(increments[name] for name in submodules)
    names = [*(name for name in submodules if parameters[name] or seconds[name]), OTHER_KEY, TOTAL_KEY]
    return {name: Cost(parameters[name], flops[name], seconds[name], peaks.get(name)) for name in names}
