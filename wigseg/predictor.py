"""The public prediction API. It parses arguments and delegates to the packages below it."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from wigseg import __version__
from wigseg.checkpoints.model_names import resolve_checkpoint
from wigseg.errors import WigsegError
from wigseg.io.decoders import ImageFile
from wigseg.io.encoders import RenderedImage
from wigseg.io.files import StrPath
from wigseg.io.images import DecodedImage, ImageHeader, ImageSource, read_image
from wigseg.io.masks import read_input_mask, read_oriented_input_mask
from wigseg.io.provenance import compute_hash
from wigseg.io.tensors import is_tensor, match_source_type, tensor_to_array
from wigseg.jobs.batch import Batch
from wigseg.jobs.output_paths import Job
from wigseg.jobs.streams import predict_stream
from wigseg.jobs.video_paths import is_video
from wigseg.rendering.confidence import estimate_confidence
from wigseg.rendering.options import Background, CanvasSize, CropMargin, RenderOptions, read_background
from wigseg.rendering.render import render_image
from wigseg.runtime.backend import Context
from wigseg.runtime.image_segmenter import ImageSegmenter
from wigseg.runtime.loading import load_backend
from wigseg.selection import Prompt
from wigseg.selection.extra import require_select_extra
from wigseg.tracking.keyframe_segmenter import KeyframeSegmenter

if TYPE_CHECKING:
    import torch

    from wigseg.models import GraftingSegmentor, Refiner
    from wigseg.selection.selector import Selector

_RENDER_KEYWORDS = ("size", "shadow", "keep", "keep_metadata")


class Predictor:
    """Segments the salient object of an image at full resolution. It is thread-safe.

    Args:
        checkpoint: The output of `wigseg train` or `wigseg export`. None selects the default model.
            An .onnx file runs in onnxruntime, without torch.
        device: Such as 'cpu' or 'cuda:1'. None selects a GPU if there is one. For an ONNX file, it can
            name any execution provider, such as 'coreml'.
        encoder_dir: A directory with the pretrained networks' weights, instead of the Hugging Face hub.
        model: 'small' and 'lite' are faster than the default model. 'lite' downloads nothing.
        vocabulary: A file from `wigseg train gipcol`, against which a `phrase` is then matched.
        providers: For an ONNX file, instead of `device`: execution providers as onnxruntime takes them.
        settings: Overrides of the model's `test_cfg`, such as `dense=True` or `precision='float32'`.
    """

    def __init__(
        self,
        checkpoint: StrPath | None = None,
        device: str | torch.device | None = None,
        encoder_dir: StrPath | None = None,
        *,
        model: str | None = None,
        vocabulary: StrPath | None = None,
        providers: Sequence | None = None,
        **settings: Any,
    ) -> None:
        source = resolve_checkpoint(model, checkpoint)
        self.backend = load_backend(source, device, encoder_dir, providers, **settings)
        self.device, self.segmenter = self.backend.device, ImageSegmenter(self.backend)
        self._encoder_dir, self._vocabulary = encoder_dir, vocabulary

    @property
    def refiner(self) -> Refiner:
        return self.backend.refiner

    @cached_property
    def model(self) -> GraftingSegmentor:
        return cast("GraftingSegmentor", self.refiner.model)

    @cached_property
    def selector(self) -> Selector:
        """Segments by box, point or phrase. It needs the extra 'select'."""
        require_select_extra(self.backend.uses_torch)
        from wigseg.selection.selector import Selector

        return Selector(self.segmenter, self._vocabulary, self._encoder_dir)

    def encode_context(self, image: ImageSource, **settings: Any) -> Context:
        """Run only the context branch. Later calls on the same image can take the result as `context`."""
        return self.segmenter.encode_context(image, **settings)

    @overload
    def __call__(self, image: ImageSource, **arguments: Any) -> np.ndarray: ...

    @overload
    def __call__(self, image: torch.Tensor, **arguments: Any) -> torch.Tensor: ...

    def __call__(
        self,
        image: Any,
        *,
        mask: Any = None,
        context: Context | None = None,
        box: ArrayLike | None = None,
        points: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
        phrase: str | None = None,
        **settings: Any,
    ) -> Any:
        """Return the foreground probability as uint8 (H, W), EXIF-oriented and not min-max normalized.

        Args:
            image: A path, a file's bytes, an open file, a PIL image, or an array (H, W, 3) in RGB order. An
                array may also be gray or RGBA, and holds uint8, uint16, or floats from 0 to 1.
                A torch tensor, also (C, H, W), gives a tensor on its device.
            mask: A coarse or low-resolution mask. Its boundary is refined, and its object is kept.
            context: The result of `encode_context` for the same image.
            box, points, exclude, phrase: Select the object; see `wigseg.selection.Prompt`.
            settings: Overrides of the inference settings, for this call only.
        """
        prompt = Prompt(box, points, exclude, phrase)
        if is_tensor(image) and not prompt and mask is None and context is None:
            (result,) = self.segmenter.predict_masks([self.segmenter.prepare_input(image)], **settings)
        else:
            result = self._predict_array(read_image(image), prompt, mask, context, settings)
        return match_source_type(result, image)

    def predict_batch(
        self,
        images: Iterable[ImageSource | torch.Tensor],
        *,
        return_exceptions: bool = False,
        **settings: Any,
    ) -> Iterator[Any]:
        """Yield the mask of each of `images` in order, as `__call__` returns it. It reads a few images ahead.

        Other threads decode meanwhile, and on a GPU several images share each pass of the model.

        Args:
            return_exceptions: Yield an invalid image's `WigsegError` and continue, instead of raising it.
        """
        return predict_stream(
            self.segmenter,
            images,
            settings,
            lambda image, mask: match_source_type(mask, image),
            return_exceptions,
        )

    def _predict_array(
        self,
        image: DecodedImage,
        prompt: Prompt,
        mask: Any,
        context: Context | None,
        settings: dict[str, Any],
    ) -> np.ndarray:
        prompt.reject_input_mask(mask)
        if prompt:
            if context is not None:
                raise WigsegError("context cannot be combined with a box, points or a phrase")
            selected = self.selector.open(image).mask(prompt, **settings)
            if warning := prompt.get_empty_mask_warning(selected):
                warnings.warn(warning, stacklevel=3)
            return selected
        if mask is None:
            return self.segmenter(image, context, **settings)
        if is_tensor(mask):
            mask = tensor_to_array(mask).squeeze()
        elif not isinstance(mask, np.ndarray):
            mask = read_oriented_input_mask(mask, ImageHeader(image.rgb.shape[:2]))
        return self.segmenter.refine_mask(image, mask, context, **settings)

    def cutout(
        self,
        image: ImageSource,
        background: Background | ImageSource | None = None,
        crop: CropMargin | None = None,
        **arguments: Any,
    ) -> Image.Image:
        """Return the cut-out as a PIL image, whose `info` has the 'confidence', color profile and DPI.

        Args:
            background: A CSS color, (R, G, B), 'blur', or an image in any form that `image` can have.
                Without one, the result is RGBA.
            crop: Crop to the object. True, a margin in pixels, or a fraction of its size such as '5%'.
            arguments: `size`, `shadow`, `keep` and `keep_metadata` as for `RenderOptions`, and those of
                `__call__`.
        """
        return self.render_cutout(image, background, crop, **arguments).to_pillow()

    def render_cutout(
        self,
        image: ImageSource,
        background: Background | ImageSource | None = None,
        crop: CropMargin | None = None,
        *,
        size: CanvasSize | None = None,
        shadow: str | None = None,
        keep: str | None = None,
        keep_metadata: bool = False,
        **arguments: Any,
    ) -> RenderedImage:
        """Like `cutout`, at the image's bit depth. It has `pixels`, `confidence` and `encode(file_type)`."""
        options = RenderOptions(
            "cutout",
            read_background(background),
            crop,
            size=size,
            shadow=shadow,
            keep=keep,
            keep_metadata=keep_metadata,
        )
        image = read_image(image)
        return self._render_mask(image, self(image, **arguments), options)

    def cutout_batch(
        self,
        images: Iterable[ImageSource | torch.Tensor],
        background: Background | ImageSource | None = None,
        crop: CropMargin | None = None,
        *,
        file_type: str | None = None,
        return_exceptions: bool = False,
        **arguments: Any,
    ) -> Iterator[Any]:
        """As `predict_batch`, but yield what `cutout` returns. Other threads render and encode meanwhile.

        Args:
            file_type: Yield the bytes of a 'png', 'webp', 'jpeg' or 'tiff' file instead of a PIL image.
            arguments: The render options of `cutout`, and inference settings.
        """
        keywords = {key: arguments.pop(key) for key in _RENDER_KEYWORDS if key in arguments}
        options = RenderOptions("cutout", read_background(background), crop, file_type or "png", **keywords)

        def render_output(image: DecodedImage, mask: np.ndarray) -> Image.Image | bytes:
            rendered = self._render_mask(image, mask, options)
            return rendered.encode(options.file_type) if file_type else rendered.to_pillow()

        return predict_stream(
            self.segmenter, images, arguments, render_output, return_exceptions, decodes_tensors=True
        )

    def _render_mask(self, image: DecodedImage, mask: np.ndarray, options: RenderOptions) -> RenderedImage:
        rendered = render_image(image, mask, options, self.backend.run_matting_network)
        if rendered.warning:
            warnings.warn(rendered.warning, stacklevel=3)
        return rendered._replace(confidence=estimate_confidence(mask))

    def track(
        self, frames: Iterable[ImageSource], *, mask: ImageFile | np.ndarray | None = None, **prompt: Any
    ) -> Iterator[np.ndarray]:
        """Yield the uint8 mask (H, W) of each frame of a video. It reads a few frames ahead.

        Args:
            mask, prompt: As for `__call__`. They select the object in the first frame.
        """
        first_mask = None if mask is None else read_input_mask(mask)
        tracker = KeyframeSegmenter(self, Prompt(**prompt), first_mask)
        return (frame_mask for _, frame_mask in tracker.track_frames(map(read_image, frames)))

    def video(
        self,
        source: StrPath,
        target: StrPath,
        format: str = "cutout",
        background: Background | ImageSource | None = None,
        crop: CropMargin | None = None,
        *,
        size: CanvasSize | None = None,
        shadow: str | None = None,
        mask: StrPath | None = None,
        overwrite: bool = False,
        **prompt: Any,
    ) -> None:
        """Convert a video file, as `wigseg predict` does. See `cutout` and `track` for the other arguments.

        Args:
            target: A .webm, .mov, .mp4 or .webp file, or a frame pattern such as 'frames/%04d.png'.
            overwrite: Also replace wigseg's result of another video, format, prompt or background.
        """
        job = Job(Path(source), Path(target), None if mask is None else Path(mask))
        file_type = "png" if is_video(job.target) else job.target.suffix[1:]
        options = RenderOptions(
            format, read_background(background), crop, file_type, size=size, shadow=shadow
        )
        result = Batch(self, options, Prompt(**prompt), overwrite=overwrite).convert_video(job)
        if result.message:
            warnings.warn(result.message, stacklevel=2)

    def compute_hash(self) -> str:
        """A hash of the weights, settings and vocabulary. Equal hashes give equal masks."""
        weights_hash = self.backend.hash_weights(f"{__version__} {self.backend.settings}")
        return weights_hash + (compute_hash(self._vocabulary) if self._vocabulary else "")
