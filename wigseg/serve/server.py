"""The listening socket and the uvicorn server."""

import socket
from ipaddress import ip_address

import uvicorn
from starlette.types import ASGIApp

from wigseg.errors import WigsegError


def open_listener(host: str, port: int) -> socket.socket:
    """Called before the model is loaded, so that a port in use is reported immediately."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise WigsegError(f"Cannot listen on {host}, port {port}: {cause}. See --host and --port.") from error
    # asyncio sets this only on sockets that it creates. Without it, small responses are delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_base_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    host = "localhost" if ip_address(address).is_unspecified else address
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: ASGIApp) -> uvicorn.Server:
    # An access log would record users' text prompts and the ids of their cached images.
    config = uvicorn.Config(
        app, access_log=False, log_level="warning", ws="none", timeout_graceful_shutdown=10
    )
    return uvicorn.Server(config)
