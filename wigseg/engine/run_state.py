"""Converting a run's state to and from a checkpoint. docs/training.md lists the format."""

import copy
from collections.abc import Iterator
from io import BytesIO
from itertools import chain, islice, repeat
from typing import Any

import torch
from mmengine.dataset import InfiniteSampler
from mmengine.runner.loops import IterBasedTrainLoop, _InfiniteDataloaderIterator

from wigseg import __version__
from wigseg.checkpoints.formats import FORMAT_VERSION, to_portable_config
from wigseg.engine.schedule import WarmupCosineLR
from wigseg.errors import WigsegError


def capture_checkpoint(runner: Any, save_optimizer: bool, save_schedulers: bool) -> dict[str, Any]:
    checkpoint: dict[str, Any] = {
        "meta": {
            "format_version": FORMAT_VERSION,
            "wigseg_version": __version__,
            "model": to_portable_config(runner.cfg.model),
            "dataset_meta": copy.deepcopy(getattr(runner.train_dataloader.dataset, "metainfo", {})),
            "seed": int(runner.seed),
            "epoch_length": len(runner.train_dataloader),
            "trained_on": sorted(runner.trained_on),
        },
        "state_dict": {key: value.cpu() for key, value in runner.unwrapped_model.state_dict().items()},
    }
    if save_schedulers:
        checkpoint["param_schedulers"] = [
            scheduler.state_dict() for scheduler in runner.param_schedulers or []
        ]
    if save_optimizer:
        checkpoint["optimizer"] = runner.optim_wrapper.state_dict()
    return checkpoint


def serialize_checkpoint(checkpoint: dict[str, Any]) -> memoryview:
    content = BytesIO()  # Writing to a file, torch.save would report a full disk as a RuntimeError.
    torch.save(checkpoint, content)
    return content.getbuffer()


def restore_state(runner: Any, checkpoint: dict[str, Any], source: str) -> None:
    """Restore the counters, the seed, the optimizer and the schedulers; not the weights."""
    meta, loop, schedulers = checkpoint["meta"], runner.train_loop, runner.param_schedulers or []
    is_iteration_based = isinstance(loop, IterBasedTrainLoop)
    # If samples were added or removed, the epoch length has changed, and an interrupted epoch restarts.
    epoch_start = meta["epoch"] * len(loop.dataloader)
    keeps_position = is_iteration_based or meta.get("epoch_length") == len(loop.dataloader)
    loop._epoch, loop._iter = meta["epoch"], meta["iter"] if keeps_position else epoch_start
    runner.set_randomness(**runner._randomness_cfg | {"seed": (meta["seed"] + meta["iter"]) % 2**31})
    runner._seed = meta["seed"]

    if (scheduler_states := checkpoint.get("param_schedulers")) is None:
        for scheduler in schedulers:
            for _ in range(loop.epoch if scheduler.by_epoch else loop.iter):
                scheduler.step()
    elif len(scheduler_states) != len(schedulers):
        raise WigsegError(f"{source}: was trained with another learning rate schedule")
    if "optimizer" in checkpoint:
        runner.optim_wrapper.load_state_dict(checkpoint["optimizer"])
    for scheduler, state in zip(schedulers, scheduler_states or [], strict=False):
        scheduler.load_state_dict(state)
        if isinstance(scheduler, WarmupCosineLR) and not scheduler.by_epoch:
            scheduler.set_step(loop.iter)
    if is_iteration_based:
        _skip_consumed_batches(loop)
    elif loop.iter > epoch_start:
        batch_sampler = loop.dataloader.batch_sampler
        consumed_count = (loop.iter - epoch_start) * batch_sampler.batch_size
        batch_sampler.sampler = _ResumedSampler(batch_sampler.sampler, consumed_count)


class _ResumedSampler:
    """Omits the first `consumed_count` indices of `sampler`, in the first epoch only."""

    def __init__(self, sampler: Any, consumed_count: int) -> None:
        self.sampler, self.consumed_count = sampler, consumed_count

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        start, self.consumed_count = self.consumed_count, 0
        yield from islice(self.sampler, start, None)


def _skip_consumed_batches(loop: Any) -> None:
    """mmengine's loop would load and augment every earlier batch, only to drop it (mmengine#1520)."""
    sampler, batch_size = loop.dataloader.batch_sampler.sampler, loop.dataloader.batch_sampler.batch_size
    epoch = loop.iter // len(loop.dataloader) + 1
    if isinstance(sampler, InfiniteSampler):
        sampler.indices = islice(sampler._indices_of_rank(), loop.iter * batch_size, None)
    elif hasattr(sampler, "set_epoch"):  # It continues with the next shuffle.
        sampler.set_epoch(epoch)
    iterator = _InfiniteDataloaderIterator(loop.dataloader)
    iterator._epoch = epoch
    loop.dataloader_iterator = chain(repeat(None, loop.iter), iterator)
