"""Animated GIF, PNG, WebP and AVIF files as a video source.

Pillow decodes them, so each frame gets the same orientation and color handling as a still image.
"""

import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from wigseg.errors import WigsegError, is_out_of_memory
from wigseg.io.color import BT709, Cicp
from wigseg.io.images import DecodedImage, read_image
from wigseg.io.video.source import FrameTiming, check_frame_size

_SUFFIXES = {".gif", ".png", ".apng", ".webp", ".avif"}
_PILLOW_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
# Browsers show a frame of at most 10 ms for 100 ms, and files rely on that.
_MAX_IGNORED_DURATION_MS, _DEFAULT_DURATION_MS = 10, 100


@contextmanager
def _open_animation(path: Path) -> Iterator[Any]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_PILLOW_FORMATS)
        with image:
            yield image
    except Exception as error:  # Pillow raises many exception types for corrupt data.
        if isinstance(error, WigsegError) or is_out_of_memory(error):
            raise
        raise WigsegError(f"{path}: cannot be read: it is corrupt or truncated ({error})") from error


def is_animation(path: Path) -> bool:
    """False for an unreadable file, whose error the image reader reports, and for a pipe."""
    if path.suffix.lower() not in _SUFFIXES or not path.is_file():
        return False
    try:
        with _open_animation(path) as image:
            return image.is_animated
    except WigsegError:
        return False


def _get_duration_ms(image: Image.Image) -> int:
    duration = round(image.info.get("duration", 0))
    return duration if duration > _MAX_IGNORED_DURATION_MS else _DEFAULT_DURATION_MS


class AnimationReader:
    """A `VideoSource`."""

    time_base = Fraction(1, 1000)
    cicp = Cicp(BT709, BT709)

    def __init__(self, path: Path) -> None:
        self.path = path
        with _open_animation(path) as image:
            check_frame_size(path, *image.size)
            # An APNG's default image is a fallback for other decoders, and is not part of the animation.
            self._frame_indices = range(bool(image.info.get("default_image")), image.n_frames)
            self.loop_count: int = image.info.get("loop", int(image.format == "GIF"))
            if image.format == "GIF" and image.info.get("loop"):  # GIF does not count the first play.
                self.loop_count += 1
        self.estimated_frame_count: int | None = len(self._frame_indices)
        first_frame, timing = next(self.read_frames())
        self.shape: tuple[int, int] = first_frame.rgb.shape[:2]
        self.frame_rate = 1 / (timing.duration * self.time_base)

    def read_frames(self) -> Generator[tuple[DecodedImage, FrameTiming]]:
        start = 0
        with _open_animation(self.path) as image:
            for index in self._frame_indices:
                image.seek(index)
                frame = read_image(image, str(self.path))  # WebP and AVIF set the duration when decoded.
                frame = frame._replace(rgb16=None, alpha16=None)  # The video encoders take 8 bits.
                yield frame, (timing := FrameTiming(start, _get_duration_ms(image)))
                start += timing.duration
