"""Style, layout and file output of publication-quality figures."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from wigseg.io.provenance import Provenance
from wigseg.io.results import write_result

_JPEG_OPTIONS = {"pil_kwargs": {"quality": 85, "optimize": True}}
# Omitting the creation date makes the output reproducible.
_SAVE_OPTIONS: dict[str, dict] = {
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {},
    "jpg": _JPEG_OPTIONS,
    "jpeg": _JPEG_OPTIONS,
}
FIGURE_SUFFIXES = tuple(f".{file_type}" for file_type in _SAVE_OPTIONS)
DPI = 300
PANEL_GAP_INCHES = 0.04
ANNOTATION_COLOR = "#ffd21f"  # For overlays on images and masks.
_PAPER_STYLE = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # Both ship with matplotlib; the first resembles Times.
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titlepad": 3,
    "axes.labelpad": 3,
    "axes.linewidth": 0.5,
    "text.parse_math": False,  # Names may contain dollar signs.
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
}


@contextmanager
def use_paper_style() -> Iterator[None]:
    """Apply the paper style. The user's rcParams are ignored, since they could pass names to TeX."""
    with matplotlib.style.context(["default", _PAPER_STYLE]):
        yield


def create_image_grid(widths: Sequence[float], heights: Sequence[float]) -> tuple[Figure, np.ndarray]:
    """Return a figure and its frameless axes (rows, columns). `widths` and `heights` are in inches."""
    figure = Figure(
        (
            sum(widths) + PANEL_GAP_INCHES * (len(widths) - 1),
            sum(heights) + PANEL_GAP_INCHES * (len(heights) - 1),
        )
    )
    layout = {"left": 0, "right": 1, "bottom": 0, "top": 1}
    gaps = {"wspace": PANEL_GAP_INCHES / np.mean(widths), "hspace": PANEL_GAP_INCHES / np.mean(heights)}
    grid = figure.subplots(
        len(heights),
        len(widths),
        squeeze=False,
        width_ratios=widths,
        height_ratios=heights,
        subplot_kw={"xticks": [], "yticks": [], "frame_on": False},
        gridspec_kw=layout | gaps,
    )
    return figure, grid


def draw_image(axes: Axes, pixels: np.ndarray, box: Sequence[float] | None = None) -> None:
    """Draw uint8 gray (H, W) or RGB (H, W, 3), optionally scaled to `box` (left, top, right, bottom)."""
    left, top, right, bottom = (0, 0, *pixels.shape[1::-1]) if box is None else box
    axes.imshow(pixels, "gray", vmin=0, vmax=255, extent=(left, right, bottom, top))


def draw_border(axes: Axes, color: str, line_width: float) -> None:
    axes.set_frame_on(True)
    axes.spines[:].set(color=color, linewidth=line_width)


def draw_label(axes: Axes, text: str, corner: tuple[float, float] = (0, 1)) -> None:
    """Draw small text on a dark box. `corner` is its top left, in fractions of the axes."""
    text_box = {"facecolor": "black", "alpha": 0.6, "linewidth": 0, "pad": 1}
    style: dict = {"va": "top", "color": "white", "size": 6, "bbox": text_box}
    axes.annotate(text, corner, (1.5, -1.5), "axes fraction", "offset points", **style)


@use_paper_style()
def write_figure(path: Path, figure: Figure, provenance: Provenance, overwrite: bool = False) -> None:
    """Write `figure` in the format of the suffix of `path`, one of `FIGURE_SUFFIXES`."""
    file_type, content = path.suffix[1:].lower(), BytesIO()
    for image in figure.findobj(AxesImage):  # A PDF then embeds the images without resampling.
        image.set_interpolation("none" if file_type == "pdf" else "antialiased")
    options = _SAVE_OPTIONS[file_type]
    figure.savefig(content, format=file_type, dpi=DPI, bbox_inches="tight", pad_inches=0.02, **options)
    write_result(path, content.getvalue(), provenance, overwrite)
