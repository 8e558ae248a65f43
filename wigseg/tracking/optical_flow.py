"""Optical flow between consecutive frames, its residual, and shot boundary detection."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from wigseg.regions import downsample_to_long_edge

MAX_FLOW_SIZE = 432  # The long edge, in pixels, at which flow is estimated.
MIN_FLOW_SIZE = 64  # The image pyramid of DIS needs this many pixels in each dimension.
INCONSISTENCY_WEIGHT = 5  # Gray levels of residual per pixel of forward-backward inconsistency.
NOISE_THRESHOLD = 3  # Gray levels that are subtracted from every residual.
# At a shot boundary, the mean residual is above the first, and the correlation of the high-pass frames below
# the second. On DAVIS it is about 0.7 or more within a sequence, and about 0.3 or less between two.
SHOT_RESIDUAL_THRESHOLD, SHOT_CORRELATION_THRESHOLD = 8, 0.45


def resize_for_flow(rgb: np.ndarray) -> np.ndarray:
    downsampled = downsample_to_long_edge(rgb, MAX_FLOW_SIZE)
    return cv2.resize(downsampled, [max(length, MIN_FLOW_SIZE) for length in downsampled.shape[1::-1]])


class OpticalFlow(NamedTuple):
    """Both fields are at the flow resolution, on the pixel grid of the target frame."""

    displacement: np.ndarray  # (h, w, 2): x and y from each pixel to its position in the source frame.
    residual: np.ndarray  # (h, w): the difference from the warped source frame, in gray levels.

    def warp_image(self, image: np.ndarray) -> np.ndarray:
        """`image` covers the full source frame, at any resolution."""
        displacement, size = self.displacement, image.shape[1::-1]
        if image.shape[:2] != displacement.shape[:2]:
            scale = np.diag(np.divide(size, displacement.shape[1::-1]))
            displacement = cv2.resize(cv2.transform(displacement, scale), size)
        flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
        return cv2.remap(image, displacement, None, flags, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def estimate_optical_flow(source: np.ndarray, target: np.ndarray) -> OpticalFlow:
    """Both frames come from `resize_for_flow`."""
    estimator: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(0)
    estimator.setPatchStride(5)
    estimator.setVariationalRefinementIterations(0)  # It doubles the time, and the masks do not improve.
    target_gray, source_gray = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (target, source))
    flow = OpticalFlow(estimator.calc(target_gray, source_gray, None), np.empty(0))
    red, green, blue = cv2.split(cv2.absdiff(flow.warp_image(source), target))
    residual = cv2.boxFilter(cv2.max(cv2.max(red, green), blue), cv2.CV_32F, (3, 3))
    return flow._replace(residual=np.maximum(residual - NOISE_THRESHOLD, 0))


def add_inconsistency(flow: OpticalFlow, reverse_flow: OpticalFlow) -> OpticalFlow:
    """Add the forward-backward inconsistency, which is large in occluded regions, to the residual."""
    inconsistency = cv2.magnitude(*cv2.split(flow.displacement + flow.warp_image(reverse_flow.displacement)))
    return flow._replace(residual=flow.residual + INCONSISTENCY_WEIGHT * inconsistency)


def is_shot_boundary(source: np.ndarray, target: np.ndarray, flow: OpticalFlow) -> bool:
    """A flash also gives a large residual, but preserves the high frequencies."""
    if flow.residual.mean() <= SHOT_RESIDUAL_THRESHOLD:
        return False
    downsampled = (
        downsample_to_long_edge(image, MAX_FLOW_SIZE // 2).astype(np.float32)
        for image in (flow.warp_image(source), target)
    )
    first, second = ((image - cv2.blur(image, (9, 9))).ravel() for image in downsampled)
    return bool(first @ second <= SHOT_CORRELATION_THRESHOLD * np.linalg.norm(first) * np.linalg.norm(second))
