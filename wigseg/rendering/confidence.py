"""The confidence of a mask. It reads only the mask, so it applies to every model, backend and prompt.

Along a correct boundary, the uncertain pixels form a thin line. Where the model cannot tell whether a part
belongs to the object, they form a region. `benchmarks.confidence` fits and scores the constants.
"""

import cv2
import numpy as np

from wigseg.errors import WigsegError
from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import downsample_to_long_edge

GRID_SIZE = 256  # The long edge at which a mask is measured, so that its resolution does not matter.
CERTAINTY_MARGIN = 25  # A probability this close to 0 or 255 is certain.
MIN_REGION_WIDTH = 3  # In grid cells. A thinner uncertain region is a boundary.
MIN_UNCERTAINTY = 0.004  # Added to every ratio, since even a certain mask can be wrong.
# The logistic curve of P(IoU ≥ 0.9) over the logarithm of the uncertainty: its midpoint and its slope.
MIDPOINT_UNCERTAINTY, SLOPE = 0.1, 2
MIN_CONFIDENCE = 0.001  # Only an empty mask has 0.
DOUBTFUL_THRESHOLD = 0.5  # A result with a lower confidence should be checked.


def measure_uncertainty(
    mask: np.ndarray, margin: int = CERTAINTY_MARGIN, min_width: int = MIN_REGION_WIDTH
) -> float:
    """The area of the uncertain regions of the uint8 `mask` (H, W), over the object's area."""
    stride = max(max(mask.shape) // (4 * GRID_SIZE), 1)  # Averaging every pixel would slow a large image.
    grid = downsample_to_long_edge(np.ascontiguousarray(mask[::stride, ::stride]), GRID_SIZE)
    is_uncertain = ((grid > margin) & (grid < 255 - margin)).view(np.uint8)
    regions = cv2.morphologyEx(is_uncertain, cv2.MORPH_OPEN, np.ones((min_width, min_width), np.uint8))
    return MIN_UNCERTAINTY + cv2.countNonZero(regions) / max(int((grid > MASK_THRESHOLD).sum()), 1)


def estimate_confidence(mask: np.ndarray) -> float:
    """From 0 to 1, for the foreground probability `mask`, uint8 (H, W). It is 0 if there is no object."""
    if not isinstance(mask, np.ndarray) or mask.dtype != np.uint8 or mask.ndim != 2 or not mask.size:
        raise WigsegError("mask must be a uint8 array (H, W), as a Predictor returns it")
    if mask.max() <= MASK_THRESHOLD:
        return 0.0
    confidence = 1 / (1 + (measure_uncertainty(mask) / MIDPOINT_UNCERTAINTY) ** SLOPE)
    return max(round(confidence, 3), MIN_CONFIDENCE)
