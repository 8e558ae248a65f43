"""Score the ablation's runs by mBA, and compare its rows with paired bootstrap intervals."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from wigseg import Predictor
from wigseg.datasets.layouts import find_dataset
from wigseg.datasets.validation import list_validated_samples
from wigseg.evaluation.boundary import compute_boundary_accuracy
from wigseg.evaluation.tables import escape_markdown, format_markdown_rows
from wigseg.io.images import read_header, read_image
from wigseg.io.masks import read_mask

COARSE_ROW = "coarse mask"
RESAMPLE_COUNT = 20_000
RowScores = list[np.ndarray]  # For each dataset, (images, seeds).


def compute_paired_interval(differences: Sequence[np.ndarray], level: float = 0.95) -> tuple[float, float]:
    """The percentile bootstrap interval of the mean over datasets of each dataset's mean difference.

    Args:
        differences: For each dataset, one value per image. Images are resampled within their dataset.
    """
    rng = np.random.default_rng(0)
    means = np.mean([rng.choice(x, (RESAMPLE_COUNT, len(x))).mean(1) for x in differences], axis=0)
    low, high = np.quantile(means, [(1 - level) / 2, (1 + level) / 2])
    return float(low), float(high)


def find_checkpoints(root: Path) -> dict[str, list[Path]]:
    """Return the files `root/ROW/SEED/best.pth` by row. Rows are paired, so all must have the same seeds."""
    checkpoints: dict[str, list[Path]] = {}
    for path in sorted(root.glob("*/*/best.pth")):
        checkpoints.setdefault(path.parent.parent.name, []).append(path)
    if not checkpoints:
        raise SystemExit(f"{root}: has no file ROW/SEED/best.pth")
    seeds = {row: tuple(path.parent.name for path in paths) for row, paths in checkpoints.items()}
    if len(set(seeds.values())) > 1:
        raise SystemExit(f"{root}: every row must have the same seeds, but they are {seeds}")
    return checkpoints


def score_rows(
    predictors: dict[str, list[Predictor]], data_root: Path, set_names: Sequence[str], step: int
) -> tuple[dict[str, RowScores], dict[str, float]]:
    """Return each row's scores and its total seconds. Rows alternate on each image, so they share load."""
    scores: dict[str, RowScores] = {row: [] for row in predictors}
    seconds = dict.fromkeys(predictors, 0.0)
    for set_name in set_names:
        values: dict[str, list] = {row: [] for row in predictors}
        for sample in tqdm(list_validated_samples(find_dataset(data_root, set_name))[::step], disable=None):
            image, mask = read_image(sample.image), read_mask(sample.mask, read_header(sample.image))
            if compute_boundary_accuracy(mask, mask) is None:
                continue
            for row, row_predictors in predictors.items():
                if not seconds[row]:  # Warm-up: the first call compiles kernels.
                    row_predictors[0](image.rgb)
                start = time.perf_counter()
                predictions = [predict(image.rgb) for predict in row_predictors]
                seconds[row] += time.perf_counter() - start
                values[row].append([compute_boundary_accuracy(x, mask) for x in predictions])
        for row, row_values in values.items():
            scores[row].append(np.array(row_values))
    return scores, seconds


def format_ablation_table(
    scores: dict[str, RowScores],
    seconds: dict[str, float],
    set_names: Sequence[str],
    baselines: Sequence[str],
) -> str:
    """A difference is bold if its interval excludes zero. Times are relative to the first baseline's."""

    def format_difference(row: str, baseline: str) -> str:
        if row == baseline:
            return ""
        differences = [(x - y).mean(1) for x, y in zip(scores[row], scores[baseline], strict=True)]
        low, high = compute_paired_interval(differences)
        text = f"{np.mean([x.mean() for x in differences]):+.4f} ({low:+.4f}, {high:+.4f})"
        return f"**{text}**" if low > 0 or high < 0 else text

    header = ["Row", *set_names, "Mean", "By seed", "Time", *(f"Minus {name}" for name in baselines)]
    lines = [list(map(escape_markdown, header))]
    for row, row_scores in scores.items():
        means = np.array([x.mean(0) for x in row_scores])  # (datasets, seeds)
        lines.append(
            [
                escape_markdown(row),
                *(f"{mean:.4f}" for mean in (*means.mean(1), means.mean())),
                ", ".join(f"{mean:.4f}" for mean in means.mean(0)),
                f"{seconds[row] / seconds[baselines[0]]:.2f}",
                *(format_difference(row, baseline) for baseline in baselines),
            ]
        )
    return format_markdown_rows(lines, text_column_count=1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("runs", type=Path, metavar="DIR", help="contains ROW/SEED/best.pth")
    parser.add_argument("--sets", nargs="+", default=["cars", "mattes", "products"], metavar="SET")
    parser.add_argument("--data", type=Path, default="data", metavar="DIR")
    parser.add_argument("--baselines", nargs="+", default=["no_grafting", "cnn"], metavar="ROW")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth sample")
    arguments = parser.parse_args(argv)

    checkpoints = find_checkpoints(arguments.runs)
    if missing := [name for name in arguments.baselines if name not in checkpoints]:
        parser.error(f"--baselines names {missing[0]!r}, and the rows are {', '.join(checkpoints)}")
    predictors = {
        COARSE_ROW: [Predictor(path, coarse_only=True) for path in checkpoints[arguments.baselines[0]]],
        **{row: list(map(Predictor, paths)) for row, paths in checkpoints.items()},
    }
    scores, seconds = score_rows(predictors, arguments.data, arguments.sets, arguments.every)
    print(format_ablation_table(scores, seconds, arguments.sets, arguments.baselines))


if __name__ == "__main__":
    main()
