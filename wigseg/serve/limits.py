"""Resource limits, which together bound the server's memory use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The field names are JSON keys of /api/health. The prefix mega means 10**6.

    Args:
        megabytes: Maximum size of a request, including all its files.
        megapixels: Maximum size of each image in a request.
        queue: Maximum number of requests that are uploading, queued or running.
        silence_seconds: Read timeout of an upload, after which its queue slot is released.
        held_photos: Capacity of the image cache.
        held_seconds: Time to live of a cached image, since its last use.
    """

    megabytes: int = 100
    megapixels: int = 120
    queue: int = 16
    silence_seconds: float = 30
    held_photos: int = 4
    held_seconds: float = 600
