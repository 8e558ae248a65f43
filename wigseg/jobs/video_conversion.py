"""From a video or an animated image to its output: a video, an animated WebP or numbered frames."""

import gc
import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from math import prod
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from wigseg.accelerate.memory import release_freed_memory
from wigseg.io.color import build_cicp_profile, convert_color_profile
from wigseg.io.encoders import RenderedImage, encode_png
from wigseg.io.images import DecodedImage
from wigseg.io.masks import MASK_THRESHOLD, read_prediction
from wigseg.io.provenance import Provenance, read_provenance
from wigseg.io.results import check_output_path, open_result, write_result
from wigseg.io.video.animation import AnimationReader, is_animation
from wigseg.io.video.reader import VideoReader
from wigseg.io.video.source import LARGE_FRAME_PIXELS, FrameTiming, VideoSource
from wigseg.io.video.writer import write_animated_webp, write_video
from wigseg.jobs.video_paths import format_frame_path, resolve_output_type
from wigseg.rendering.learned_matting import MattingFunction
from wigseg.rendering.options import RenderOptions
from wigseg.rendering.placement import AxisPlacement, Placement, compute_placement
from wigseg.rendering.render import render_image

# See `KeyframeSegmenter.track_frames`.
type TrackFrames = Callable[
    [Iterable[DecodedImage], Iterable[DecodedImage] | None], Iterator[tuple[DecodedImage, np.ndarray]]
]

PREFETCH_COUNT = 4


class _MaskedFrame(NamedTuple):
    image: DecodedImage
    mask: np.ndarray
    timing: FrameTiming


def _prefetch_items[T](items: Generator[T]) -> Generator[T]:
    """Compute the next items in another thread while the current one is consumed."""
    with closing(items), ThreadPoolExecutor(1) as pool:
        futures = deque(pool.submit(next, items, None) for _ in range(PREFETCH_COUNT))
        try:
            while (item := futures.popleft().result()) is not None:
                futures.append(pool.submit(next, items, None))
                yield item
        finally:
            pool.shutdown(cancel_futures=True)


def _compute_masks(
    video: VideoSource, track_frames: TrackFrames, decode_twice: bool
) -> Generator[_MaskedFrame]:
    timings: deque[FrameTiming] = deque()

    def read_images() -> Iterator[DecodedImage]:
        for image, timing in video.read_frames():
            timings.append(timing)
            yield image

    lookahead_frames = (image for image, _ in video.read_frames()) if decode_twice else None
    for image, mask in track_frames(read_images(), lookahead_frames):
        yield _MaskedFrame(image, mask, timings.popleft())


