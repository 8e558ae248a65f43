"""Visualizing predictions during validation and testing."""

from collections.abc import Sequence
from typing import Any

from mmengine.hooks import Hook
from mmseg.registry import HOOKS

from wigseg.evaluation.error_maps import render_comparison
from wigseg.evaluation.metric import get_prediction_and_mask, write_sample_result


@HOOKS.register_module()
class PictureHook(Hook):
    """Visualizes the image, ground truth, prediction and error map side by side.

    Args:
        count: How many validation images go to the visualizer (work_dir and TensorBoard).
        show_dir: Save the visualization of every test image in this directory.
        show, wait_time: Show each test image in a window for `wait_time` seconds.
        overwrite: Also replace wigseg's results of other images in `show_dir`.
    """

    def __init__(
        self,
        count: int = 4,
        show_dir: str | None = None,
        show: bool = False,
        wait_time: float = 2,
        overwrite: bool = False,
    ) -> None:
        self.count, self.show_dir, self.show, self.wait_time = count, show_dir, show, wait_time
        self.overwrite = overwrite

    @staticmethod
    def _render_sample(image: Any, sample: Any) -> Any:
        return render_comparison(image.cpu().numpy(), *reversed(get_prediction_and_mask(sample.to_dict())))

    def after_val_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Sequence = ()
    ) -> None:
        if batch_idx < self.count:
            comparison = self._render_sample(data_batch["inputs"][0], outputs[0])
            runner.visualizer.add_image(f"val_{batch_idx}", comparison, step=runner.epoch)

    def after_test_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Sequence = ()
    ) -> None:
        for image, sample in zip(data_batch["inputs"], outputs, strict=True):
            if self.show_dir:
                comparison = self._render_sample(image, sample)
                write_sample_result(
                    self.show_dir,
                    sample.to_dict(),
                    comparison,
                    "comparison",
                    self.overwrite,
                    ".comparison.png",
                )
            if self.show:
                runner.visualizer.show(self._render_sample(image, sample), wait_time=self.wait_time)
