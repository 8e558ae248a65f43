"""The FastAPI application and its routes."""

import mimetypes
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Request, Response, Security
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.requests import ClientDisconnect

from wigseg import __version__
from wigseg.errors import WigsegError
from wigseg.io.decoders import ImageTooLargeError
from wigseg.rendering.confidence import DOUBTFUL_THRESHOLD
from wigseg.rendering.options import FILE_TYPES
from wigseg.serve.access import AccessPolicy
from wigseg.serve.fields import (
    ImageFields,
    PromptFields,
    RemoveFields,
    RequestFields,
    ResultFields,
    build_openapi_request_body,
    read_fields,
)
from wigseg.serve.image_cache import ImageCache
from wigseg.serve.limits import Limits
from wigseg.serve.middleware import AdmissionMiddleware
from wigseg.serve.model_pool import ModelPool
from wigseg.serve.worker import ImageResponse, Worker

PAGE_DIRECTORY = Path(__file__).parent / "page"
NOTE_HEADER, CONFIDENCE_HEADER = "Wigseg-Note", "Wigseg-Confidence"
SOURCE_BOX_HEADER = "Wigseg-Source-Box"
# Prevents the page from loading from, or sending to, any other origin.
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {"description": "A file or a field is invalid. `detail` has the cause."},
    413: {"description": "Too many bytes or pixels."},
    503: {"description": "The queue is full."},
}
IMAGE_ROUTE_OPTIONS: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {f"image/{name}": {} for name in FILE_TYPES.values()}}},
}


def _build_note_header(fields: RequestFields | None, warning: str | None = None) -> dict[str, str]:
    note = "; ".join(filter(None, (warning, fields.describe_ignored_fields() if fields else None)))
    return {NOTE_HEADER: quote(note, safe=" ,':;")} if note else {}


def _build_response(result: ImageResponse, fields: RequestFields | None = None) -> Response:
    headers = {"Cache-Control": "no-store"} | _build_note_header(fields, result.warning)
    if result.confidence is not None:
        headers[CONFIDENCE_HEADER] = f"{result.confidence:.3f}"
    if result.source_box:
        headers[SOURCE_BOX_HEADER] = ",".join(f"{value:.2f}" for value in result.source_box)
    return Response(result.content, headers=headers, media_type=f"image/{result.file_type}")


def _build_image_router(worker: Worker, cache: ImageCache) -> APIRouter:
    router = APIRouter(prefix="/api", responses=ERROR_RESPONSES)

    @router.post("/remove", openapi_extra=build_openapi_request_body(RemoveFields), **IMAGE_ROUTE_OPTIONS)
    async def remove_background(request: Request) -> Response:
        """Return the cut-out or the mask of an image. Nothing is cached."""
        fields = await read_fields(request, RemoveFields)
        return _build_response(
            await worker.run_job(request, fields, worker.remove_background, fields), fields
        )

    @router.post("/photos", openapi_extra=build_openapi_request_body(ImageFields))
    async def upload_image(request: Request, response: Response) -> dict[str, str | int]:
        """Cache a decoded image temporarily, so that further requests for it are fast."""
        fields = await read_fields(request, ImageFields)
        session = await worker.run_job(request, fields, worker.open_session, fields)
        response.headers.update(_build_note_header(fields))
        (height, width), orientation = session.header.shape, session.header.orientation
        return {
            "id": cache.add_session(session),
            "width": width,
            "height": height,
            "orientation": orientation,
        }

    @router.post(
        "/photos/{id}/result", openapi_extra=build_openapi_request_body(ResultFields), **IMAGE_ROUTE_OPTIONS
    )
    async def get_result(id: str, request: Request) -> Response:
        """Like `/api/remove`, for a cached image. Send the complete prompt with each request."""
        fields = await read_fields(request, ResultFields)
        result = await worker.run_job(request, fields, worker.render_result, cache.get_session(id), fields)
        return _build_response(result, fields)

    @router.post(
        "/photos/{id}/preview", openapi_extra=build_openapi_request_body(PromptFields), **IMAGE_ROUTE_OPTIONS
    )
    async def get_preview(id: str, request: Request) -> Response:
        """Return a fast, coarse mask whose long edge is at most 1024 pixels."""
        fields = await read_fields(request, PromptFields)
        result = await worker.run_job(request, fields, worker.render_preview, cache.get_session(id), fields)
        return _build_response(result, fields)

    @router.post("/photos/{id}/original", **IMAGE_ROUTE_OPTIONS)
    async def get_original(id: str, request: Request) -> Response:
        """Return the cached image after EXIF rotation, as a PNG that any browser can decode."""
        return _build_response(
            await worker.run_job(request, None, worker.encode_original, cache.get_session(id))
        )

    @router.delete("/photos/{id}", status_code=204)
    async def delete_image(id: str) -> None:
        """Remove an image from the cache."""
        cache.remove_session(id)

    return router


def create_app(models: ModelPool, access: AccessPolicy, limits: Limits) -> FastAPI:
    # FastAPI's default docs page loads its scripts from a CDN.
    app = FastAPIOffline("/api", None, title="wigseg", version=__version__, static_url="/swagger")
    app.add_middleware(AdmissionMiddleware, access=access, limits=limits)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(access.allowed_origins),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[NOTE_HEADER, CONFIDENCE_HEADER, SOURCE_BOX_HEADER],
        )
    # AdmissionMiddleware checks the token. This only declares it in the OpenAPI schema.
    security = [Security(HTTPBearer(auto_error=False))] if access.token else []
    worker, cache = Worker(models, limits), ImageCache(limits.held_photos, limits.held_seconds)
    app.include_router(_build_image_router(worker, cache), dependencies=security)
    mimetypes.add_type("text/javascript", ".js")  # Windows may map .js to text/plain, which browsers reject.
    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(
            PAGE_DIRECTORY / "index.html", headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY}
        )

    @app.get("/api/health")
    async def get_health() -> dict[str, Any]:
        """Return the version and the limits. Responds even while the queue is full."""
        return {
            "status": "ok",
            "version": __version__,
            "limits": asdict(limits),
            "model": models.default_name,
            "models": models.list_names(),
            "doubtful_below": DOUBTFUL_THRESHOLD,
            "needs_token": bool(access.token),
            "cannot_select": worker.selection_error,
        }

    @app.get("/api/remove", include_in_schema=False)
    async def reject_url_request() -> Response:
        detail = "This server fetches no URLs. POST the image as the field 'file' of a multipart form."
        return JSONResponse({"detail": detail}, 405, {"Allow": "POST"})

    @app.exception_handler(WigsegError)
    async def handle_input_error(request: Request, error: WigsegError) -> Response:
        return JSONResponse({"detail": str(error)}, 413 if isinstance(error, ImageTooLargeError) else 400)

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)  # Never delivered: the client has disconnected.

    return app
