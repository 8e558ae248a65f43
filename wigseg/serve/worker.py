"""Decoding, inference and encoding of requests, on threads outside the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from wigseg.checkpoints.model_names import INCLUDED_MODELS
from wigseg.errors import WigsegError, is_out_of_memory
from wigseg.io.decoders import open_image
from wigseg.io.encoders import encode_png
from wigseg.io.images import read_image, to_rendered_image
from wigseg.io.masks import MASK_THRESHOLD, read_oriented_input_mask
from wigseg.predictor import Predictor
from wigseg.rendering.confidence import estimate_confidence
from wigseg.rendering.render import render_image
from wigseg.selection.extra import require_select_extra
from wigseg.serve.fields import ImageFields, PromptFields, RemoveFields, ResultFields, Upload
from wigseg.serve.image_session import ImageSession, MaskRequest
from wigseg.serve.limits import Limits
from wigseg.serve.model_pool import ModelPool
from wigseg.serve.request_batcher import RequestBatcher

MAX_CONCURRENCY = 3  # As in a batch: one image is decoded, one predicted and one encoded.
MAX_GPU_CONCURRENCY = 8  # Enough for a batch to form while the previous one runs.


class ImageResponse(NamedTuple):
    content: bytes
    file_type: str = "png"
    warning: str | None = None
    confidence: float | None = None
    source_box: tuple[float, ...] | None = None


def _get_selection_error(predictor: Predictor) -> str | None:
    """Return why prompts are unavailable, or None if they are available."""
    try:
        require_select_extra(predictor.backend.uses_torch)
    except WigsegError as error:
        return str(error)
    return None


def _build_mask_request(fields: PromptFields, shape: tuple[int, int]) -> MaskRequest:
    model_name = fields.model if fields.model in INCLUDED_MODELS else None
    request = MaskRequest(model_name, fields.build_prompts(shape), fields.build_corrections(shape))
    return request.convert_points_to_corrections() if fields.add else request


class Worker:
    """Runs a limited number of jobs. Queued requests stay undecoded, which saves memory.

    All inference runs on one thread, since a single call already uses every core.
    """

    def __init__(self, models: ModelPool, limits: Limits) -> None:
        predictor = models.default_predictor
        self._models, self._predictor, self._limits = models, predictor, limits
        self.selection_error = _get_selection_error(predictor)
        uses_batches = predictor.backend.prefers_batches
        concurrency = MAX_GPU_CONCURRENCY if uses_batches else MAX_CONCURRENCY
        self._semaphore = asyncio.Semaphore(concurrency)
        self._job_executor, self._model_executor = ThreadPoolExecutor(concurrency), ThreadPoolExecutor(1)
        self._batcher = RequestBatcher(models, self._model_executor) if uses_batches else None
        self._run_on_model_thread(predictor, np.zeros((64, 64, 3), np.uint8))  # Warm-up: compiles kernels.

    async def run_job[T](
        self, request: Request, fields: BaseModel | None, job: Callable[..., T], *args: Any
    ) -> T:
        """Queue `job` and return its result. Files with invalid headers are rejected before they queue."""
        for upload in (value for _, value in fields or () if isinstance(value, Upload)):
            await asyncio.to_thread(self._validate_header, upload)
        async with self._semaphore:
            if await request.is_disconnected():
                raise ClientDisconnect
            try:
                return await asyncio.wrap_future(self._job_executor.submit(job, *args))
            except Exception as error:
                if is_out_of_memory(error):
                    raise HTTPException(507, "The server ran out of memory on this image.") from None
                raise

    def _validate_header(self, upload: Upload) -> None:
        with open_image(upload.content, upload.name, self._limits.megapixels * 10**6):
            pass

    def _run_on_model_thread[T](self, job: Callable[..., T], *args: Any) -> T:
        return self._model_executor.submit(job, *args).result()

    def open_session(self, fields: ImageFields) -> ImageSession:
        return ImageSession(self._models, fields.file, expects_prompts=not self.selection_error)

    def remove_background(self, fields: RemoveFields) -> ImageResponse:
        return self.render_result(
            ImageSession(self._models, fields.file, bool(fields.corrections or fields.add)), fields
        )

    def render_result(self, session: ImageSession, fields: ResultFields) -> ImageResponse:
        background = fields.background
        options = fields.build_render_options(
            read_image(background.content, background.name) if isinstance(background, Upload) else background
        )
        request = _build_mask_request(fields, session.header.shape)
        for prompt in request.prompts:
            prompt.reject_input_mask(fields.mask)
        if fields.mask:
            mask = self._run_on_model_thread(
                session.refine_mask, read_oriented_input_mask(fields.mask.content, session.header), request
            )
        elif self._batcher and not (session.expects_prompts or any(request.prompts) or request.corrections):
            mask = self._batcher.predict_mask(request.model_name, session.image)
        else:
            mask = self._run_on_model_thread(session.predict_mask, request)
        confidence = estimate_confidence(mask)
        if fields.ppm and options.format == "mask":
            mask = (mask > MASK_THRESHOLD) * np.uint8(255)
        rendered = render_image(
            session.image,
            mask,
            options,
            self._predictor.backend.run_matting_network,
            max_pixels=self._limits.megapixels * 10**6,
        )
        warning = rendered.warning
        if mask.max() <= MASK_THRESHOLD:
            warning = request.prompts[0].get_empty_mask_warning(mask) or "no object was found"
        content = rendered.encode(options.file_type, options.quality)
        return ImageResponse(content, options.file_type, warning, confidence, rendered.source_box)

    def render_preview(self, session: ImageSession, fields: PromptFields) -> ImageResponse:
        request = _build_mask_request(fields, session.header.shape)
        return ImageResponse(encode_png(self._run_on_model_thread(session.predict_preview, request)))

    def encode_original(self, session: ImageSession) -> ImageResponse:
        return ImageResponse(to_rendered_image(session.image).encode())
