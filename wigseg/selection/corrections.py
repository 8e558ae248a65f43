"""The user's corrections of a mask, and their validation."""

from dataclasses import dataclass
from typing import Any

from wigseg.errors import WigsegError
from wigseg.selection.prompt import Point, Prompt, parse_points

CLICK_TOOLS, BRUSH_TOOLS = ("add", "remove", "keep"), ("restore", "erase")
MAX_COORDINATE = 10**6  # OpenCV's drawing functions overflow on much larger values.


@dataclass(frozen=True, init=False)
class Correction:
    """One click or brush stroke. Coordinates are as in a `Prompt`.

    Args:
        tool: 'add' and 'remove' act on the object or part at a point, and 'keep' removes everything else.
            'restore' and 'erase' paint a stroke, whose boundary snaps to a nearby edge.
        points: The click's (x, y), or the stroke's list of them. A stroke may leave the image.
        radius: Of the brush, in pixels.
    """

    tool: str
    points: tuple[Point, ...]
    radius: float | None

    def __init__(self, tool: str, points: Any, radius: float | None = None) -> None:
        if tool not in CLICK_TOOLS + BRUSH_TOOLS:
            raise WigsegError(f"tool must be one of {', '.join(CLICK_TOOLS + BRUSH_TOOLS)}, not {tool!r:.80}")
        points = parse_points(points, "points")
        if tool in CLICK_TOOLS and (len(points) != 1 or radius is not None):
            raise WigsegError(f"The tool {tool!r} takes one point and no radius")
        if tool in BRUSH_TOOLS:
            if not points or max(abs(value) for point in points for value in point) > MAX_COORDINATE:
                raise WigsegError(f"The tool {tool!r} needs points, with coordinates up to {MAX_COORDINATE}")
            if radius is None or not 1 <= radius <= MAX_COORDINATE:
                raise WigsegError(f"radius must be from 1 to {MAX_COORDINATE} pixels, not {radius!r}")
        for name, value in (("tool", tool), ("points", points), ("radius", radius)):
            object.__setattr__(self, name, value)

    def validate_bounds(self, shape: tuple[int, ...]) -> None:
        """Raise if this is a click outside an image of `shape` (H, W, ...)."""
        if self.tool in CLICK_TOOLS:
            Prompt(points=self.points).validate_bounds(shape)
