"""The graph, attention and passes figures. Each has one row per point."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from wigseg.explain.probe import AttentionMap, Neighborhood, ProbeWindow
from wigseg.explain.trace import MaskSnapshot
from wigseg.regions import downsample_to_long_edge
from wigseg.selection.prompt import Point
from wigseg.visualization.figures import (
    ANNOTATION_COLOR,
    PANEL_GAP_INCHES,
    create_image_grid,
    draw_border,
    draw_image,
    draw_label,
    use_paper_style,
)

PANEL_SIZE = 1.0  # Inches.
PAGE_WIDTH = 6.8
OVERVIEW_LONG_EDGE = 640  # Pixels.
POINT_COLOR, TILE_COLOR = "#ff3b30", "#1e9bff"
_OUTLINE_EFFECTS = [withStroke(linewidth=1.2, foreground="black")]


def _make_rectangle(box: Sequence[float], **style: Any) -> Rectangle:
    left, top, right, bottom = box
    return Rectangle((left, top), right - left, bottom - top, **style)


def _draw_point(axes: Axes, x: float, y: float) -> None:
    edge_style: dict = {"markeredgecolor": "white", "markeredgewidth": 0.5}
    axes.plot(x, y, "o", color=POINT_COLOR, markersize=4, zorder=4, clip_on=False, **edge_style)


def _draw_overview(axes: Axes, pixels: np.ndarray, shape: Sequence[int]) -> None:
    """Draw a downsampled copy of `pixels`, in the coordinates of an image of this `shape`."""
    draw_image(axes, downsample_to_long_edge(pixels, OVERVIEW_LONG_EDGE), (0, 0, shape[1], shape[0]))
    axes.autoscale(False)


def _draw_crop(axes: Axes, pixels: np.ndarray, box: Sequence[float]) -> None:
    """`box` may extend beyond the image."""
    left, top = (max(int(edge) - 1, 0) for edge in box[:2])
    crop = pixels[top : int(box[3]) + 2, left : int(box[2]) + 2]
    draw_image(axes, crop, (left, top, left + crop.shape[1], top + crop.shape[0]))
    axes.set(xlim=(box[0], box[2]), ylim=(box[3], box[1]))


def _create_point_grid(
    image: np.ndarray, points: Sequence[Point], titles: Sequence[str]
) -> tuple[Figure, np.ndarray]:
    """Create a grid whose first column locates each point. Return the axes of the other columns."""
    overview_width = PANEL_SIZE * np.clip(image.shape[1] / image.shape[0], 0.6, 1.8)
    figure, grid = create_image_grid(
        [overview_width, *[PANEL_SIZE] * len(titles)], [PANEL_SIZE] * len(points)
    )
    overview = downsample_to_long_edge(image, OVERVIEW_LONG_EDGE)
    for axes, point in zip(grid[:, 0], points, strict=True):
        _draw_overview(axes, overview, image.shape)
        _draw_point(axes, *point)
    for axes, title in zip(grid[0], ["Point", *titles], strict=True):
        axes.set_title(title, linespacing=1.15)
    return figure, grid[:, 1:]


def _draw_grid_lines(axes: Axes, window: ProbeWindow) -> None:
    left, top, right, bottom = window.box
    style: dict = {"color": "0.7", "linewidth": 0.25, "alpha": 0.7}
    axes.vlines(range(left, right, window.stride), top, bottom, **style)
    axes.hlines(range(top, bottom, window.stride), left, right, **style)


def _compute_pixel_centers(window: ProbeWindow, positions: np.ndarray | tuple[int, int]) -> np.ndarray:
    """Rows and columns within a window (..., 2) -> x and y in pixels."""
    return np.array(window.box[:2]) + (np.flip(positions, -1) + 0.5) * window.stride


def _draw_neighborhood(axes: Axes, pixels: np.ndarray, neighborhood: Neighborhood) -> None:
    window = neighborhood.window
    (left, top, right, bottom), window_size = window.box, window.size * window.stride
    x, y, radius = (left + right) / 2, (top + bottom) / 2, 0.68 * window_size
    visible_box = x - radius, y - radius, x + radius, y + radius
    _draw_crop(axes, pixels, visible_box)
    _draw_grid_lines(axes, window)
    for dimmed_box in (
        (*visible_box[:3], top),
        (visible_box[0], bottom, *visible_box[2:]),
        (visible_box[0], top, left, bottom),
        (right, top, visible_box[2], bottom),
    ):
        axes.add_patch(
            _make_rectangle(dimmed_box, facecolor="black", alpha=0.4, linewidth=0, antialiased=False)
        )
    axes.add_patch(_make_rectangle(window.box, fill=False, color="white", linewidth=0.7))
    node = _compute_pixel_centers(window, window.local_position)
    neighbors = _compute_pixel_centers(window, neighborhood.neighbors)
    edges = [[node, neighbor] for neighbor in neighbors]
    axes.add_collection(
        LineCollection(edges, color=ANNOTATION_COLOR, linewidth=0.6, path_effects=_OUTLINE_EFFECTS), False
    )
    axes.plot(
        *neighbors.T,
        "o",
        color=ANNOTATION_COLOR,
        markersize=3,
        markeredgecolor="black",
        markeredgewidth=0.3,
        zorder=3,
    )
    _draw_point(axes, *node)


@use_paper_style()
def draw_graph_figure(
    image: np.ndarray,
    points: Sequence[Point],
    pixels: np.ndarray,
    neighborhoods: Sequence[list[Neighborhood]],
) -> Figure:
    """Draw each point's window and nearest neighbors at each stage, on the pass's input `pixels`."""
    titles = [
        f"Stage {stage}{', shifted' if is_shifted else ''}\n{window.size * window.stride} px window"
        for stage, is_shifted, window, _ in neighborhoods[0]
    ]
    figure, grid = _create_point_grid(image, points, titles)
    for row, point_neighborhoods in zip(grid, neighborhoods, strict=True):
        for axes, neighborhood in zip(row, point_neighborhoods, strict=True):
            _draw_neighborhood(axes, pixels, neighborhood)
    return figure


def _pool_mask(mask: np.ndarray, window: ProbeWindow) -> np.ndarray:
    """Average a uint8 `mask` of the pass's size to foreground fractions (rows, columns) in `window`."""
    left, top, right, bottom = window.box
    crop = torch.from_numpy(mask[None, top:bottom, left:right] / 255)
    return F.avg_pool2d(crop, window.stride, ceil_mode=True)[0].numpy()


