"""mmengine's runner, with checkpoints that contain no code and distributed runs on the CPU."""

import atexit
import copy
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from mmengine.device import get_device
from mmengine.dist import barrier, is_distributed, master_only
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner
from mmseg.registry import RUNNERS
from torch import nn

from wigseg import __version__
from wigseg.checkpoints.formats import load_weights, read_checkpoint
from wigseg.datasets.dataset import collect_sample_hashes
from wigseg.engine import run_state
from wigseg.engine.checkpoint_directory import CheckpointDirectory
from wigseg.engine.checkpoint_hook import SafeCheckpointHook, replace_checkpoint_hook
from wigseg.engine.config.aliases import fill_split_transforms
from wigseg.engine.loaders import (
    DEFAULT_CACHE_GIGABYTES,
    enable_tile_cache,
    exclude_samples,
    resolve_automatic_sizes,
)
from wigseg.errors import WigsegError
from wigseg.io.files import StrPath, write_bytes
from wigseg.io.provenance import Provenance
from wigseg.io.results import write_verbatim_result
from wigseg.models import GraftingSegmentor

# mmengine logs these in every run, and they report neither progress nor a result.
SUPPRESSED_LOG_PREFIXES = ("Distributed training is not used", "Hooks will be executed", "Exp name:")


