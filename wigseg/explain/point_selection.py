"""Selects the points to explain when the user provides none."""

import numpy as np

from wigseg.regions import compute_signed_distance, downsample_to_long_edge
from wigseg.selection.prompt import Point

WORKING_LONG_EDGE = 640


def select_boundary_points(mask: np.ndarray, window_size: int, count: int = 3) -> list[Point]:
    """Select up to `count` distant points just inside the boundary of a uint8 `mask` (H, W).

    Each point is in a different window. If the mask has no boundary, return only its center.

    Args:
        window_size: In pixels of `mask`. Windows that the boundary bisects are preferred.
    """
    downsampled = downsample_to_long_edge(mask, WORKING_LONG_EDGE)
    is_foreground, scale = downsampled > 127, np.divide(mask.shape, downsampled.shape)
    if is_foreground.all() or not is_foreground.any():
        return [(mask.shape[1] // 2, mask.shape[0] // 2)]
    signed_distance = compute_signed_distance(is_foreground)
    inset = min(window_size / 20 / scale[0], signed_distance.max())
    is_near_boundary = is_foreground & (np.abs(signed_distance - inset) <= 1)
    # (h, w, 2): y and x in `mask`.
    coordinates = (np.moveaxis(np.indices(downsampled.shape), 0, -1) + 0.5) * scale
    window_ids = (coordinates // window_size).astype(int) @ (mask.shape[1], 1)  # (h, w)
    center_distances = np.linalg.norm(coordinates % window_size - window_size / 2, axis=-1)

    def score_window(window_id: int) -> tuple[float, np.ndarray]:
        """Return the window's |foreground fraction - 0.5|, and its most central point near the boundary."""
        in_window = window_ids == window_id
        is_candidate = in_window & is_near_boundary
        point = coordinates[is_candidate][center_distances[is_candidate].argmin()]
        return abs(is_foreground[in_window].mean() - 0.5), point

    scored_points = sorted(
        map(score_window, np.unique(window_ids[is_near_boundary])), key=lambda item: item[0]
    )
    candidates = np.array([point for _, point in scored_points[: max(len(scored_points) // 2, count)]])
    selected = candidates[:1]
    while len(selected) < min(count, len(candidates)):
        distances = np.linalg.norm(candidates[:, None] - selected, axis=2).min(1)
        selected = np.vstack([selected, candidates[distances.argmax()]])
    return [(int(x), int(y)) for y, x in sorted(selected.tolist())]
