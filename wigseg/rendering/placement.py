"""Where the object lies in the output: a crop with a margin, or a canvas of a fixed size."""

from math import ceil, floor
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from wigseg.io.bit_depth import convert_bit_depth
from wigseg.io.images import DecodedImage, zero_transparent_pixels
from wigseg.regions import find_bounding_box
from wigseg.rendering.options import RenderOptions

MAX_CROPPED_ALPHA = 8  # A crop may exclude pixels with an alpha up to this.
BORDER_TOLERANCE = 0.002  # Of the image's long edge. A mask can end this far before the image does.
TRUNCATION_DEPTH = 0.03  # Of the object's long edge: where its width is compared with that at the border.
MIN_TRUNCATED_WIDTH_RATIO = 0.5  # A round object that only touches the border is narrower there.
_EPSILON = 1e-6
_FILTER_RADIUS = 2  # Of the bicubic filter, in pixels of the coarser grid.


class AxisPlacement(NamedTuple):
    """Along one axis, the source coordinate x goes to `scale` * x + `offset`."""

    length: int  # Of the output.
    offset: float = 0
    scale: float = 1
    margins: tuple[int, int] = (0, 0)  # Before and after the object, at least.

    def find_covered_range(self, source_length: int) -> tuple[int, int]:
        """The start and stop of the output pixels that lie within the source."""
        stop = floor(self.scale * source_length + self.offset + _EPSILON)
        return max(ceil(self.offset - _EPSILON), 0), min(stop, self.length)

    def find_source_window(self, source_length: int) -> tuple[slice, float, float]:
        """The source pixels that resampling reads, and the covered range in their coordinates."""
        start, stop = ((x - self.offset) / self.scale for x in self.find_covered_range(source_length))
        radius = _FILTER_RADIUS * max(1 / self.scale, 1)
        first, last = max(floor(start - radius), 0), min(ceil(stop + radius), source_length)
        return slice(first, last), max(start - first, 0), min(stop, last) - first


