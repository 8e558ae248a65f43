"""The in-memory cache of uploaded images."""

import asyncio
import secrets

from starlette.exceptions import HTTPException

from wigseg.serve.image_session import ImageSession


class ImageCache:
    """An LRU cache whose entries also expire. It is not thread-safe: only the event loop uses it."""

    def __init__(self, capacity: int, ttl_seconds: float) -> None:
        self._capacity, self._ttl_seconds = capacity, ttl_seconds
        self._entries: dict[str, tuple[ImageSession, asyncio.TimerHandle]] = {}  # Least recently used first.

    def add_session(self, session: ImageSession) -> str:
        """Return an unguessable id."""
        session_id = secrets.token_urlsafe(16)
        self._refresh_entry(session_id, session)
        if len(self._entries) > self._capacity:
            self.remove_session(next(iter(self._entries)))
        return session_id

    def get_session(self, session_id: str) -> ImageSession:
        if session_id not in self._entries:
            raise HTTPException(404, f"No cached image has the id {session_id!r}. Upload it again.")
        session = self._entries[session_id][0]
        self._refresh_entry(session_id, session)
        return session

    def remove_session(self, session_id: str) -> None:
        if entry := self._entries.pop(session_id, None):
            entry[1].cancel()

    def _refresh_entry(self, session_id: str, session: ImageSession) -> None:
        self.remove_session(session_id)
        timer = asyncio.get_running_loop().call_later(self._ttl_seconds, self.remove_session, session_id)
        self._entries[session_id] = session, timer
