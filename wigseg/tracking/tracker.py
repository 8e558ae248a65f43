"""Mask propagation between keyframes, which are the only frames that the model segments.

Each pixel has a Kalman filter that is warped by the optical flow. Its state is the mask value and a
variance, which grows with the flow's residual. A keyframe's mask is a measurement. One filter runs forward
and one backward, and a frame's mask is their fusion. No full-resolution frame is buffered here.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple, Self

import cv2
import numpy as np

from wigseg.io.images import DecodedImage, flatten_alpha
from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import downsample_to_long_edge
from wigseg.tracking.optical_flow import (
    OpticalFlow,
    add_inconsistency,
    estimate_optical_flow,
    is_shot_boundary,
    resize_for_flow,
)

# From a keyframe and its propagated mask (H, W), which is None at the start of a shot, to its uint8 mask
# (H, W) and a value that `propagate_masks` returns with the masks that depend on the keyframe.
type SegmentKeyframe[T] = Callable[[DecodedImage, np.ndarray | None], tuple[np.ndarray, T]]

MAX_MASK_SIZE = 1024  # The long edge of propagated masks. The flow is too inexact for more.
MAX_KEYFRAME_INTERVAL = 8  # Frames.
MAX_ACCUMULATED_RESIDUAL = 14.0  # Gray levels around the object. A higher value forces a keyframe.
# A measurement has variance 1. Each frame adds PROCESS_VARIANCE + (residual / RESIDUAL_SCALE)².
PROCESS_VARIANCE, RESIDUAL_SCALE = 0.05, 25.0


class _KalmanState(NamedTuple):
    mask: np.ndarray  # uint8 (h, w)
    variance: np.ndarray  # float32, at the flow resolution.

    def apply_flow(self, flow: OpticalFlow) -> Self:
        added_variance = np.square(flow.residual / np.float32(RESIDUAL_SCALE)) + np.float32(PROCESS_VARIANCE)
        return type(self)(flow.warp_image(self.mask), flow.warp_image(self.variance) + added_variance)

    def fuse_with(self, other: Self | None) -> Self:
        if other is None:
            return self
        weight = other.variance / (self.variance + other.variance)
        mask_weight = cv2.resize(weight, self.mask.shape[::-1])
        mask = cv2.blendLinear(self.mask, other.mask, mask_weight, 1 - mask_weight)
        return type(self)(mask, weight * self.variance)


class _FlowInput(NamedTuple):
    frame: DecodedImage
    resized: np.ndarray  # From `resize_for_flow`.


@dataclass
class _FrameState:
    forward_state: _KalmanState  # From this frame and the earlier ones.
    backward_flow: OpticalFlow | None  # To the previous frame. None at the start of a shot.
    measurement: _KalmanState | None  # In a keyframe.


def _needs_keyframe(residual: np.ndarray, mask: np.ndarray) -> bool:
    """By the mean residual around the object. Without an object, by the worst block, where one may appear."""
    is_object = cv2.resize(mask, residual.shape[::-1]) > MASK_THRESHOLD
    neighborhood = cv2.dilate(is_object.view(np.uint8), np.ones((7, 7), np.uint8))
    value = (
        cv2.mean(residual, neighborhood)[0]
        if neighborhood.any()
        else downsample_to_long_edge(residual, 8).max()
    )
    return bool(value > MAX_ACCUMULATED_RESIDUAL)


def _estimate_flow_pair(
    current: _FlowInput, following: _FlowInput | None
) -> tuple[OpticalFlow, OpticalFlow] | None:
    """The forward and the backward flow, or None at the end of a shot."""
    if following is None or current.frame.rgb.shape != following.frame.rgb.shape:
        return None
    forward_flow = estimate_optical_flow(current.resized, following.resized)
    if is_shot_boundary(current.resized, following.resized, forward_flow):
        return None
    backward_flow = estimate_optical_flow(following.resized, current.resized)
    return add_inconsistency(forward_flow, backward_flow), add_inconsistency(backward_flow, forward_flow)


def _filter_forward[T](
    frames: Iterable[DecodedImage], segment_keyframe: SegmentKeyframe[T]
) -> Iterator[tuple[list[_FrameState], T]]:
    """Yield intervals that each end with a keyframe. The first frame of a shot is an interval by itself."""
    interval: list[_FrameState] = []
    state, forward_flow, backward_flow, residual = None, None, None, np.empty(0)
    inputs = (_FlowInput(frame, resize_for_flow(flatten_alpha(frame))) for frame in frames)
    for current, following in pairwise(chain(inputs, [None])):
        assert current is not None
        next_flows = _estimate_flow_pair(current, following)
        state = state.apply_flow(forward_flow) if state and forward_flow else None
        if forward_flow:
            residual = forward_flow.residual + (forward_flow.warp_image(residual) if interval else 0)
        if (
            state is None
            or next_flows is None
            or len(interval) + 1 >= MAX_KEYFRAME_INTERVAL
            or _needs_keyframe(residual, state.mask)
        ):
            size = current.frame.rgb.shape[1::-1]
            mask, context = segment_keyframe(current.frame, cv2.resize(state.mask, size) if state else None)
            variance = np.ones(current.resized.shape[:2], np.float32)
            measurement = _KalmanState(mask := downsample_to_long_edge(mask, MAX_MASK_SIZE), variance)
            state = state.fuse_with(measurement) if state else measurement
            yield [*interval, _FrameState(state, backward_flow, measurement)], context
            interval = []
        else:
            interval.append(_FrameState(state, backward_flow, None))
        forward_flow, backward_flow = next_flows or (None, None)


def _smooth_backward(interval: list[_FrameState], next_interval: list[_FrameState]) -> list[np.ndarray]:
    """The masks of `interval`, with the backward filter started at the end of `next_interval`."""
    masks, state = [], None
    for index, frame in reversed(list(enumerate(interval + next_interval))):
        if index < len(interval):
            masks.append(frame.forward_state.fuse_with(state).mask)
        state = frame.measurement.fuse_with(state) if frame.measurement else state
        state = state.apply_flow(frame.backward_flow) if state and frame.backward_flow and index else None
    return masks[::-1]


def propagate_masks[T](
    frames: Iterable[DecodedImage], segment_keyframe: SegmentKeyframe[T]
) -> Iterator[tuple[np.ndarray, T]]:
    """Yield each frame's uint8 mask (h, w), at most `MAX_MASK_SIZE` long, and its next keyframe's value.

    It reads `frames` up to two keyframes ahead.
    """
    for current, following in pairwise(chain(_filter_forward(frames, segment_keyframe), [None])):
        assert current is not None
        interval, context = current
        for mask in _smooth_backward(interval, following[0] if following else []):
            yield mask, context
