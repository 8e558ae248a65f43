"""The sizes of the detail branch's passes, and the range of the logits that a pass takes as its prior."""

from collections.abc import Callable, Sequence
from typing import Any

from wigseg.settings import InferenceSettings

MAX_SCALE_FACTOR = 4  # Between consecutive levels.
MAX_LOGIT = 8.0  # Rounds to 0 or 255 in uint8, yet a correction can still change its sign.


def clamp_logits(logits: Any) -> Any:
    return logits.clip(-MAX_LOGIT, MAX_LOGIT)


def build_pyramid[Images](
    images: Images, settings: InferenceSettings, resize_images: Callable[[Images, Sequence[int]], Images]
) -> list[Images]:
    """Return `images` (B, C, H, W) at the size of each pass, smallest first."""
    if isinstance(settings.resize, Sequence):
        images = resize_images(images, settings.resize)
    elif settings.resize:
        images = resize_images(images, _limit_size(images, settings.resize))
    levels = [images]
    for long_edge in reversed(settings.passes):
        long_edge = compute_maximum(long_edge, _get_long_edge(levels[0]) // MAX_SCALE_FACTOR)
        levels.insert(0, resize_images(levels[0], _limit_size(levels[0], long_edge)))
    return levels


def compute_maximum(first: Any, second: Any) -> Any:
    """`max` without a branch, which a tracer would record for one image size only."""
    return (first + second + abs(first - second)) // 2


def _get_long_edge(images: Any) -> Any:
    return compute_maximum(*images.shape[2:])


def _limit_size(images: Any, max_long_edge: Any) -> list[Any]:
    """Return the size of `images`, scaled down to `max_long_edge` if it is larger, and rounded up."""
    long_edge = _get_long_edge(images)
    target = max_long_edge + long_edge - compute_maximum(max_long_edge, long_edge)
    return [(length * target + long_edge - 1) // long_edge for length in images.shape[2:]]
