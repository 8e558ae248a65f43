"""Access control: allowed Host headers, allowed origins, and the token."""

import re
import secrets
import socket
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from wigseg.errors import WigsegError


@dataclass(frozen=True)
class AccessPolicy:
    """The default policy allows only local programs and same-origin pages.

    Args:
        token: The secret that every request except GET and HEAD must carry.
        allowed_hosts: Host names that are accepted in addition to localhost.
        allowed_origins: Origins that may send cross-origin requests, such as 'https://shop.example'.
    """

    token: str | None = None
    allowed_hosts: frozenset[str] = frozenset()
    allowed_origins: frozenset[str] = frozenset()

    def allows_host(self, host_header: str) -> bool:
        """Prevents DNS rebinding, with which another site would appear same-origin."""
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
            # An IP address cannot be rebound. Only a server with a token is reachable remotely.
            return (
                name in {"localhost", *self.allowed_hosts} or ip_address(name).is_loopback or bool(self.token)
            )
        except ValueError:
            return False

    def allows_origin(self, origin: str | None, host: str) -> bool:
        """Browsers send the Origin header. For other clients, `origin` is None."""
        return origin in {None, f"http://{host}", f"https://{host}", *self.allowed_origins}

    def allows_credentials(self, authorization: str) -> bool:
        """Accept the token as a bearer token, or as the Basic password for clients that take only a URL."""
        if self.token is None:
            return True
        scheme, _, value = authorization.partition(" ")
        try:
            provided_token = (
                b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else value.encode()
            )
        except ValueError:
            return False
        return secrets.compare_digest(provided_token, self.token.encode())


def build_access_policy(
    host: str,
    address: str,
    token: str | None = None,
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
) -> AccessPolicy:
    """Build the policy for `host`, bound to the IP `address`. A remotely reachable server gets a token."""
    if token and not re.fullmatch(r"[\w.~+/=-]{16,}", token, re.ASCII):
        raise WigsegError("The token must have 16 or more characters from A-Z a-z 0-9 . ~ + / = _ -")
    for name in allowed_hosts:
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise WigsegError(f"--allow-host expects a host name such as photos.example, not {name!r}")
    for origin in allowed_origins:
        if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", origin, re.ASCII):
            raise WigsegError(
                f"--allow-origin expects an origin such as https://shop.example, not {origin!r}"
            )
    if allowed_hosts or not ip_address(address).is_loopback:
        token = token or secrets.token_urlsafe(24)
        allowed_hosts = [*allowed_hosts, socket.gethostname(), f"{socket.gethostname()}.local"]
    return AccessPolicy(
        token or None,
        frozenset(name.lower() for name in (host, *allowed_hosts) if name),
        frozenset(origin.lower().rstrip("/") for origin in allowed_origins),
    )
