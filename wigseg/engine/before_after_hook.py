"""Reporting the validation scores before and after fine-tuning."""

from typing import Any

from mmengine.hooks import Hook
from mmseg.registry import HOOKS

from wigseg.engine.checkpoint_directory import BEST_FILENAME
from wigseg.evaluation.tables import ScoreRow, format_terminal_table


@HOOKS.register_module()
class BeforeAfterHook(Hook):
    """Logs the validation scores of the `load_from` weights and of `best.pth` when training ends."""

    baseline_scores: dict[str, float] | None = None

    def before_train(self, runner: Any) -> None:
        if runner.cfg.get("load_from") and runner.val_loop is not None:
            self.baseline_scores = runner.score_checkpoint(runner.cfg.load_from)

    def after_train(self, runner: Any) -> None:
        checkpoint_hook = runner.checkpoint_hook
        if not (self.baseline_scores and checkpoint_hook and checkpoint_hook.best_scores):
            return
        scores = {
            "before": self.baseline_scores,
            "after": checkpoint_hook.best_scores[checkpoint_hook.save_best[0]],
        }
        image_count = len(runner.val_dataloader.dataset)
        rows = [
            ScoreRow(
                "Validation split", label, image_count, {key: values.get(key) for key in scores["after"]}
            )
            for label, values in scores.items()
        ]
        best_path = runner.checkpoint_directory.path / BEST_FILENAME
        runner.logger.info(
            f"Before is {runner.cfg.load_from}, and after is {best_path}.\n{format_terminal_table(rows)}"
        )
