"""Serves the review page on loopback.

Any site that the judge has open can send requests here. So each needs the token, which only the page's own script
sends, and must name this server as its host and origin.
"""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import orjson
import structlog
from pydantic import BaseModel, ValidationError

from streamer.errors import Reject, Stop
from streamer.kafka.errors import Reconnect, RequestFailed
from streamer.operations.review.requests import ReviewRequests
from streamer.operations.review.session import ReviewSession
from streamer.pages import STYLESHEET
from streamer.settings import Settings
from streamer.stores.interface import Store

log = structlog.get_logger()

_HOST = "127.0.0.1"
_MOST_BYTES = 16_384
_HERE = Path(__file__).parent
_FILES = {
    "/": (_HERE / "page.html", "text/html"),
    "/page.js": (_HERE / "page.js", "text/javascript"),
    "/style.css": (STYLESHEET, "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Action(BaseModel):
    action: Literal["state", "answer", "skip", "undo"]
    request: str = ""  # its key
    answer: str = ""  # the one to undo
    choice: str = ""
    reason: str | None = None


class ReviewServer(ThreadingHTTPServer):
    def __init__(self, session: ReviewSession, port: int, token: str) -> None:
        super().__init__((_HOST, port), _Handler)
        self.session = session
        self.token = token
        # In a fragment, the token reaches no log and no Referer.
        self.url = f"http://{_HOST}:{self.server_port}/#{quote(token, safe='')}"


@contextmanager
def review_server(store: Store, settings: Settings, judge: str, port: int, token: str | None) -> Iterator[ReviewServer]:
    with ExitStack() as stack:
        session = ReviewSession(settings, store, ReviewRequests(store, settings.scale, stack), judge)
        try:
            server = stack.enter_context(ReviewServer(session, port, token or secrets.token_urlsafe(24)))
        except OSError as error:
            raise Stop(f"cannot listen on {_HOST}:{port} ({error.strerror}). Choose another --port.") from None
        yield server


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer
    timeout = 10

    def do_GET(self) -> None:
        if not self._is_local():
            self._fail(403, "open the address that `streamer review` printed")
        elif found := _FILES.get(self.path):
            self._reply(200, found[1], found[0].read_bytes())
        else:
            self._fail(404, "no such page")

    def do_POST(self) -> None:
        given, size = self.headers.get("Authorization", ""), self.headers.get("Content-Length", "")
        expected = f"Bearer {quote(self.server.token, safe='')}"
        if not (self._is_local() and secrets.compare_digest(given.encode(), expected.encode())):
            self._fail(403, "open the address that `streamer review` printed, with its token")
        elif not size.isdecimal() or int(size) > _MOST_BYTES:
            self._fail(413, f"a request may have {_MOST_BYTES:,} bytes")
        else:
            self._act(self.rfile.read(int(size)))

    def _act(self, body: bytes) -> None:
        session = self.server.session
        try:
            match asked := Action.model_validate_json(body):
                case Action(action="answer"):
                    state = session.answer(asked.request, asked.choice, asked.reason)
                case Action(action="skip"):
                    state = session.skip(asked.request)
                case Action(action="undo"):
                    state = session.undo(asked.request, asked.answer)
                case _:
                    state = session.state()
        except ValidationError:
            self._fail(400, "the request is malformed")
        except Reject as error:
            self._fail(400, str(error))
        except (Stop, Reconnect, RequestFailed) as error:
            log.warning("Kafka failed, so the review page asks the judge to try again", cause=str(error))
            self._fail(503, "Kafka does not answer. Try again in a moment, or tell whoever runs `streamer review`")
        else:
            self._reply(200, "application/json", orjson.dumps(state))

    def _is_local(self) -> bool:
        """Any port, since a tunnel may forward another. A name that only resolves to loopback is refused."""
        host = self.headers.get("Host", "")
        return host.partition(":")[0] in (_HOST, "localhost") and self.headers.get("Origin") in (None, f"http://{host}")

    def _fail(self, status: int, message: str) -> None:
        self._reply(status, "application/json", orjson.dumps({"error": message}))

    def _reply(self, status: int, kind: str, body: bytes) -> None:
        self.send_response(status)
        for name, value in (
            _HEADERS | {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """A line for each key that is pressed would say nothing."""