def _draw_heatmap(
    axes: Axes, values: np.ndarray, colormap: str, max_value: float, box: Sequence[float]
) -> None:
    """Repeats each value as a block of pixels, since PDF viewers blur a very small image."""
    repeat_count = max(256 // max(values.shape), 1)
    blocks = values.repeat(repeat_count, 0).repeat(repeat_count, 1)
    axes.imshow(blocks, colormap, vmin=0, vmax=max_value, extent=(box[0], box[2], box[3], box[1]))


def _add_colorbar(axes: np.ndarray, caption: str) -> None:
    """Add one color bar below the adjacent panels `axes`."""
    width = len(axes) + PANEL_GAP_INCHES / PANEL_SIZE * (len(axes) - 1)
    colorbar_axes = axes[0].inset_axes((0.08, -0.11, width - 0.16, 0.055))
    colorbar = axes[0].figure.colorbar(axes[0].images[0], cax=colorbar_axes, orientation="horizontal")
    colorbar.ax.tick_params(length=1.5, width=0.5, pad=1, labelsize=7)
    colorbar.set_label(caption, labelpad=1, size=7)


@use_paper_style()
def draw_attention_figure(
    image: np.ndarray,
    points: Sequence[Point],
    pixels: np.ndarray,
    attentions: Sequence[AttentionMap],
    mask: np.ndarray,
    mask_name: str,
) -> Figure:
    """Draw each point's grafting attention, and its window's cross-attention matrix beside the mask's."""
    has_matrix = attentions[0].matrix is not None
    titles = ["Window for\ngrafting", "Attention\nof the point", f"{mask_name}\n(pooled)"]
    titles += ["Cross-attention\nmatrix"] * has_matrix + [f"Matrix of the\n{mask_name.lower()}"]
    figure, grid = _create_point_grid(image, points, titles)
    mask = cv2.resize(mask, pixels.shape[1::-1], interpolation=cv2.INTER_AREA)
    max_value = max((attention.weights * attention.weights.size).max() for attention in attentions)
    for row, (window, weights, matrix) in zip(grid, attentions, strict=True):
        _draw_crop(row[0], pixels, window.box)
        _draw_grid_lines(row[0], window)
        fractions = _pool_mask(mask, window)
        _draw_heatmap(row[1], weights * weights.size, "viridis", max_value, window.box)
        _draw_heatmap(row[2], fractions, "gray", 1, window.box)
        for axes in row[:3]:
            _draw_point(axes, *_compute_pixel_centers(window, window.local_position))
        if matrix is not None:
            _draw_heatmap(row[3], matrix, "gray", 1, (0, 0, 1, 1))
        _draw_heatmap(row[-1], np.outer(fractions, fractions), "gray", 1, (0, 0, 1, 1))
        for axes in row[2:]:
            draw_border(axes, "black", 0.4)
    _add_colorbar(grid[-1, 1:2], "multiple of the mean")
    _add_colorbar(grid[-1, 2:], "foreground fraction; in a matrix, the product of two")
    return figure


def _draw_boxes(axes: Axes, snapshot: MaskSnapshot, shape: Sequence[int], line_width: float) -> None:
    boxes = [_make_rectangle(box) for box in snapshot.boxes * np.tile(shape[1::-1], 2)]
    axes.add_collection(
        PatchCollection(boxes, facecolor="none", edgecolor=TILE_COLOR, linewidth=line_width), False
    )


@use_paper_style()
def draw_passes_figure(
    image: np.ndarray, points: Sequence[Point], snapshots: Sequence[MaskSnapshot]
) -> Figure:
    """Draw the mask after each pass with its ROIs or tiles, and a crop around each point."""
    height, width = shape = image.shape[:2]
    panel_width = min(PAGE_WIDTH / (1 + len(snapshots)), 2.0)
    heights = [panel_width * np.clip(height / width, 0.3, 1.5), *[panel_width * 9 / 16] * len(points)]
    figure, grid = create_image_grid([panel_width] * (1 + len(snapshots)), heights)
    half_size = np.array([16, 9]) * min(max(max(shape) / 12, 48) / 16, width / 16, height / 9) / 2
    centers = np.clip(points, half_size, (width, height) - half_size)
    crop_boxes = np.hstack([centers - half_size, centers + half_size])

    panel_images = [image, *(snapshot.mask for snapshot in snapshots)]
    titles = [
        f"Image\n{width}×{height}",
        *(f"{snapshot.name}\n{snapshot.description}" for snapshot in snapshots),
    ]
    for (overview_axes, *crop_axes), panel_image, title in zip(grid.T, panel_images, titles, strict=True):
        overview_axes.set_title(title, linespacing=1.15)
        _draw_overview(overview_axes, panel_image, shape)
        for axes, box in zip(crop_axes, crop_boxes, strict=True):
            _draw_crop(axes, panel_image, box)
            draw_border(axes, "black", 0.4)
    for axes, snapshot in zip(grid[0, 1:], snapshots, strict=True):
        _draw_boxes(axes, snapshot, shape, 0.3 if len(snapshot.boxes) > 9 else 0.7)
    for number, (axes, box) in enumerate(zip(grid[1:, 0], crop_boxes, strict=True), start=1):
        grid[0, 0].add_patch(_make_rectangle(box, fill=False, color=ANNOTATION_COLOR, linewidth=0.6))
        draw_label(grid[0, 0], str(number), (min(box[2] / width, 0.94), 1 - box[1] / height))
        draw_label(axes, str(number))
    return figure
