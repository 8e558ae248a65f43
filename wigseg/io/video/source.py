"""The interface that videos and animated images share. It does not need PyAV."""

from collections.abc import Generator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Protocol

from wigseg.io.color import Cicp
from wigseg.io.decoders import ImageTooLargeError
from wigseg.io.images import DecodedImage

MAX_FRAME_WIDTH, MAX_FRAME_HEIGHT = 8192, 4352  # The limit is their product, as in H.264 level 6.
LARGE_FRAME_PIXELS = 4096 * 2304  # Above this, frame buffers are minimized at some cost in time or file size.


class FrameTiming(NamedTuple):
    """In units of the source's `time_base`, from the start of the file."""

    start: int
    duration: int


class VideoSource(Protocol):
    path: Path
    time_base: Fraction
    frame_rate: Fraction
    estimated_frame_count: int | None
    shape: tuple[int, int]  # (H, W) of the first frame as displayed. Every frame fits within it.
    cicp: Cicp  # The color tags for an output video.
    loop_count: int  # How many times an output animation plays; 0 is infinite.

    def read_frames(self) -> Generator[tuple[DecodedImage, FrameTiming]]:
        """Decode from the start. Several generators can be active at the same time."""


def check_frame_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_FRAME_WIDTH * MAX_FRAME_HEIGHT:
        raise ImageTooLargeError(
            f"{path}: the frame size {width}×{height} exceeds the limit of "
            f"{MAX_FRAME_WIDTH}×{MAX_FRAME_HEIGHT} pixels. Downscale the video first."
        )