def _letterbox_array(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Center (h, w, ...) on zeros of `shape` (H, W)."""
    height, width = (target - length for target, length in zip(shape, pixels.shape, strict=False))
    if not height and not width:
        return pixels
    return cv2.copyMakeBorder(
        pixels, height // 2, -(-height // 2), width // 2, -(-width // 2), cv2.BORDER_CONSTANT
    )


def _letterbox_frame(frame: _MaskedFrame, shape: tuple[int, int]) -> _MaskedFrame:
    """This follows segmentation, so the model never sees the bars."""
    image, mask, timing = frame
    alpha = None if image.alpha is None else _letterbox_array(image.alpha, shape)
    image = image._replace(rgb=_letterbox_array(image.rgb, shape), alpha=alpha)
    return _MaskedFrame(image, _letterbox_array(mask, shape), timing)


def _expand_to_even_size(placement: Placement, shape: tuple[int, ...]) -> Placement:
    """Add one row or column of the source where needed, since chroma is subsampled."""

    def expand_axis(axis: AxisPlacement, source_length: int) -> AxisPlacement:
        padding, is_at_source_end = axis.length % 2, axis.length - axis.offset == source_length
        if is_at_source_end and not axis.offset:  # The full frame, whose size the writer handles.
            return axis
        return axis._replace(length=axis.length + padding, offset=axis.offset + padding * is_at_source_end)

    return Placement(*map(expand_axis, placement, shape))


def _spool_masks(
    frames: Iterable[_MaskedFrame], shape: tuple[int, int], progress: tqdm, spool: BinaryIO
) -> np.ndarray:
    """Write every mask to `spool` and rewind it. Returns the union of the binary masks, as uint8 `shape`."""
    union = np.zeros(shape, np.uint8)
    for frame in frames:
        pickle.dump(encode_png(frame.mask), spool)
        binary_mask = cv2.threshold(frame.mask, MASK_THRESHOLD, 255, cv2.THRESH_BINARY)[1]
        cv2.max(union, _letterbox_array(binary_mask, shape), union)
        progress.update()
    spool.seek(0)
    progress.reset()
    return union


def _release_frame_buffers() -> None:
    gc.collect()  # PyAV's decoders and filter graphs are in reference cycles.
    release_freed_memory()


def _render_frames(
    video: VideoSource,
    track_frames: TrackFrames,
    run_matting_network: MattingFunction,
    options: RenderOptions,
    output_type: str | None,
) -> Generator[tuple[RenderedImage, FrameTiming]]:
    # At 8K, buffered frames would take 2 GB, and the model and the encoder do not fit in memory together.
    is_large = prod(video.shape) > LARGE_FRAME_PIXELS
    masked_frames = _compute_masks(video, track_frames, decode_twice=is_large)
    frames: Iterable[_MaskedFrame]
    with (
        closing(masked_frames if is_large else _prefetch_items(masked_frames)) as frames,
        tqdm(total=video.estimated_frame_count, unit="frame", disable=None, leave=False) as progress,
        ExitStack() as stack,
    ):
        placement = None
        if is_large or options.crop is not None:  # The placement must contain the object in every frame.
            spool = stack.enter_context(tempfile.TemporaryFile())
            union = _spool_masks(frames, video.shape, progress, spool)
            placement = compute_placement(union, options, can_pad=False)
            placement = placement if options.size else _expand_to_even_size(placement, video.shape)
            frames = (
                _MaskedFrame(image, read_prediction(pickle.load(spool)), timing)
                for image, timing in video.read_frames()
            )
        if is_large:
            _release_frame_buffers()
        for frame in frames:
            image, mask, timing = _letterbox_frame(frame, video.shape)
            if output_type:  # One file has one color space. A numbered frame embeds its own profile.
                profile = None if output_type == "webp" else build_cicp_profile(video.cicp)
                image = image._replace(
                    rgb=convert_color_profile(image.rgb, image.profile, profile), profile=profile
                )
            yield render_image(image, mask, options, run_matting_network, placement), timing
            progress.update()


def _write_numbered_frames(
    pattern: Path,
    images: Iterable[RenderedImage],
    options: RenderOptions,
    provenance: Provenance,
    overwrite: bool,
) -> None:
    paths = (format_frame_path(pattern, frame_number) for frame_number in count(1))
    for image, path in zip(images, paths, strict=False):
        write_result(path, image.encode(options.file_type, options.quality), provenance, overwrite)
    for path in paths:  # The remaining frames of a longer video that this one has replaced.
        if not (overwrite and read_provenance(path)):
            break
        check_output_path(path, provenance, overwrite)
        path.unlink()


def convert_video(
    source: Path,
    target: Path,
    track_frames: TrackFrames,
    run_matting_network: MattingFunction,
    options: RenderOptions,
    provenance: Provenance,
    overwrite: bool = False,
) -> None:
    """Write the result for the video or animated image `source`.

    Args:
        target: A .webm, .mov, .mp4 or .webp file, or a frame pattern such as `%04d.png`.
        overwrite: See `check_output_path`.
    """
    video: VideoSource = AnimationReader(source) if is_animation(source) else VideoReader(source)
    output_type = resolve_output_type(source, target, options)
    with closing(_render_frames(video, track_frames, run_matting_network, options, output_type)) as frames:
        if output_type is None:
            _write_numbered_frames(target, (image for image, _ in frames), options, provenance, overwrite)
            return
        timed_pixels = ((image.pixels, timing) for image, timing in frames)
        with open_result(target, provenance, overwrite) as file:
            if output_type == "webp":
                write_animated_webp(file, timed_pixels, video, options.quality)
            else:
                write_video(
                    file, output_type, timed_pixels, video, options.is_transparent, _release_frame_buffers
                )
