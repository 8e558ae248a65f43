"""Error maps of predictions, and the line styles that distinguish methods."""

import cv2
import numpy as np

from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import downsample_to_long_edge

# Distinguishable with every common type of color blindness.
FALSE_POSITIVE_COLOR, FALSE_NEGATIVE_COLOR = (230, 110, 20), (60, 160, 255)
LINE_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
LINE_DASHES = ((), (4, 1.5), (1.2, 1.2), (5, 1.2, 1.2, 1.2))


def get_line_style(method_index: int) -> tuple[str, tuple[float, ...]]:
    """Return the color and dash pattern of a method's curves. Dashes work in grayscale print."""
    return LINE_COLORS[method_index % len(LINE_COLORS)], LINE_DASHES[method_index % len(LINE_DASHES)]


def render_panels(mask: np.ndarray, prediction: np.ndarray, long_edge: int) -> list[np.ndarray]:
    """Return the mask, the prediction and the error map as downsampled RGB, from two uint8 (H, W)."""
    binary_mask = cv2.threshold(mask, MASK_THRESHOLD, 255, cv2.THRESH_BINARY)[1]
    errors = [
        downsample_to_long_edge(cv2.subtract(*operands), long_edge)
        for operands in ((prediction, binary_mask), (binary_mask, prediction))
    ]
    # The square root keeps thin errors visible after downsampling.
    error_map = np.sqrt(np.stack(errors, axis=-1) / 255) @ np.array(
        [FALSE_POSITIVE_COLOR, FALSE_NEGATIVE_COLOR]
    )
    gray_panels = [
        cv2.cvtColor(downsample_to_long_edge(image, long_edge), cv2.COLOR_GRAY2RGB)
        for image in (mask, prediction)
    ]
    return [*gray_panels, error_map.clip(0, 255).astype(np.uint8)]


def render_comparison(
    image: np.ndarray, mask: np.ndarray, prediction: np.ndarray, long_edge: int = 512
) -> np.ndarray:
    """Return the image, mask, prediction and error map side by side, as uint8 RGB."""
    panels = [downsample_to_long_edge(image, long_edge), *render_panels(mask, prediction, long_edge)]
    return np.hstack([np.pad(panel, ((2, 2), (2, 2), (0, 0)), constant_values=128) for panel in panels])
