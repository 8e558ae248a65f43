"""Straps, rods, fringes, wheels, meshes and branches, drawn onto a real object with exact masks.

Points are complex numbers x + iy, in pixels. A curve is an array (n,) of them.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from wigseg.datasets.synthetic.noise import alpha_blend, blur_image, sample_log_uniform, sample_smooth_noise
from wigseg.datasets.synthetic.outlines import draw_lines, sample_polylines
from wigseg.io.masks import MASK_THRESHOLD

SUPERSAMPLING = 2
MIN_CONTOUR_LENGTH = 80
Stroke = tuple[np.ndarray, float]  # Curves (m, n) and their width in pixels.


class Boundary:
    """An object's outer contour, with the outward normal at each point."""

    def __init__(self, contour: np.ndarray) -> None:
        self.points = contour[:, 0, 0] + 1j * contour[:, 0, 1]
        tangents = np.roll(self.points, -8) - np.roll(self.points, 8)
        self.normals = np.exp(1j * np.angle(1j * tangents))
        self.object_size = float(np.sqrt(max(cv2.contourArea(contour), 400)))

    def sample_anchors(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points just inside the object, so that a part is attached, and their outward normals."""
        normals = self.normals[indices % len(self.points)]
        return self.points[indices % len(self.points)] - 3 * normals, normals


def _bend_lines(
    rng: Generator, starts: np.ndarray, directions: np.ndarray, lengths: np.ndarray, curvature: float
) -> np.ndarray:
    lines = sample_polylines(
        rng, np.stack([starts.real, starts.imag], -1), np.angle(directions), lengths, curvature
    )
    return lines[..., 0] + 1j * lines[..., 1]


def _sample_straps(boundary: Boundary, index: int, rng: Generator) -> list[Stroke]:
    span = int(len(boundary.points) * rng.uniform(0.03, 0.25))
    (start, end), normals = boundary.sample_anchors(np.array([index, index + span]))
    first, second = normals * np.exp(1j * rng.normal(0, 0.4, 2)) * boundary.object_size * rng.uniform(0.2, 1)
    t = np.linspace(0, 1, 32)
    curve = (1 - t) ** 2 * ((1 + 2 * t) * start + 3 * t * first) + t**2 * (
        (3 - 2 * t) * end + 3 * (1 - t) * second
    )
    return [(curve[None], sample_log_uniform(rng, 1, 8))]


def _sample_rods(boundary: Boundary, index: int, rng: Generator) -> list[Stroke]:
    count = rng.integers(1, 6)
    starts, normals = boundary.sample_anchors(index + rng.integers(len(boundary.points) // 3, size=count))
    directions = normals * np.exp(1j * rng.normal(0, 0.4, count))
    lengths = boundary.object_size * sample_log_uniform(rng, 0.15, 1) * rng.uniform(0.7, 1, count)
    curves = _bend_lines(rng, starts, directions, lengths, curvature=0.15 * int(rng.integers(2)))
    return [(curves, sample_log_uniform(rng, 0.8, 5))]


def _sample_fringe(boundary: Boundary, index: int, rng: Generator) -> list[Stroke]:
    width = sample_log_uniform(rng, 1, 5)
    span = len(boundary.points) * rng.uniform(0.05, 0.25)
    offsets = np.arange(0, span, width * rng.uniform(1.3, 3)).astype(int)
    starts, normals = boundary.sample_anchors(index + offsets)
    directions = normals.mean() * np.exp(1j * rng.normal(rng.normal(0, 0.3), 0.05, len(starts)))
    lengths = boundary.object_size * rng.uniform(0.1, 0.5) * rng.uniform(0.8, 1, len(starts))
    return [(_bend_lines(rng, starts, directions, lengths, rng.uniform(0, 0.05)), width)]


def _map_to_boundary(boundary: Boundary, index: int, rng: Generator) -> Callable[[np.ndarray], np.ndarray]:
    """A map from the unit square or disk to a foreshortened copy that overlaps the object at `index`."""
    (anchor,), (normal,) = boundary.sample_anchors(np.array([index]))
    radius, aspect = boundary.object_size * rng.uniform(0.15, 0.5), sample_log_uniform(rng, 0.5, 1.5)
    offset, shear = rng.uniform(0.2, 0.85), rng.normal(0, 0.2)
    return lambda z: anchor + normal * radius * (z.real + offset + 1j * aspect * (z.imag + shear * z.real))


def _sample_wheel(boundary: Boundary, index: int, rng: Generator) -> list[Stroke]:
    transform = _map_to_boundary(boundary, index, rng)
    rim = np.exp(1j * np.linspace(0, 2 * np.pi, 48))
    ends = np.exp(1j * (np.linspace(0, 2 * np.pi, rng.integers(3, 18), endpoint=False) + rng.random()))
    spokes = np.stack([0 * ends, ends], axis=1)
    return [
        (transform(rim[None]), sample_log_uniform(rng, 2, 8)),
        (transform(spokes), sample_log_uniform(rng, 0.8, 3)),
    ]


def _sample_mesh(boundary: Boundary, index: int, rng: Generator) -> list[Stroke]:
    transform, ends = _map_to_boundary(boundary, index, rng), np.array([-1, 1])
    rows, columns = (np.linspace(-1, 1, int(sample_log_uniform(rng, 2, 14)))[:, None] for _ in range(2))
    bars = np.concatenate([ends + 1j * rows, columns + 1j * ends])
    frame = np.array([[-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j, -1 - 1j]])
    return [
        (transform(frame), sample_log_uniform(rng, 1.5, 6)),
        (transform(bars), sample_log_uniform(rng, 0.8, 3.5)),
    ]


def _sample_branches(boundary: Boundary, index: int, rng: Generator) -> list[Stroke]:
    starts, directions = boundary.sample_anchors(np.array([index]))
    length, width, strokes = boundary.object_size * rng.uniform(0.2, 0.5), sample_log_uniform(rng, 2, 6), []
    for _ in range(rng.integers(2, 5)):
        curves = _bend_lines(rng, starts, directions, length * rng.uniform(0.6, 1, len(starts)), 0.08)
        strokes.append((curves, width))
        starts = curves[:, [4, 6, 8]].ravel()
        directions = directions.repeat(3) * np.exp(1j * rng.normal(0, 0.7, len(starts)))
        length, width = 0.6 * length, max(0.65 * width, 0.8)
    return strokes


def _sample_background_lines(shape: tuple[int, ...], rng: Generator) -> list[Stroke]:
    """Cables and fences that cross the full image."""
    count, length = rng.integers(1, 6), 1.5 * max(shape)
    directions = np.exp(1j * rng.normal(rng.uniform(0, np.pi), 0.05, count))
    centers = shape[1] * rng.random(count) + 1j * shape[0] * rng.random(count)
    lines = _bend_lines(rng, centers - length * directions, directions, np.full(count, 2 * length), 0.01)
    return [(lines, sample_log_uniform(rng, 0.8, 5))]


_SAMPLERS = (_sample_straps, _sample_rods, _sample_fringe, _sample_wheel, _sample_mesh, _sample_branches)
_PROBABILITIES = (0.25, 0.22, 0.15, 0.13, 0.15, 0.1)


def _rasterize_strokes(strokes: list[Stroke], shape: tuple[int, ...]) -> np.ndarray:
    """The coverage, float32 (H, W) from 0 to 1."""
    canvas = np.zeros([SUPERSAMPLING * length for length in shape], np.uint8)
    for curves, width in strokes:
        points = SUPERSAMPLING * np.stack([curves.real, curves.imag], axis=-1)
        # OpenCV's antialiasing adds about a pixel.
        draw_lines(canvas, points, 255, max(round(SUPERSAMPLING * width) - 1, 1))
    return cv2.resize(canvas, shape[::-1], interpolation=cv2.INTER_AREA) * np.float32(1 / 255)


def _paint_coverage(image: np.ndarray, coverage: np.ndarray, color: np.ndarray, rng: Generator) -> np.ndarray:
    """Composite a lit, textured surface of the RGB `color` (3,) over float32 `image` (H, W, 3)."""
    relief = cv2.Sobel(blur_image(coverage, 1.2), cv2.CV_32F, *rng.permutation([0, 1]).tolist())
    light = rng.normal(0, 0.15) * relief + rng.uniform(0, 0.25) * sample_smooth_noise(rng, coverage.shape, 25)
    light += rng.uniform(0, 0.1) * sample_smooth_noise(rng, coverage.shape, 2.5)
    surface = cv2.merge([(channel + (channel + 30) * light).astype(np.float32) for channel in color])
    return alpha_blend(image, surface, blur_image(coverage, rng.uniform(0.3, 0.7)).clip(0, 1))


def add_thin_parts(image: np.ndarray, mask: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """uint8 RGB (H, W, 3) and its mask (H, W) -> both, with thin parts behind the object's edge.

    The gaps between the parts show the real background. Some images also get lines that are background.
    """
    is_object = mask > MASK_THRESHOLD
    contours = cv2.findContours(is_object.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    if max(map(len, contours), default=0) < MIN_CONTOUR_LENGTH:
        return image, mask
    boundary, object_colors = Boundary(max(contours, key=len)), image[is_object]
    scene, alpha = image.astype(np.float32), mask * np.float32(1 / 255)
    # A label lies outside the true edge, so the parts also cover its outermost pixels.
    visibility = 1 - cv2.erode(alpha, np.ones((5, 5), np.uint8))

    def sample_color() -> np.ndarray:
        if rng.random() < 0.65:
            return object_colors[rng.integers(len(object_colors))].astype(np.float32)
        return (255 * rng.random() ** 2 + rng.normal(0, 10, 3)).clip(0, 255)

    if rng.random() < 0.3:
        coverage = _rasterize_strokes(_sample_background_lines(mask.shape, rng), mask.shape)
        scene = _paint_coverage(
            scene, coverage * (1 - alpha), rng.uniform(0, 255) + rng.normal(0, 15, 3), rng
        )
    strokes = []
    for sampler_index in rng.choice(len(_SAMPLERS), rng.integers(1, 3), p=_PROBABILITIES):
        strokes += _SAMPLERS[sampler_index](boundary, int(rng.integers(len(boundary.points))), rng)
    coverage = _rasterize_strokes(strokes, mask.shape)
    scene = _paint_coverage(scene, coverage * visibility, sample_color(), rng)
    return cv2.convertScaleAbs(np.maximum(scene, 0)), cv2.convertScaleAbs(
        np.maximum(alpha, coverage), alpha=255
    )
