"""The errors of an alpha matte (Rhemann et al., CVPR 2009), over the full image."""

import cv2
import numpy as np

from wigseg.regions import find_bounding_box

SUM_UNIT = 1000  # Papers print the sums in thousands.
GRADIENT_SIGMA, GRADIENT_RADIUS = 1.4, 4
CONNECTIVITY_THRESHOLDS = np.arange(11) * 0.1  # Rounded as in the reference, where 153/255 < 6 * 0.1.
MIN_CONNECTIVITY_DIFFERENCE = 0.15


def _compute_gradient_magnitude(alpha: np.ndarray) -> np.ndarray:
    """uint8 (H, W) -> float32 (H, W): by Gaussian derivatives of the min-max normalized `alpha`."""
    offsets = np.arange(-GRADIENT_RADIUS, GRADIENT_RADIUS + 1)
    gaussian = np.exp(-(offsets**2) / (2 * GRADIENT_SIGMA**2))
    smoothing, derivative = (kernel / np.linalg.norm(kernel) for kernel in (gaussian, offsets * gaussian))
    alpha = alpha - alpha.min()  # The kernel would amplify the rounding error of an offset.
    derivative /= max(int(alpha.max()), 1)
    dx, dy = (
        cv2.sepFilter2D(alpha, cv2.CV_32F, *kernels, borderType=cv2.BORDER_REPLICATE)
        for kernels in ((derivative, smoothing), (smoothing, derivative))
    )
    np.square(dx, out=dx)
    dx += np.square(dy, out=dy)
    return np.sqrt(dx, out=dx)  # cv2.magnitude rounds differently from call to call.


def _compute_connectivity_error(prediction: np.ndarray, alpha: np.ndarray) -> float:
    common = np.minimum(prediction, alpha)
    left, top, right, bottom = find_bounding_box(cv2.max(prediction, alpha))
    prediction, alpha, common = (x[top:bottom, left:right] for x in (prediction, alpha, common))
    differing = np.flatnonzero(prediction != alpha)  # The other pixels contribute nothing.
    # For each, the last threshold up to which it stays in the largest component of both mattes.
    levels, connected = np.zeros(len(differing)), np.arange(len(differing))
    for threshold in CONNECTIVITY_THRESHOLDS[1:]:
        region = common >= int(np.searchsorted(np.arange(256) / 255, threshold))
        if not len(connected) or not region.any():
            break
        _, labels, stats, _ = cv2.connectedComponentsWithStats(region.view(np.uint8), connectivity=4)
        connected = connected[labels.take(differing[connected]) == 1 + stats[1:, cv2.CC_STAT_AREA].argmax()]
        levels[connected] = threshold
    differences = np.stack([x.take(differing) / 255 - levels for x in (prediction, alpha)])
    differences[differences < MIN_CONNECTIVITY_DIFFERENCE] = 0
    return float(np.abs(differences[0] - differences[1]).sum())


def compute_matting_errors(prediction: np.ndarray, alpha: np.ndarray) -> dict[str, float]:
    """Return SAD, MSE, Grad and Conn of two uint8 (H, W) arrays."""
    predicted_gradient, true_gradient = map(_compute_gradient_magnitude, (prediction, alpha))
    return {
        "SAD": cv2.norm(prediction, alpha, cv2.NORM_L1) / 255 / SUM_UNIT,
        "MSE": cv2.norm(prediction, alpha, cv2.NORM_L2SQR) / 255**2 / alpha.size,
        "Grad": cv2.norm(predicted_gradient, true_gradient, cv2.NORM_L2SQR) / SUM_UNIT,
        "Conn": _compute_connectivity_error(prediction, alpha) / SUM_UNIT,
    }
