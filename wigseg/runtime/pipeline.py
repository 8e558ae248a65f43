"""Runs items through three stages: reading and writing on worker threads, and the model in between."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import batched, islice
from typing import Any, Protocol

MIN_CHUNK_SIZE = 2  # Items that are read, or written, concurrently.


class Schedule(Protocol):
    """How the model stage is best run. Both values are read again for each chunk."""

    @property
    def batch_size(self) -> int: ...

    @property
    def can_overlap(self) -> bool:
        """Whether the worker threads should run while the model does."""


def _to_future(function: Callable, *arguments: Any) -> Future:
    """Call `function` now, and return its result or its exception."""
    future: Future = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


def _predict_chunk(reads: list[Future], predict: Callable[[list], Sequence], batch_size: int) -> list[Future]:
    """Return each read's prediction, or the read itself if it failed."""
    predictions = {}
    for batch in batched([x for x in reads if x.exception() is None], batch_size, strict=False):
        try:
            outputs = predict([x.result() for x in batch]) if len(batch) > 1 else None
        except Exception:  # One item may be the cause, or the batch may not fit in memory.
            outputs = None
        for index, read in enumerate(batch):
            if outputs is None:
                predictions[read] = _to_future(lambda x: predict([x])[0], read.result())
            else:
                predictions[read] = _to_future(outputs.__getitem__, index)
    return [predictions.get(read, read) for read in reads]


def run_pipeline[Item, Input, Prediction, Output](
    items: Iterable[Item],
    read: Callable[[Item], Input],
    predict: Callable[[list[Input]], Sequence[Prediction]],
    write: Callable[[Input, Prediction], Output],
    schedule: Schedule,
) -> Generator[Future[Output]]:
    """Yield each item's output or exception, in order. At most three chunks of items are in memory.

    `items` and `predict` run on the calling thread. An exception of `items` follows the earlier outputs.
    """
    iterator = iter(items)
    errors: list[Exception] = []
    with ThreadPoolExecutor(max(os.process_cpu_count() or 1, 2 * MIN_CHUNK_SIZE)) as pool:

        def submit_reads() -> list[Future]:
            reads = []
            try:
                for item in islice(iterator, 0 if errors else max(schedule.batch_size, MIN_CHUNK_SIZE)):
                    reads.append(pool.submit(read, item))
            except Exception as error:
                errors.append(error)
            return reads

        def submit_writes(reads: list[Future]) -> list[Future]:
            return [
                prediction if prediction.exception() else pool.submit(write, x.result(), prediction.result())
                for x, prediction in zip(
                    reads, _predict_chunk(reads, predict, schedule.batch_size), strict=True
                )
            ]

        writes: list[Future] = []
        reads = submit_reads()
        while reads:
            if schedule.can_overlap:
                next_reads = submit_reads()
                finished, writes, reads = writes, submit_writes(reads), next_reads
            else:
                wait(reads)
                finished, writes, reads = writes + submit_writes(reads), [], submit_reads()
            while finished:  # Removing each releases its output.
                wait(finished[:1])
                yield finished.pop(0)
        yield from writes
    if errors:
        raise errors[0]
