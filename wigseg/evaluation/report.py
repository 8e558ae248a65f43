"""One self-contained HTML page that compares methods."""

import base64
import heapq
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import cv2
import jinja2
import numpy as np

from wigseg.errors import escape_control_characters
from wigseg.evaluation.directories import Evaluation, EvaluationSample, group_by_dataset, load_oriented_sample
from wigseg.evaluation.error_maps import get_line_style, render_panels
from wigseg.evaluation.region import THRESHOLDS
from wigseg.evaluation.scores import LOWER_IS_BETTER
from wigseg.evaluation.tables import format_score, is_best
from wigseg.regions import downsample_to_long_edge

WORST_IMAGE_COUNT = 8
THUMBNAIL_LONG_EDGE = 280


def _encode_data_url(rgb: np.ndarray) -> str:
    encoded = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
    return "data:image/jpeg;base64," + base64.b64encode(encoded.data).decode()


def _render_thumbnails(sample: EvaluationSample) -> dict[str, str]:
    image, mask, prediction = load_oriented_sample(sample)
    thumbnails = {} if image is None else {"image": downsample_to_long_edge(image, THUMBNAIL_LONG_EDGE)}
    thumbnails |= zip(
        ("mask", "prediction", "errors"), render_panels(mask, prediction, THUMBNAIL_LONG_EDGE), strict=True
    )
    return {title: _encode_data_url(thumbnail) for title, thumbnail in thumbnails.items()}


def _format_svg_points(x: np.ndarray, y: np.ndarray) -> str:
    """Return the SVG `points` attribute for a plot of 300 by 200."""
    return " ".join(
        f"{300 * x_value:.1f},{200 * (1 - y_value):.1f}" for x_value, y_value in zip(x, y, strict=True)
    )


def _build_method_context(evaluation: Evaluation, method_index: int, keys: Sequence[str]) -> dict[str, Any]:
    curves, (color, dashes) = evaluation.summary.compute_curves(), get_line_style(method_index)
    samples = zip(evaluation.samples, evaluation.per_image, strict=True)
    worst = heapq.nsmallest(WORST_IMAGE_COUNT, samples, key=lambda item: item[1]["Sm"] or 0)
    return {
        "row": evaluation.to_row(keys),
        "color": color,
        "dashes": " ".join(f"{1.5 * length:g}" for length in dashes) or "none",
        "pr": _format_svg_points(curves.recall, curves.precision),
        "f": _format_svg_points(THRESHOLDS / 255, curves.f_measure),
        "worst": [
            {"name": sample.name, "scores": scores, "thumbnails": _render_thumbnails(sample)}
            for sample, scores in worst
        ],
    }


def render_html_report(evaluations: Sequence[Evaluation], keys: Sequence[str]) -> str:
    """Return the page, whose tables have the metrics `keys`."""
    datasets = {
        name: [
            _build_method_context(evaluation, method_index, keys)
            for method_index, evaluation in enumerate(members)
            if evaluation.samples
        ]
        for name, members in group_by_dataset(evaluations).items()
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["escape_control_characters"] = escape_control_characters
    template = environment.from_string(files("wigseg.evaluation").joinpath("report.html").read_text("utf-8"))
    rows = [evaluation.to_row(keys) for evaluation in evaluations]
    return template.render(
        datasets=datasets,
        rows=rows,
        format_score=format_score,
        is_best=is_best,
        lower_is_better=LOWER_IS_BETTER,
    )
