"""Which inputs are processed as videos, and which output type a path selects."""

import re
from pathlib import Path

from wigseg.errors import WigsegError
from wigseg.io.video.animation import is_animation
from wigseg.rendering.options import RenderOptions

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".3gp"),
    *(".wmv", ".flv", ".ogv", ".mxf"),
}
_OUTPUT_VIDEO_TYPES = ("webm", "mov", "mp4")
_FRAME_NUMBER_PLACEHOLDER = re.compile(r"%(0\d)?d")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _is_frame_pattern(source: Path, target: Path) -> bool:
    """A `target` that is named after its `source`, such as '50%done.png', has no placeholder."""
    return bool(_FRAME_NUMBER_PLACEHOLDER.search(target.name.removeprefix(source.stem)))


def is_video_conversion(source: Path, target: Path) -> bool:
    """Whether `source` is a video, or an animated image whose `target` can hold all its frames."""
    supports_frames = (
        is_video(target) or target.suffix.lower() == ".webp" or _is_frame_pattern(source, target)
    )
    return is_video(source) or (supports_frames and is_animation(source))


def format_frame_path(pattern: Path, frame_number: int) -> Path:
    """`%04d.png` becomes `0001.png`."""
    name = _FRAME_NUMBER_PLACEHOLDER.sub(lambda match: match[0] % frame_number, pattern.name, count=1)
    return pattern.with_name(name)


def _validate_video_options(options: RenderOptions) -> None:
    if options.keep:
        raise WigsegError(
            "keep='largest' supports images, not videos, where the largest object can change between frames. "
            "Select the object with a box or a point."
        )
    if options.shadow == "original":
        raise WigsegError("shadow='original' supports images, not videos. Use shadow='drop'.")
    if options.keep_metadata:
        raise WigsegError("keep_metadata supports images, not videos")


def resolve_output_type(source: Path, target: Path, options: RenderOptions) -> str | None:
    """'webm', 'mov', 'mp4' or 'webp', or None for numbered frames. Raises if `target` cannot be written."""
    _validate_video_options(options)
    file_type = target.suffix.lower()[1:]
    if file_type == "mp4" and options.is_transparent:
        raise WigsegError(
            "MP4 has no alpha channel, so a cut-out needs a background, such as green. Or use WebM or MOV."
        )
    if file_type in _OUTPUT_VIDEO_TYPES:
        return file_type
    if not is_video(target) and _is_frame_pattern(source, target):
        return None
    if file_type == "webp":
        return file_type
    raise WigsegError(
        f"{target}: a video's output is a .webm, .mov, .mp4 or .webp file, a directory, or a frame pattern "
        "such as %04d.png"
    )
