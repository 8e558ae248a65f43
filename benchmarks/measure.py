"""Time one case. Each runs in a separate process, so that its peak memory can be measured."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

SIZES = {
    "256²": (256, 256),
    "512²": (512, 512),
    "768²": (768, 768),
    "1024²": (1024, 1024),
    "1531×977": (977, 1531),
    "2048²": (2048, 2048),
    "4K": (2160, 3840),
    "8K": (4320, 7680),
}
MIN_SECONDS_PER_CASE = 2.0  # A slower case runs once.


class Work(NamedTuple):
    """A case's workload. `steps` are timed in sequence; of several, the median and maximum are reported."""

    steps: list[Callable[[], Any]]
    warm_up: Callable[[], Any] | None = None  # For a case too slow to repeat; by default the first step.
    flops: Callable[[], float] | None = None
    activation_bytes: Callable[[], int] | None = None


@dataclass
class Case:
    task: str
    name: str
    size: str
    precision: str
    prepare: Callable[[tuple[int, int], str, str], Work]  # From the shape, precision and device.
    is_baseline: bool = False  # For the other cases of the same task, size and precision.
    compared_size: str | None = None  # A baseline also applies to the cases of this size.

    @property
    def sizes(self) -> set[str]:
        return {self.size, self.compared_size or self.size}


@dataclass
class Result:
    seconds: float
    max_seconds: float | None
    peak_bytes: int
    flops: float | None
    activation_bytes: int | None


def _read_peak_rss() -> int:
    # `ru_maxrss` of this process would include the peak of its parent.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def measure_case(case: Case, device: str) -> Result:
    work = case.prepare(SIZES[case.size], case.precision, device)

    def time_step(step: Callable[[], Any]) -> float:
        start = time.perf_counter()
        step()
        if device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    time_step(work.warm_up or work.steps[0])
    times: list[float] = []
    while sum(times) < MIN_SECONDS_PER_CASE:
        times += [time_step(step) for step in work.steps]
    peak = _read_peak_rss() if device == "cpu" else torch.cuda.max_memory_allocated()
    max_seconds = max(times) if len(work.steps) > 1 else None
    flops = work.flops() if work.flops else None
    return Result(
        statistics.median(times),
        max_seconds,
        peak,
        flops,
        work.activation_bytes() if work.activation_bytes else None,
    )
