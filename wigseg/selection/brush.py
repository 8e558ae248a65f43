"""Brush strokes whose boundary the detail branch snaps to a nearby edge of the image."""

import cv2
import numpy as np

from wigseg.io.masks import MASK_THRESHOLD
from wigseg.regions import compute_distance_to, compute_signed_distance, find_roi
from wigseg.runtime.backend import Backend
from wigseg.selection.corrections import Correction
from wigseg.selection.geometry import CONFIDENT_THRESHOLD
from wigseg.selection.prompt import Point

SNAP_RATIO = 0.5  # The distance by which a stroke's boundary may move, as a fraction of its radius.
MAX_SNAP_DISTANCE = 1 / 50  # Of the image's long edge.
CROP_MARGIN = 8  # In snap distances.
# The detail branch moves a boundary by only a few pixels, so the crop is resized until the snap distance has
# these lengths: the first in the pass that finds the edge, and the second in the pass that sharpens it.
COARSE_SNAP_PIXELS, FINE_SNAP_PIXELS = 4, 12
PRIOR_LOGIT = 3  # At the snap distance. With a saturated prior, the model keeps the stroke's boundary.
# Over this range of contrast across the stroke's boundary, of 255, the snap distance rises from 0.
MIN_CONTRAST, MAX_CONTRAST = 4, 14
EDGE_GAIN = 4  # Steepens the upsampled probability.


def _draw_stroke(shape: tuple[int, ...], points: tuple[Point, ...], radius: float) -> np.ndarray:
    """bool (H, W): the pixels within `radius` of the path through `points`."""
    path = np.floor([points[0], *points]).astype(np.int32)  # A path of one point needs a segment too.
    thickness = min(max(round(2 * radius), 1), 2**15 - 1)  # OpenCV's limit.
    return cv2.polylines(np.zeros(shape, np.uint8), [path], False, (1,), thickness).view(bool)


def _resize_by(image: np.ndarray, scale: float) -> np.ndarray:
    size = [max(round(length * min(scale, 1)), 1) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _predict_snapped_mask(
    backend: Backend, rgb: np.ndarray, foreground: np.ndarray, snap_distance: float
) -> np.ndarray:
    """uint8 (H, W): `foreground`, with its boundary moved to an edge of `rgb`."""
    pixels = _resize_by(rgb, FINE_SNAP_PIXELS / snap_distance)
    snap_pixels = min(snap_distance, FINE_SNAP_PIXELS)
    region = cv2.resize(foreground.view(np.uint8), pixels.shape[1::-1]).view(bool)
    prior_logits = (compute_signed_distance(region) * PRIOR_LOGIT / snap_pixels).astype(np.float32)
    coarse_size = max(round(max(region.shape) * COARSE_SNAP_PIXELS / snap_pixels), 1)
    passes = (coarse_size,) if snap_pixels > 1.5 * COARSE_SNAP_PIXELS else ()
    mask = backend.predict_mask(pixels, None, prior_logits, passes=passes, second_look=False, resize=None)
    mask = cv2.resize(mask, rgb.shape[1::-1])
    return cv2.addWeighted(mask, EDGE_GAIN, mask, 0, (1 - EDGE_GAIN) * 127.5)


def _compute_snap_limit(rgb: np.ndarray, depth: np.ndarray, snap_distance: float) -> np.ndarray:
    """float32 (H, W): how far the stroke's boundary may move. On a uniform area, it stays as painted.

    Args:
        depth: float32 (H, W), the signed distance to that boundary, positive inside.
    """
    scale, sigma = COARSE_SNAP_PIXELS / snap_distance, min(snap_distance, COARSE_SNAP_PIXELS)
    colors, depth = _resize_by(rgb, scale).astype(np.float32), _resize_by(depth, scale)
    means = []
    for region in (depth > snap_distance / 2, depth < -snap_distance):
        weights = region.astype(np.float32)
        total, weight = (cv2.GaussianBlur(x, (0, 0), sigma) for x in (colors * weights[..., None], weights))
        means.append(total / np.maximum(weight, 1e-9)[..., None])
    contrast = np.abs(means[0] - means[1]).max(2)
    freedom = ((contrast - MIN_CONTRAST) / (MAX_CONTRAST - MIN_CONTRAST)).clip(0, 1)
    return snap_distance * cv2.resize(cv2.GaussianBlur(freedom, (0, 0), sigma), rgb.shape[1::-1])


def apply_stroke(backend: Backend, rgb: np.ndarray, mask: np.ndarray, stroke: Correction) -> np.ndarray:
    """Return uint8 `mask` (H, W) after `stroke`. No value falls for 'restore', or rises for 'erase'."""
    assert stroke.radius
    snap_distance = min(SNAP_RATIO * stroke.radius, max(MAX_SNAP_DISTANCE * max(mask.shape), 1))
    is_erasing = stroke.tool == "erase"
    coverage = ~mask if is_erasing else mask.copy()  # Either tool raises this.
    painted = _draw_stroke(mask.shape, stroke.points, stroke.radius)
    changed = painted & (coverage <= CONFIDENT_THRESHOLD)
    if roi := find_roi(changed, round(CROP_MARGIN * snap_distance) + 1):
        depth = compute_signed_distance(painted[roi]).astype(np.float32)
        target = painted[roi] | (coverage[roi] > MASK_THRESHOLD)
        snapped = _predict_snapped_mask(backend, rgb[roi], target != is_erasing, snap_distance)
        can_snap = np.abs(depth) <= _compute_snap_limit(rgb[roi], depth, snap_distance)
        can_snap &= compute_distance_to(changed[roi]) <= snap_distance
        paint = np.where(can_snap, ~snapped if is_erasing else snapped, painted[roi] * np.uint8(255))
        coverage[roi] = np.maximum(coverage[roi], paint)
    return ~coverage if is_erasing else coverage
