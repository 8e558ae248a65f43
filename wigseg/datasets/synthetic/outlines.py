"""Exact outlines for synthetic scenes: rough edges, corners, holes, wires and hair."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from wigseg.datasets.synthetic.hair import generate_fur
from wigseg.datasets.synthetic.noise import blur_image, sample_log_uniform, sample_smooth_noise
from wigseg.regions import compute_signed_distance

SUBPIXEL_BITS = 3


class Outline(NamedTuple):
    alpha: np.ndarray  # (H, W) float32 from 0 to 1
    hair_shading: np.ndarray | None  # (H, W) float32: zero-centered; None without hair


def _to_fixed_point(points: np.ndarray) -> np.ndarray:
    return np.rint(points * 2**SUBPIXEL_BITS).astype(np.int32)


def sample_polylines(
    rng: Generator, starts: np.ndarray, angles: np.ndarray, lengths: np.ndarray, curvature: float
) -> np.ndarray:
    """Random curves (n, 9, 2) from the points `starts` (n, 2), as x and y."""
    angle_steps = rng.normal(0, curvature, (len(starts), 1)) + rng.normal(0, curvature / 2, (len(starts), 9))
    headings = angles[:, None] + angle_steps.cumsum(1)
    steps = np.stack([np.cos(headings), np.sin(headings)], axis=-1) * lengths[:, None, None] / 8
    steps[:, 0] = 0
    return starts[:, None] + steps.cumsum(1)


def draw_lines(canvas: np.ndarray, lines: np.ndarray, value: float, width: int = 1) -> None:
    cv2.polylines(canvas, list(_to_fixed_point(lines)), False, (value,), width, cv2.LINE_AA, SUBPIXEL_BITS)


def draw_patch(canvas: np.ndarray, rng: Generator, center: np.ndarray, radius: float, value: int) -> None:
    """A polygon with sharp corners or a rounded blob, often long and thin."""
    is_round = rng.random() < 0.4
    angles = (
        np.linspace(0, 2 * np.pi, 32) if is_round else np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 6)))
    )
    points = (
        radius * (np.cos(angles) + 1j * rng.uniform(0.2, 1) * np.sin(angles)) * np.exp(6.3j * rng.random())
    )
    corners = _to_fixed_point(center + np.stack([points.real, points.imag], axis=-1))
    cv2.fillPoly(canvas, [corners], (value,), cv2.LINE_AA, SUBPIXEL_BITS)


def draw_outline(
    mask: np.ndarray, zoom: float, hair_probability: float, rng: Generator, long_hair: bool = False
) -> Outline:
    """Synthesize the boundary detail that a uint8 `mask` (H, W) lacks after upsampling by `zoom`.

    Args:
        hair_probability: The probability of hair or fur.
        long_hair: Make the fur longer, with more stray hairs.
    """
    distance = blur_image(compute_signed_distance(blur_image(mask, 0.7 * zoom) > 127), max(1.2, 0.5 * zoom))
    if rng.random() < 0.5:
        period = sample_log_uniform(rng, 3, 30)
        distance += period * rng.uniform(0.03, 0.2) * sample_smooth_noise(rng, mask.shape, period)
    canvas = cv2.convertScaleAbs((distance + 0.5).clip(0, 1), alpha=255)
    rows, columns = (np.abs(distance) < 0.5).nonzero()
    if not len(rows):
        return Outline(canvas.astype(np.float32) / 255, None)

    smoothed = blur_image(distance, 4)

    def sample_edge_points(count: int) -> tuple[np.ndarray, np.ndarray]:
        """Random points (n, 2) on the edge, and the angles (n,) of their outward normals."""
        indices = rng.integers(len(rows), size=count)
        y, x = rows[indices], columns[indices]
        gradient_y = smoothed[np.minimum(y + 1, mask.shape[0] - 1), x] - smoothed[np.maximum(y - 1, 0), x]
        gradient_x = smoothed[y, np.minimum(x + 1, mask.shape[1] - 1)] - smoothed[y, np.maximum(x - 1, 0)]
        return np.stack([x, y], axis=-1).astype(float), np.arctan2(-gradient_y, -gradient_x)

    edge_length = len(rows)
    if rng.random() < 0.3:  # Corners, notches and holes.
        for point, angle in zip(*sample_edge_points(rng.poisson(edge_length / 120)), strict=True):
            radius, is_hole = sample_log_uniform(rng, 4, 24), rng.random() < 0.55
            inward = is_hole * radius * rng.uniform(0, 2) * np.array([np.cos(angle), np.sin(angle)])
            draw_patch(canvas, rng, point - inward, radius, 0 if is_hole else 255)
    if rng.random() < 0.15:  # Wires.
        points, angles = sample_edge_points(rng.poisson(edge_length / 120))
        lengths = rng.uniform(20, 140, len(points))
        for wire in sample_polylines(
            rng, points, angles + rng.normal(0, 0.6, len(points)), lengths, rng.uniform(0, 0.12)
        ):
            draw_lines(canvas, wire[None], 255, int(sample_log_uniform(rng, 1, 7)))
    alpha, hair_shading = canvas.astype(np.float32) / 255, np.zeros(mask.shape, np.float32)
    if rng.random() > hair_probability:
        return Outline(alpha, None)
    if is_furry := rng.random() < 0.7:
        alpha, hair_shading = generate_fur(distance, 0.5 if long_hair else 0.3, rng)
        if rng.random() < (0.4 if long_hair else 0.55):
            return Outline(alpha, hair_shading)

    # Single hairs, rooted inside the object, with a common direction.
    length = sample_log_uniform(rng, 8, 70)
    angle_offset = rng.uniform(-1.5, 1.5)
    angle_deviation = sample_log_uniform(rng, 0.08, 0.5)
    curvature, density = sample_log_uniform(rng, 0.02, 0.25), sample_log_uniform(rng, 0.1, 1)
    transmittance, opacity_scale = 1 - alpha, rng.uniform(0.4, 1)
    if is_furry:  # Stray hairs.
        length, density = 2 * length, density / (2 if long_hair else 5)
    for opacity in (0.9, 0.6, 0.35, 0.0):  # The last layer only shades the hair behind the edge.
        points, angles = sample_edge_points(int(edge_length * (density / 2 if opacity else 1)) + 1)
        depth = (
            rng.exponential(0.25 * length * (0.3 + np.cos(angle_offset)) if opacity else 20, (len(points), 1))
            + 1
        )
        points -= depth * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        angles += angle_offset + rng.normal(0, angle_deviation, len(points))
        layer = np.zeros_like(canvas)
        draw_lines(
            layer,
            sample_polylines(rng, points, angles, length * rng.uniform(0.3, 1, len(points)), curvature),
            255,
        )
        coverage = layer.astype(np.float32) / 255
        transmittance *= 1 - np.float32(opacity_scale * opacity) * coverage
        hair_shading += np.float32(rng.normal(0, 1)) * coverage
    return Outline(1 - transmittance, hair_shading)
