"""Keeps a key that OpenAI issued from crossing a network in plain text.

OPENAI_API_KEY is often set for a whole shell, so it would otherwise go to whichever server the base URL names.
"""

import base64
import ipaddress
import re
from contextlib import suppress

import httpx2

_ISSUED_BY_OPENAI = re.compile(r"\bsk-(proj|svcacct|admin)-|T3BlbkFJ")
_WITHHELD = "key_withheld"


class KeyGuard:
    """A request hook, so that it sees every request of its client, and each step of a redirect."""

    def __init__(self, base_url: httpx2.URL) -> None:
        self._local_host = base_url.host if _is_loopback(base_url.host) else None

    @property
    def direct_routes(self) -> dict[str, None]:
        """The client's mounts. Without them, HTTP_PROXY would carry a request for this machine over the network."""
        return {str(httpx2.URL(scheme="http", host=self._local_host)): None} if self._local_host else {}

    async def withhold(self, request: httpx2.Request) -> None:
        if request.url.scheme == "https" or request.url.host == self._local_host:
            return
        for name in [name for name, value in request.headers.items() if _holds_key(value)]:
            del request.headers[name]
            request.extensions[_WITHHELD] = True


def key_was_withheld(request: httpx2.Request) -> bool:
    return _WITHHELD in request.extensions


def _holds_key(header: str) -> bool:
    if header.startswith("Basic "):
        with suppress(ValueError):
            header = base64.b64decode(header.removeprefix("Basic ")).decode(errors="replace")
    return bool(_ISSUED_BY_OPENAI.search(header))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
