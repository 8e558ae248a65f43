"""Precision against recall and the F-measure against the threshold, as a figure and as CSV."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from wigseg.errors import escape_control_characters
from wigseg.evaluation.directories import Evaluation, group_by_dataset, list_methods
from wigseg.evaluation.error_maps import get_line_style
from wigseg.evaluation.region import THRESHOLDS, Curves
from wigseg.evaluation.tables import format_csv
from wigseg.visualization.figures import use_paper_style

PLOT_SIZE_INCHES = (2.25, 1.95)
MAX_COLUMN_COUNT = 5


def format_curves_csv(evaluations: Sequence[Evaluation]) -> str:
    """Return CSV with a row for each dataset, method and threshold."""
    rows = [
        [evaluation.dataset, evaluation.method, threshold, *values]
        for evaluation in evaluations
        if evaluation.samples
        for threshold, values in enumerate(np.transpose(evaluation.summary.compute_curves())[::-1].tolist())
    ]
    return format_csv([["dataset", "method", "threshold", *Curves._fields], *rows])


def _compute_axis_limits(curves: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the curves' range without their steep ends, which would make good methods overlap."""
    low, high = min(np.quantile(curve, 0.02) for curve in curves), max(curve[:-1].max() for curve in curves)
    span = max(high - low, 0.005)
    return max(low - 0.15 * span, 0), min(high + 0.08 * span, 1 + 0.02 * span)


def _plot_dataset(
    pr_axes: Axes, f_axes: Axes, evaluations: Sequence[Evaluation], styles: dict[str, dict]
) -> None:
    curves = {
        evaluation.method: evaluation.summary.compute_curves()
        for evaluation in evaluations
        if evaluation.samples
    }
    for method, curve in curves.items():
        pr_axes.plot(curve.recall, curve.precision, **styles[method])
        f_axes.plot(THRESHOLDS, curve.f_measure, **styles[method])
    precisions, recalls, f_measures, _ = zip(*curves.values(), strict=True)
    pr_axes.set(
        xlabel="Recall",
        ylabel="Precision",
        xlim=_compute_axis_limits(recalls),
        ylim=_compute_axis_limits(precisions),
    )
    f_axes.set(xlabel="Threshold", ylabel="F-measure", xlim=(0, 255), ylim=_compute_axis_limits(f_measures))
    for axes in (pr_axes, f_axes):
        axes.set_title(escape_control_characters(evaluations[0].dataset), fontsize=9)
        axes.grid(color="0.9", linewidth=0.4)
        axes.tick_params(length=2, width=0.5, pad=2)
        axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
        axes.ticklabel_format(useOffset=False)


@use_paper_style()
def draw_curves(evaluations: Sequence[Evaluation]) -> Figure:
    """Draw both plots for each dataset, and one legend. The first method is drawn on top."""
    datasets = group_by_dataset(evaluations)
    styles: dict[str, dict] = {}
    for index, method in enumerate(list_methods(evaluations)):
        color, dashes = get_line_style(index)
        styles[method] = {"color": color, "dashes": dashes, "linewidth": 1.1, "zorder": 2 + 1 / (1 + index)}
    block_count = -(-len(datasets) // MAX_COLUMN_COUNT)
    row_count, column_count = (
        (2 * block_count, -(-len(datasets) // block_count)) if len(datasets) > 1 else (1, 2)
    )
    figure = Figure(
        (PLOT_SIZE_INCHES[0] * column_count, PLOT_SIZE_INCHES[1] * row_count), layout="constrained"
    )
    for index, dataset_evaluations in enumerate(datasets.values()):
        pr_index = index + index // column_count * column_count + 1
        f_index = pr_index + (column_count if row_count > 1 else 1)
        _plot_dataset(
            figure.add_subplot(row_count, column_count, pr_index),
            figure.add_subplot(row_count, column_count, f_index),
            dataset_evaluations,
            styles,
        )
    figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        list(map(escape_control_characters, styles)),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=0,
        ncols=min(len(styles), 2 * column_count),
        frameon=False,
    )
    return figure