class Placement(NamedTuple):
    """The mapping from an image to the output."""

    rows: AxisPlacement
    columns: AxisPlacement

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.length, self.columns.length

    @property
    def is_scaled(self) -> bool:
        return any(axis.scale != 1 for axis in self)

    def locate_source(self, source_shape: tuple[int, ...]) -> tuple[float, float, float, float]:
        """The source's (left, top, right, bottom) in the output's pixels."""
        (height, width), (rows, columns) = source_shape, self
        left, top = columns.offset, rows.offset
        return left, top, left + columns.scale * width, top + rows.scale * height

    def _resample(self, plane: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """(H, W), times any `weight` (H, W) -> float32 on the covered output pixels, antialiased."""
        (rows, top, bottom), (columns, left, right) = map(AxisPlacement.find_source_window, self, plane.shape)
        values = plane[rows, columns].astype(np.float32)
        if weight is not None:
            values *= weight[rows, columns]
        size = [stop - start for start, stop in map(AxisPlacement.find_covered_range, self, plane.shape)]
        # OpenCV has no antialiased resize of a box with fractional corners.
        resized = Image.fromarray(values).resize(
            (size[1], size[0]), Image.Resampling.BICUBIC, (left, top, right, bottom)
        )
        return np.asarray(resized)

    def _pad(self, covered: np.ndarray, source_shape: tuple[int, ...], border_type: int) -> np.ndarray:
        if covered.shape[:2] == self.shape:
            return covered
        (top, bottom), (left, right) = map(AxisPlacement.find_covered_range, self, source_shape)
        height, width = self.shape
        return cv2.copyMakeBorder(covered, top, height - bottom, left, width - right, border_type)

    def place_array(self, pixels: np.ndarray, border_type: int = cv2.BORDER_CONSTANT) -> np.ndarray:
        """uint8 or uint16 (H, W) or (H, W, C) -> the output's size. Beyond the source it is 0 by default."""
        if self.is_scaled:
            covered = cv2.merge([_round_to(self._resample(x), pixels.dtype) for x in cv2.split(pixels)])
        else:
            rows, columns = (
                slice(*(x - round(axis.offset) for x in axis.find_covered_range(length)))
                for axis, length in zip(self, pixels.shape, strict=False)
            )
            covered = pixels[rows, columns]
        return self._pad(covered, pixels.shape, border_type)

    def place_image(self, image: DecodedImage) -> DecodedImage:
        """Colors are resampled with premultiplied alpha, so transparent pixels do not darken the edge."""
        if image.alpha is None or not self.is_scaled:
            alpha = None if image.alpha is None else self.place_array(image.alpha)
            return image._replace(rgb=self.place_array(image.rgb), alpha=alpha)
        coverage = self._resample(image.alpha)
        divisor = np.maximum(coverage, np.float32(_EPSILON))
        planes = (self._resample(image.rgb[..., index], image.alpha) / divisor for index in range(3))
        rgb, alpha = (
            cv2.merge([_round_to(x, image.rgb.dtype) for x in planes]),
            _round_to(coverage, image.rgb.dtype),
        )
        is_visible = convert_bit_depth(alpha, np.uint8)
        rgb, alpha = (
            self._pad(zero_transparent_pixels(x, is_visible), image.alpha.shape, cv2.BORDER_CONSTANT)
            for x in (rgb, alpha)
        )
        return image._replace(rgb=rgb, alpha=alpha)


def _round_to(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.rint(values).clip(0, np.iinfo(dtype).max).astype(dtype)


def _find_truncated_sides(is_visible: np.ndarray, object_length: int) -> tuple[bool, bool]:
    """Whether the object continues beyond the first and the last row of the bool `is_visible` (H, W)."""
    outer = min(round(BORDER_TOLERANCE * max(is_visible.shape)), len(is_visible) // 4)
    inner = min(outer + max(round(TRUNCATION_DEPTH * object_length), 2), len(is_visible) - 1)
    before, after = (
        bool(rows[outer].sum() >= max(MIN_TRUNCATED_WIDTH_RATIO * rows[inner].sum(), 1))
        for rows in (is_visible, is_visible[::-1])
    )
    return before, after


def _fit_axis(
    length: int, extent: range, truncated_sides: tuple[bool, bool], margin: int, scale: float
) -> AxisPlacement:
    """Center the object's `extent`. If one side of it is truncated, that side stays at the edge."""
    object_length = max(round(scale * len(extent)), 1)
    slack, (is_start_truncated, is_stop_truncated) = length - object_length, truncated_sides
    start = slack // 2 if is_start_truncated == is_stop_truncated else 0 if is_start_truncated else slack
    scale = object_length / len(extent)  # Both ends of the object then lie on pixel boundaries.
    margins = (0 if is_start_truncated else margin, 0 if is_stop_truncated else margin)
    return AxisPlacement(length, start - scale * extent.start, scale, margins)


def compute_placement(alpha: np.ndarray, options: RenderOptions, can_pad: bool = True) -> Placement:
    """The placement that `options.crop` and `options.size` give the object in the uint8 `alpha` (H, W).

    Args:
        can_pad: Whether a crop's margin may extend beyond the image.
    """
    full_image = Placement(*map(AxisPlacement, alpha.shape))
    if options.margin is None:
        return full_image
    is_visible = alpha > MAX_CROPPED_ALPHA
    left, top, right, bottom = find_bounding_box(is_visible)
    if not right and options.canvas_shape is None:
        return full_image
    extents = (range(top, bottom), range(left, right)) if right else tuple(map(range, alpha.shape))
    object_length = max(map(len, extents))
    margin = options.compute_margin_pixels(object_length)
    truncated_sides = [_find_truncated_sides(x, object_length) for x in (is_visible, is_visible.T)]
    if options.canvas_shape:
        axes = list(zip(options.canvas_shape, extents, truncated_sides, strict=True))
        scale = min((length - margin * sides.count(False)) / len(extent) for length, extent, sides in axes)
        return Placement(*(_fit_axis(length, extent, sides, margin, scale) for length, extent, sides in axes))
    crops = []
    for length, extent, sides in zip(alpha.shape, extents, truncated_sides, strict=True):
        before, after = (0 if is_truncated else margin for is_truncated in sides)
        if options.shows_source_background or not can_pad:
            before, after = min(before, extent.start), min(after, length - extent.stop)
        crops.append(AxisPlacement(before + len(extent) + after, before - extent.start, 1, (before, after)))
    return Placement(*crops)
