"""A qualitative comparison grid: several methods on the images where they disagree most."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from wigseg.errors import WigsegError, escape_control_characters
from wigseg.evaluation.directories import (
    Evaluation,
    EvaluationSample,
    group_by_dataset,
    list_methods,
    load_oriented_sample,
)
from wigseg.evaluation.tables import format_score
from wigseg.regions import downsample_to_long_edge
from wigseg.visualization.figures import (
    ANNOTATION_COLOR,
    create_image_grid,
    draw_border,
    draw_image,
    draw_label,
    use_paper_style,
)

PANEL_WIDTH_INCHES = 1.35
PANEL_LONG_EDGE = 600  # Pixels. A larger image is downsampled to this, and gets a magnified inset.
CROP_SIZE_DIVISOR = 8  # The image's short edge divided by the size of the magnified crop.
INSET_SIZE_RATIO = 0.46  # The inset's size as a fraction of the panel's short edge.
MAX_LABEL_LENGTH = 26  # Characters.


class ImageComparison(NamedTuple):
    """One image, with each method's prediction and score."""

    dataset: str
    samples: dict[str, EvaluationSample]
    scores: dict[str, float]

    @property
    def score_range(self) -> float:
        return max(self.scores.values()) - min(self.scores.values())


def select_max_disagreement_images(
    evaluations: Sequence[Evaluation], key: str, count: int
) -> list[ImageComparison]:
    """Return the `count` images with the largest range of score `key`, round-robin over the datasets."""
    ranked = []
    for dataset_index, (dataset, dataset_evaluations) in enumerate(group_by_dataset(evaluations).items()):
        images: dict[Path, ImageComparison] = {}
        for evaluation in dataset_evaluations:
            for sample, scores in zip(evaluation.samples, evaluation.per_image, strict=True):
                if (score := scores[key]) is not None:
                    image = images.setdefault(sample.mask, ImageComparison(dataset, {}, {}))
                    image.samples[evaluation.method], image.scores[evaluation.method] = sample, score
        compared = sorted(
            (image for image in images.values() if len(image.samples) > 1),
            key=lambda image: -image.score_range,
        )
        ranked += [(rank, dataset_index, image) for rank, image in enumerate(compared)]
    selected = sorted(ranked, key=lambda item: (item[0], -item[2].score_range))[:count]
    return [image for _, _, image in sorted(selected, key=lambda item: item[1])]


def find_max_disagreement_crop(predictions: Sequence[np.ndarray]) -> tuple[int, int, int]:
    """Return (left, top, size) of the square crop in which `predictions` (H, W) differ most."""
    disagreement = downsample_to_long_edge(
        np.maximum.reduce(predictions) - np.minimum.reduce(predictions), PANEL_LONG_EDGE
    )
    shape = np.array(predictions[0].shape)
    crop_size, scale = max(shape.min() // CROP_SIZE_DIVISOR, 1), shape.max() / max(disagreement.shape)
    # A Gaussian kernel centers the crop on the disagreement.
    density = cv2.GaussianBlur(
        disagreement.astype(np.float32), (0, 0), crop_size / scale / 4, borderType=cv2.BORDER_CONSTANT
    )
    center = (np.array(np.unravel_index(density.argmax(), density.shape)) + 0.5) * scale
    top, left = (center - crop_size / 2).clip(0, shape - crop_size).astype(int).tolist()
    return left, top, int(crop_size)


class _Panel(NamedTuple):
    thumbnail: np.ndarray
    crop: np.ndarray | None


class _GridRow(NamedTuple):
    """One row's panels: the image, the ground truth, and then each method's prediction."""

    shape: tuple[int, ...]
    crop_box: tuple[int, int, int] | None
    panels: list[_Panel | None]


def _load_row(comparison: ImageComparison, methods: Sequence[str]) -> _GridRow:
    image, mask, _ = load_oriented_sample(next(iter(comparison.samples.values())))
    predictions = {
        method: load_oriented_sample(sample, with_image=False)[2]
        for method, sample in comparison.samples.items()
    }
    arrays = [image, mask, *map(predictions.get, methods)]
    if max(mask.shape) <= PANEL_LONG_EDGE:
        return _GridRow(
            mask.shape, None, [None if array is None else _Panel(array, None) for array in arrays]
        )
    left, top, crop_size = crop_box = find_max_disagreement_crop(list(predictions.values()))
    crop_slices = np.s_[top : top + crop_size, left : left + crop_size]
    panels = [
        None
        if array is None
        else _Panel(downsample_to_long_edge(array, PANEL_LONG_EDGE), array[crop_slices].copy())
        for array in arrays
    ]
    return _GridRow(mask.shape, crop_box, panels)


def _draw_panel(axes: Axes, panel: _Panel, grid_row: _GridRow) -> None:
    height, width = grid_row.shape
    draw_image(axes, panel.thumbnail, (0, 0, width, height))
    if grid_row.crop_box and panel.crop is not None:
        left, top, crop_size = grid_row.crop_box
        axes.add_patch(
            Rectangle((left, top), crop_size, crop_size, fill=False, color=ANNOTATION_COLOR, linewidth=0.5)
        )
        inset_width, inset_height = (
            INSET_SIZE_RATIO * min(grid_row.shape) / width,
            INSET_SIZE_RATIO * min(grid_row.shape) / height,
        )
        # In the bottom corner that is farther from the crop.
        inset = axes.inset_axes(
            (0 if 2 * left + crop_size > width else 1 - inset_width, 0, inset_width, inset_height),
            xticks=[],
            yticks=[],
        )
        draw_image(inset, panel.crop)
        draw_border(inset, ANNOTATION_COLOR, 0.6)


@use_paper_style()
def draw_comparison_grid(evaluations: Sequence[Evaluation], key: str, count: int) -> Figure:
    """Draw a row per sample: image, ground truth, and each method's prediction with its score `key`."""
    methods, comparisons = list_methods(evaluations), select_max_disagreement_images(evaluations, key, count)
    if not comparisons:
        raise WigsegError(f"--sheet needs an image with a {key} score from two methods, and there is none")
    grid_rows = [_load_row(comparison, methods) for comparison in comparisons]
    first_column = (
        0 if any(grid_row.panels[0] for grid_row in grid_rows) else 1
    )  # Without images, omit their column.
    titles = ["Image", "Ground truth", *map(escape_control_characters, methods)][first_column:]
    heights = [
        PANEL_WIDTH_INCHES * np.clip(grid_row.shape[0] / grid_row.shape[1], 0.4, 1.5)
        for grid_row in grid_rows
    ]
    figure, grid = create_image_grid([PANEL_WIDTH_INCHES] * len(titles), heights)
    for axes_row, comparison, grid_row in zip(grid, comparisons, grid_rows, strict=True):
        scores = [None, None, *map(comparison.scores.get, methods)]
        for axes, panel, score in zip(
            axes_row, grid_row.panels[first_column:], scores[first_column:], strict=True
        ):
            if panel:
                _draw_panel(axes, panel, grid_row)
            else:
                axes.text(0.5, 0.5, "–", ha="center", va="center")
            if score is not None:
                draw_label(axes, f"{key} {format_score(key, score)}")
        draw_label(axes_row[0], _truncate_label(next(iter(comparison.samples.values())).name))
        axes_row[0].set_ylabel(_truncate_label(comparison.dataset))
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(textwrap.fill(title, MAX_LABEL_LENGTH))
    return figure


def _truncate_label(name: str) -> str:
    text = escape_control_characters(name)
    return text if len(text) <= MAX_LABEL_LENGTH else "…" + text[1 - MAX_LABEL_LENGTH :]