@RUNNERS.register_module()
class SafeRunner(Runner):
    """Checkpoints are written atomically and loaded strictly, and nothing stored in one is executed."""

    _train_dataloader: Any
    _val_dataloader: Any
    trained_on: frozenset[str] = frozenset()  # The hashes of all samples that the weights were trained on.

    @property
    def unwrapped_model(self) -> Any:
        return self.model.module if is_model_wrapper(self.model) else self.model

    @property
    def checkpoint_hook(self) -> SafeCheckpointHook | None:
        return next((hook for hook in self.hooks if isinstance(hook, SafeCheckpointHook)), None)

    @property
    def checkpoint_directory(self) -> CheckpointDirectory:
        return (self.checkpoint_hook or SafeCheckpointHook()).get_directory(self.work_dir)

    def train(self) -> nn.Module:
        shutil.rmtree(self._tile_cache_directory, ignore_errors=True)  # A killed run leaves it.
        try:
            with self._stop_workers_on_exit():
                return super().train()
        finally:
            shutil.rmtree(self._tile_cache_directory, ignore_errors=True)

    @property
    def _tile_cache_directory(self) -> Path:
        return Path(self.work_dir, ".wigseg-tile-cache")

    def test(self) -> dict:
        with self._stop_workers_on_exit():
            return super().test()

    @contextmanager
    def _stop_workers_on_exit(self) -> Iterator[None]:
        # Until garbage collection, each persistent worker keeps its memory, and then takes 5 s to exit.
        try:
            yield
        finally:
            for loop in (self._train_loop, self._val_loop, self._test_loop):
                dataloader = getattr(loop, "dataloader", None)
                if (
                    dataloader is not None
                    and (iterator := getattr(dataloader, "_iterator", None)) is not None
                ):
                    iterator._shutdown_workers()
                    dataloader._iterator = None

    def setup_env(self, env_cfg: dict) -> None:
        if self.launcher == "pytorch" and not is_distributed():
            process_count, gpu_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
            if not torch.cuda.is_available():  # mmengine would look for a GPU driver.
                torch.distributed.init_process_group("gloo")
                atexit.register(torch.distributed.destroy_process_group)
            elif process_count > gpu_count:
                raise WigsegError(
                    f"{process_count} processes need a GPU each, and this machine has {gpu_count}"
                )
        super().setup_env(env_cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        # The name has a timestamp in seconds. Two runs in the same second would share a log file.
        while MMLogger.check_instance_created(self._experiment_name):
            self._experiment_name += "+"
        logger = super().build_logger(*args, **kwargs)
        logger.addFilter(lambda record: not str(record.msg).startswith(SUPPRESSED_LOG_PREFIXES))
        return logger

    @master_only
    def dump_config(self) -> None:
        # With `--work-dir .`, mmengine would replace the user's config with its expanded form.
        name = Path(self.cfg.filename or f"{self.timestamp}.py").name
        text, provenance = self.cfg.dump(), Provenance("run", "config")
        try:
            write_verbatim_result(Path(self.work_dir, name), text, provenance)
        except WigsegError:
            write_verbatim_result(Path(self.log_dir, name), text, provenance)
            self.logger.info(f"{name} in the work directory is kept; this run's config is in {self.log_dir}")

    def register_default_hooks(self, hooks: dict | None = None) -> None:
        # mmengine accepts None only for its own hooks, and fails an assertion for another.
        own_names = ("runtime_info", "timer", "sampler_seed", "logger", "param_scheduler", "checkpoint")
        enabled = {name: x for name, x in (hooks or {}).items() if x is not None or name in own_names}
        super().register_default_hooks(enabled)

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        super().register_hook(replace_checkpoint_hook(hook), priority)

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        super().call_hook(fn_name, **kwargs)
        # gloo aborts a process that exits while its last collective operation is being cleaned up.
        if fn_name == "after_run":
            barrier()

    def _log_env(self, env_cfg: dict) -> None:
        # mmengine logs hundreds of lines, which take seconds to collect. The config is saved in work_dir.
        self.logger.info(
            f"wigseg {__version__}, torch {torch.__version__}, seed {self.seed}, in {self.work_dir}"
        )

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and not torch.cuda.is_available():
            find_unused = self.cfg.get("find_unused_parameters", False)
            return MMDistributedDataParallel(
                module=revert_sync_batchnorm(model),
                broadcast_buffers=False,
                find_unused_parameters=find_unused,
            )
        if get_device() == "mps" and isinstance(model, GraftingSegmentor):
            return revert_sync_batchnorm(model)  # MPS lacks dtypes that the model uses, such as float8.
        return super().wrap_model(model_wrapper_cfg, model)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        # With `paramwise_cfg`, mmengine logs a line or more for every weight.
        with patch.object(self.logger, "disabled", True):
            return super().build_optim_wrapper(optim_wrapper)

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        config = resolve_automatic_sizes(dataloader) if isinstance(dataloader, dict) else dataloader
        return Runner.build_dataloader(config, *args, **kwargs)

    def build_train_loop(self, loop: Any) -> Any:
        if isinstance(self._train_dataloader, dict):
            dataloader = self._train_dataloader = copy.deepcopy(self._train_dataloader)
            # Workers restarted each epoch would get the same seeds and repeat their augmentations.
            dataloader["persistent_workers"] = True
            fill_split_transforms(dataloader, self.cfg, self.unwrapped_model)
            gigabytes = self.cfg.get("cache_gigabytes", DEFAULT_CACHE_GIGABYTES)
            enable_tile_cache(dataloader, self._tile_cache_directory, gigabytes)
        train_loop = super().build_train_loop(loop)
        self.trained_on |= collect_sample_hashes(train_loop.dataloader.dataset)
        return train_loop

    def build_val_loop(self, loop: Any) -> Any:
        # A dataset that has grown has a larger validation split, which may include trained-on samples.
        if isinstance(self._val_dataloader, dict) and (source := self._find_initial_checkpoint()):
            trained_on = read_checkpoint(source)["meta"].get("trained_on", [])
            self._val_dataloader = exclude_samples(self._val_dataloader, trained_on)
        return super().build_val_loop(loop)

    def _find_initial_checkpoint(self) -> str | None:
        saved_paths = (
            [path.absolute() for path in self.checkpoint_directory.list_periodic_paths()]
            if self._resume
            else []
        )
        is_explicit_choice = self._load_from and Path(self._load_from).absolute() in saved_paths
        return str(saved_paths[-1]) if saved_paths and not is_explicit_choice else self._load_from

    def _init_model_weights(self) -> None:
        # A checkpoint replaces the pretrained weights, so they are not downloaded.
        if self._find_initial_checkpoint() is None:
            super()._init_model_weights()

    def load_or_resume(self) -> None:
        if self._has_loaded or (source := self._find_initial_checkpoint()) is None:
            return
        if self._resume:
            self.resume(source)
        else:
            self.load_checkpoint(source)

    def load_checkpoint(self, filename: str, *_: Any, **kwargs: Any) -> dict:
        checkpoint = read_checkpoint(filename)
        self.apply_checkpoint(checkpoint, filename)
        return checkpoint

    def apply_checkpoint(self, checkpoint: dict, source: str) -> None:
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        load_weights(self.unwrapped_model, checkpoint["state_dict"], source)
        self.trained_on |= set(checkpoint["meta"].get("trained_on", []))
        self._has_loaded = True
        self.logger.info(f"Loaded {source}")

    def resume(self, filename: str, *_: Any, **kwargs: Any) -> None:
        checkpoint = self.load_checkpoint(filename)
        is_from_this_run = Path(filename).absolute().parent == self.checkpoint_directory.path.absolute()
        if "optimizer" not in checkpoint and not is_from_this_run:
            return  # This run has no checkpoint yet, and these are its initial weights.
        run_state.restore_state(self, checkpoint, filename)
        self.logger.info(f"Resumed after epoch {self.epoch}, iteration {self.iter}")

    @master_only
    def save_checkpoint(
        self,
        out_dir: StrPath,
        filename: str,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict | None = None,
        by_epoch: bool = True,
    ) -> None:
        checkpoint = run_state.capture_checkpoint(self, save_optimizer, save_param_scheduler)
        checkpoint["meta"] |= {"epoch": self.epoch + by_epoch, "iter": self.iter + (not by_epoch)}
        checkpoint["meta"] |= meta or {}
        self.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        write_bytes(Path(out_dir, filename), run_state.serialize_checkpoint(checkpoint))

    @torch.no_grad()
    def score_checkpoint(self, source: StrPath) -> dict[str, float]:
        """Validate the weights in `source`, then restore the model's. No hook is called."""
        self.logger.info(f"Scoring {source} on the validation set")
        model, loop, was_training = self.unwrapped_model, self.val_loop, self.unwrapped_model.training
        current_state = {key: value.to("cpu", copy=True) for key, value in model.state_dict().items()}
        load_weights(model.eval(), read_checkpoint(source)["state_dict"], source)
        for batch in loop.dataloader:
            loop.evaluator.process(data_samples=model.val_step(batch), data_batch=batch)
        load_weights(model.train(was_training), current_state, source)
        return loop.evaluator.evaluate(len(loop.dataloader.dataset))
