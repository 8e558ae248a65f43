"""The scores as an mmseg metric."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log
from mmseg.evaluation import IoUMetric
from mmseg.registry import METRICS

from wigseg.evaluation.scores import ImageScores, Summary, score_image
from wigseg.evaluation.tables import ScoreRow, format_terminal_table
from wigseg.io.encoders import encode_png
from wigseg.io.images import zero_transparent_pixels
from wigseg.io.provenance import Provenance, compute_hash
from wigseg.io.results import write_result


def get_prediction_and_mask(sample: dict) -> tuple[np.ndarray, np.ndarray]:
    """Return a tested sample's two uint8 (H, W) arrays. The prediction equals `wigseg predict`'s."""
    prediction, mask = (sample[key]["data"][0].cpu().numpy() for key in ("pred_saliency", "gt_saliency"))
    return zero_transparent_pixels(prediction, sample.get("alpha")), mask


def write_sample_result(
    output_directory: str, sample: dict, pixels: np.ndarray, kind: str, overwrite: bool, suffix: str = ".png"
) -> None:
    path = Path(output_directory, Path(sample["set_name"]).name, sample["name"] + suffix)
    write_result(path, encode_png(pixels), Provenance(compute_hash(sample["img_path"]), kind), overwrite)


@METRICS.register_module()
class SaliencyMetric(BaseMetric):
    """Logs one table per dataset, and returns the scores over all images.

    Args:
        output_dir: Save each mask as `<output_dir>/<set>/<name>.png`.
        overwrite: Also replace wigseg's results of other images there.
        weighted_f, hce, matting: As for `score_image`.
    """

    def __init__(
        self,
        weighted_f: bool = False,
        output_dir: str | None = None,
        overwrite: bool = False,
        hce: bool = False,
        matting: bool = False,
    ) -> None:
        # 'gpu' gathers through the process group, gloo included; 'cpu' would need a shared disk.
        super().__init__(collect_device="gpu", prefix="none")
        self.prefix = None
        self.options = {"weighted_f": weighted_f, "hce": hce, "matting": matting}
        self.output_dir, self.overwrite = output_dir, overwrite
        self.rows: list[ScoreRow] = []

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            prediction, mask = get_prediction_and_mask(sample)
            self.results.append((sample["set_name"], score_image(prediction, mask, **self.options)))
            if self.output_dir:
                write_sample_result(self.output_dir, sample, prediction, "mask", self.overwrite)

    def compute_metrics(self, results: list[tuple[str, ImageScores]]) -> dict[str, float]:
        overall, by_dataset = Summary(), defaultdict[str, Summary](Summary)
        for name, scores in results:
            overall.add(scores)
            by_dataset[name].add(scores)
        self.rows = [
            ScoreRow(name, "", summary.image_count, summary.scores()) for name, summary in by_dataset.items()
        ]
        print_log("\n" + format_terminal_table(self.rows), logger="current")
        return {key: value for key, value in overall.scores().items() if value is not None}


@METRICS.register_module()
class GuardedIoUMetric(IoUMetric):
    """mmseg's `IoUMetric`, whose label maps overwrite no user file."""

    def __init__(self, *args: Any, overwrite: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.overwrite = overwrite

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        output_directory: str = self.output_dir
        for sample in data_samples:
            with (
                TemporaryDirectory() as temporary_directory,
                patch.object(self, "output_dir", temporary_directory),
            ):
                super().process(data_batch, [sample])
                provenance = Provenance(compute_hash(sample["img_path"]), "labels")
                for path in Path(temporary_directory).iterdir():
                    write_result(
                        Path(output_directory, path.name), path.read_bytes(), provenance, self.overwrite
                    )
