"""The user's description of an object, and its validation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wigseg.errors import WigsegError

Point = tuple[float, float]
BoxCoordinates = tuple[float, float, float, float]


@dataclass(frozen=True, init=False)
class Prompt:
    """Selects an object. Coordinates are pixels of the EXIF-oriented image, from its top left corner.

    An empty prompt is falsy, and selects the automatic mask.

    Args:
        box: (x0, y0, x1, y1) around the object.
        points: (x, y) on the object; one, or a list of them.
        exclude: (x, y) outside the object; one, or a list of them.
        phrase: The object in a few English words, such as 'red car'.
    """

    box: BoxCoordinates | None
    points: tuple[Point, ...]
    exclude: tuple[Point, ...]
    phrase: str | None

    def __init__(self, box: Any = None, points: Any = None, exclude: Any = None, phrase: Any = None) -> None:
        object.__setattr__(self, "box", _parse_box(box))
        for name, value in (("points", points), ("exclude", exclude)):
            object.__setattr__(self, name, tuple(dict.fromkeys(parse_points(value, name))))
        object.__setattr__(self, "phrase", _parse_phrase(phrase))
        if conflicts := set(self.points) & set(self.exclude):
            raise WigsegError(
                f"The point {_format_coordinates(conflicts.pop())} is both on the object and excluded"
            )

    def __bool__(self) -> bool:
        return bool(self.box or self.points or self.exclude or self.phrase)

    def validate_bounds(self, shape: tuple[int, ...]) -> None:
        """Raise unless all coordinates lie within an image of `shape` (H, W, ...)."""
        height, width = shape[:2]
        bounds = f"the image, which is {width} wide and {height} high after EXIF orientation"
        if self.box and not (min(self.box) >= 0 and self.box[2] <= width and self.box[3] <= height):
            raise WigsegError(f"The box {_format_coordinates(self.box)} reaches outside {bounds}")
        for x, y in self.points + self.exclude:
            if not (0 <= x < width and 0 <= y < height):
                raise WigsegError(f"The point {_format_coordinates((x, y))} lies outside {bounds}")

    def reject_input_mask(self, mask: object | None) -> None:
        """Raise if there is both a prompt and an input `mask`, in any form."""
        if self and mask is not None:
            raise WigsegError("mask cannot be combined with box, point, exclude or phrase")

    def get_empty_mask_warning(self, mask: np.ndarray) -> str | None:
        """The warning for the user if this prompt's `mask` is empty."""
        if not self or mask.any():
            return None
        return f"nothing matches {repr(self.phrase) if self.phrase else 'the prompt'}, so the mask is empty"


def _format_coordinates(coordinates: tuple[float, ...]) -> str:
    return ",".join(f"{coordinate:g}" for coordinate in coordinates)


def _to_float_array(value: Any) -> np.ndarray | None:
    """None unless `value` is a rectangular array of finite numbers."""
    try:
        array = np.asarray(value)
    except TypeError, ValueError:
        return None
    return array.astype(float) if array.dtype.kind in "iuf" and np.isfinite(array).all() else None


def _parse_box(value: Any) -> BoxCoordinates | None:
    if value is None:
        return None
    array = _to_float_array(value)
    if array is None or array.shape != (4,):
        raise WigsegError(f"box must be four numbers, (x0, y0, x1, y1), not {value!r:.80}")
    x0, y0, x1, y1 = box = tuple(array.tolist())
    if x1 - x0 < 1 or y1 - y0 < 1 or max(box) <= 1:
        raise WigsegError(
            f"The box {_format_coordinates(box)} is empty. Give its left, top, right and bottom edge in "
            "pixels, not a width and height or fractions of the image."
        )
    return x0, y0, x1, y1


def parse_points(value: Any, parameter_name: str) -> tuple[Point, ...]:
    array = _to_float_array(() if value is None else value)
    if array is None or (array.shape != (0,) and (array.ndim > 2 or array.shape[-1:] != (2,))):
        raise WigsegError(f"{parameter_name} must be a list of (x, y), not {value!r:.80}")
    points = tuple((x, y) for x, y in array.reshape(-1, 2).tolist())
    for x, y in points:
        # The integer corner pixels, such as 0,0, stay valid.
        if 0 <= x <= 1 and 0 <= y <= 1 and not (x.is_integer() and y.is_integer()):
            raise WigsegError(
                f"The point {_format_coordinates((x, y))} looks like fractions of the image. Give pixels."
            )
    return points


def _parse_phrase(value: Any) -> str | None:
    if value is None:
        return None
    phrase = " ".join(value.split()) if isinstance(value, str) else ""
    if not phrase or not phrase.isprintable():
        raise WigsegError(f"phrase must be a few words, such as 'red car', not {value!r:.80}")
    return phrase
