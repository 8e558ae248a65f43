"""Saving checkpoints so that a crash loses none."""

import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import barrier, broadcast, is_main_process
from mmengine.hooks import CheckpointHook, Hook
from mmseg.registry import HOOKS

from wigseg.checkpoints.formats import read_checkpoint
from wigseg.engine.checkpoint_directory import BEST_FILENAME, CheckpointDirectory
from wigseg.engine.run_state import serialize_checkpoint
from wigseg.errors import WigsegError
from wigseg.evaluation.scores import LOWER_IS_BETTER, METRIC_KEYS
from wigseg.io.files import write_bytes, write_text

OptionalNames = str | Sequence[str] | None


def _to_list(names: OptionalNames) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


@HOOKS.register_module()
class SafeCheckpointHook(Hook):
    """Saves every `interval` and at the end, and keeps the best by the validation score `save_best`.

    It takes the options of mmengine's `CheckpointHook`, and replaces it. That hook deletes the old file
    before it writes the new one, and on resuming deletes whatever path the checkpoint names.

    Args:
        save_best: One metric or several. The first one's checkpoint is `best.pth`, and the others' are
            `best_NAME.pth`. 'auto' is the first metric that validation returns.
        rule: 'greater' or 'less'; by default it is inferred from the metric's name.
        max_keep_ckpts: How many periodic checkpoints to keep; -1 keeps all.
    """

    priority = "VERY_LOW"

    def __init__(
        self,
        interval: int = 1,
        by_epoch: bool = True,
        max_keep_ckpts: int = -1,
        save_best: OptionalNames = None,
        rule: OptionalNames = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        save_last: bool = True,
        save_begin: int = 0,
        greater_keys: OptionalNames = None,
        less_keys: OptionalNames = None,
        out_dir: str | None = None,
        filename_tmpl: str | None = None,
        published_keys: OptionalNames = None,
        backend_args: dict | None = None,
        file_client_args: dict | None = None,
    ) -> None:
        backend = (backend_args or file_client_args or {}).get("backend", "local")
        if backend not in ("local", "disk") or "://" in str(out_dir):
            raise WigsegError(
                f"Checkpoints need a local file system for atomic writes, not {backend=} with {out_dir=}"
            )
        self.interval, self.by_epoch, self.max_keep_ckpts = interval, by_epoch, max_keep_ckpts
        self.save_last, self.save_begin, self.out_dir = save_last, save_begin, out_dir
        self.save_options = {"save_optimizer": save_optimizer, "save_param_scheduler": save_param_scheduler}
        self.template = filename_tmpl or ("epoch_{}.pth" if by_epoch else "iter_{}.pth")
        self.save_best, self.published_keys = _to_list(save_best), _to_list(published_keys)
        rules = _to_list(rule) * (len(self.save_best) if len(_to_list(rule)) == 1 else 1)
        if not {*rules} <= {"greater", "less"} or len(rules) not in (0, len(self.save_best)):
            raise WigsegError(
                f"rule must be 'greater' or 'less', once or for each of save_best, not {rule!r}"
            )
        self.rules = dict(zip(self.save_best, rules, strict=False))
        self.substrings_by_rule = {
            "less": _to_list(less_keys) or CheckpointHook._default_less_keys,
            "greater": _to_list(greater_keys) or CheckpointHook._default_greater_keys,
        }
        # For each metric in `save_best`, all the scores of its best checkpoint.
        self.best_scores: dict[str, dict[str, float]] = {}
        self.is_training = False

    def get_directory(self, work_dir: str) -> CheckpointDirectory:
        path = Path(self.out_dir, Path(work_dir).name) if self.out_dir else Path(work_dir)
        return CheckpointDirectory(path, self.template)

    def _get_best_path(self, runner: Any, name: str) -> Path:
        safe_name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
        filename = BEST_FILENAME if name == self.save_best[0] else f"best_{safe_name}.pth"
        return self.get_directory(runner.work_dir).path / filename

    def before_train(self, runner: Any) -> None:
        self.is_training, directory = True, self.get_directory(runner.work_dir)
        if not runner.cfg.get("resume"):
            directory.validate_unused()
        if not self.save_best or runner.val_loop is None:
            return
        for name in self.save_best:
            # The stored score may be from other samples, masks or settings than this run's.
            if (path := self._get_best_path(runner, name)).exists():
                self.best_scores[name] = runner.score_checkpoint(path)
        barrier()  # Every rank has read the directory before rank 0 writes to it.
        # The run may have been stopped between its last checkpoint and the validation of it.
        step, last_step = (
            (runner.epoch, runner.max_epochs) if self.by_epoch else (runner.iter, runner.max_iters)
        )
        if step > 0 and (step == last_step or step % runner.val_interval == 0):
            runner.val_loop.run()

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not torch.isfinite(outputs["loss"]):
            raise _make_divergence_error(runner, f"The loss is {outputs['loss'].item()}")
        is_due = self.every_n_train_iters(runner, self.interval, self.save_begin)
        if not self.by_epoch and (is_due or (self.save_last and self.is_last_train_iter(runner))):
            self._save_periodic_checkpoint(runner, runner.iter + 1)

    def after_train_epoch(self, runner: Any) -> None:
        is_due = self.every_n_epochs(runner, self.interval, self.save_begin)
        if self.by_epoch and (is_due or (self.save_last and self.is_last_train_epoch(runner))):
            self._save_periodic_checkpoint(runner, runner.epoch + 1)

    def before_val(self, runner: Any) -> None:
        for buffer in runner.model.buffers():  # Every process validates the statistics that get saved.
            broadcast(buffer)

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        if not (metrics and self.is_training):
            return
        for name in self.save_best:
            key = next(iter(metrics)) if name == "auto" else name
            if key not in metrics:
                raise WigsegError(f"save_best is {key!r}, but validation returns {', '.join(metrics)}")
            sign = 1 if (self.rules.get(name) or self._infer_rule(key)) == "greater" else -1
            score, best_score = float(metrics[key]), self.best_scores.get(name, {}).get(key, math.nan)
            if math.isnan(best_score) or sign * score > sign * best_score:
                self.best_scores[name] = metrics
                meta = {"epoch": runner.epoch, "iter": runner.iter, "scores": {key: score}}
                self._save_checkpoint(
                    runner, self._get_best_path(runner, name), save_optimizer=False, meta=meta
                )

    def _infer_rule(self, key: str) -> str:
        if (metric_key := key.rpartition("/")[2]) in METRIC_KEYS:
            return "less" if metric_key in LOWER_IS_BETTER else "greater"
        for rule, substrings in self.substrings_by_rule.items():
            if any(substring.lower() in key.lower() for substring in substrings):
                return rule
        raise WigsegError(f"save_best={key!r} needs the checkpoint hook's rule='greater' or 'less'")

    def after_train(self, runner: Any) -> None:
        if not (self.published_keys and is_main_process()):
            return
        last_paths = self.get_directory(runner.work_dir).list_periodic_paths()[-1:] if self.save_last else []
        for path in [*last_paths, *(self._get_best_path(runner, name) for name in self.best_scores)]:
            checkpoint = read_checkpoint(path)
            content = serialize_checkpoint(
                {key: checkpoint[key] for key in self.published_keys if key in checkpoint}
            )
            write_bytes(path.with_stem(f"{path.stem}-{hashlib.sha256(content).hexdigest()[:8]}"), content)

    def _save_checkpoint(self, runner: Any, path: Path, **options: Any) -> None:
        if not all(tensor.isfinite().all() for tensor in runner.model.state_dict().values()):
            raise _make_divergence_error(runner, "A weight is not finite")
        runner.save_checkpoint(path.parent, path.name, by_epoch=self.by_epoch, **options)
        runner.logger.info(f"Saved {path}")

    def _save_periodic_checkpoint(self, runner: Any, step: int) -> None:
        directory = self.get_directory(runner.work_dir)
        self._save_checkpoint(runner, path := directory.get_step_path(step), **self.save_options)
        if is_main_process():
            write_text(Path(runner.work_dir, "last_checkpoint"), str(path))  # mmseg's scripts read it.
            saved_paths = directory.list_periodic_paths()
            if self.max_keep_ckpts > 0 and path in saved_paths:
                for old_path in saved_paths[: saved_paths.index(path) + 1][: -self.max_keep_ckpts]:
                    old_path.unlink()


def replace_checkpoint_hook(hook: Any) -> Any:
    """Return a hook's config, with `SafeCheckpointHook` in place of mmengine's."""
    if isinstance(hook, dict) and hook.get("type") in ("CheckpointHook", CheckpointHook):
        return {"interval": -1, **hook, "type": "SafeCheckpointHook"}
    return hook


def _make_divergence_error(runner: Any, cause: str) -> WigsegError:
    return WigsegError(
        f"{cause} at iteration {runner.iter + 1}, so training stops. The checkpoints in {runner.work_dir} "
        "predate it. A lower learning rate may help."
    )
