"""Admission control before a request is parsed: access policy, queue length and body size."""

import asyncio
from collections import deque
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wigseg.serve.access import AccessPolicy
from wigseg.serve.limits import Limits

DRAIN_TIMEOUT_SECONDS = 10


class _BufferedBody:
    """Buffers a request's body, within the size limit and the read timeout."""

    def __init__(self, receive: Receive, limits: Limits) -> None:
        self._receive, self._limits = receive, limits
        self._messages: deque[Message] = deque()
        self._is_complete = False

    def check_size(self, byte_count: int) -> None:
        if byte_count > self._limits.megabytes * 10**6:
            raise HTTPException(413, f"The upload exceeds the limit of {self._limits.megabytes} MB.")

    async def _receive_message(self) -> Message:
        message = await self._receive()
        self._is_complete = not message.get("more_body")
        return message

    async def read_all(self) -> None:
        byte_count = 0
        while not self._is_complete:
            try:
                async with asyncio.timeout(self._limits.silence_seconds):
                    self._messages.append(await self._receive_message())
            except TimeoutError:
                detail = f"The upload timed out after {self._limits.silence_seconds} s without data."
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            byte_count += len(self._messages[-1].get("body", b""))
            self.check_size(byte_count)

    async def replay_message(self) -> Message:
        return self._messages.popleft() if self._messages else await self._receive()

    async def discard_remainder(self) -> None:
        self._messages.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                while not self._is_complete:
                    await self._receive_message()


class AdmissionMiddleware:
    """ASGI middleware. GET requests access no image, so they need neither a token nor a queue slot."""

    def __init__(self, app: ASGIApp, access: AccessPolicy, limits: Limits) -> None:
        self.app, self.access, self.limits = app, access, limits
        self._pending_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, body = Headers(scope=scope), _BufferedBody(receive, self.limits)
        try:
            self._check_access(headers, needs_token=scope["method"] not in ("GET", "HEAD"))
            if scope["method"] != "POST":
                return await self.app(scope, receive, send)
            body.check_size(int(headers.get("content-length", 0)))
            await self._admit_request(scope, body, send)
        except HTTPException as error:
            await _send_rejection(error, body, send)

    def _check_access(self, headers: Headers, needs_token: bool) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self.access.allows_host(host):
            raise HTTPException(403, f"The Host header {host!r} is not allowed. See --allow-host.")
        if not self.access.allows_origin(origin, host):
            raise HTTPException(403, f"The Origin header {origin!r} is not allowed. See --allow-origin.")
        if needs_token and not self.access.allows_credentials(headers.get("authorization", "")):
            message = "This server requires its token, as 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def _admit_request(self, scope: Scope, body: _BufferedBody, send: Send) -> None:
        if self._pending_count >= self.limits.queue:
            message = f"The server is busy with {self._pending_count} requests. Try again shortly."
            raise HTTPException(503, message, {"Retry-After": "2"})
        self._pending_count += 1
        try:
            await body.read_all()
            await self.app(scope, body.replay_message, send)
        finally:
            self._pending_count -= 1


async def _send_rejection(error: HTTPException, body: _BufferedBody, send: Send) -> None:
    """Respond immediately but close late: many clients read the response only after their upload ends."""
    response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    await body.discard_remainder()
    await send({"type": "http.response.body"})
