"""`/metrics`, `/healthz` and `/readyz`."""

import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orjson
import structlog
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from streamer.errors import Stop
from streamer.settings.sections import MetricsSettings
from streamer.worker.monitor.metrics import REGISTRY, healthy
from streamer.worker.role import Problem

log = structlog.get_logger()


def respond(path: str, problems: Callable[[], list[Problem]]) -> tuple[int, str, bytes]:
    if path == "/metrics":
        return 200, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(REGISTRY)
    if path not in ("/healthz", "/readyz"):
        return 404, "text/plain", b"Try /metrics, /healthz or /readyz.\n"
    found = problems()
    failing = any(problem.restart_may_help or path == "/readyz" for problem in found)
    status = "failing" if failing else "degraded" if found else "ok"
    body = orjson.dumps({"status": status, "problems": [problem.text for problem in found]})
    return 503 if failing else 200, "application/json", body + b"\n"


def serve_http(settings: MetricsSettings, problems: Callable[[], list[Problem]]) -> None:
    healthy.set_function(lambda: not any(problem.restart_may_help for problem in problems()))

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            code, kind, body = respond(self.path.partition("?")[0], problems)
            self.send_response(code)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes and scrapes would drown the log."""

    try:
        server = ThreadingHTTPServer((settings.host, settings.port), Handler)
    except OSError as error:
        raise Stop(
            f"cannot listen on {settings.host}:{settings.port} ({error.strerror}). "
            "Set another metrics.port (STREAMER_METRICS__PORT), or 0 for any free one."
        ) from None
    threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
    log.info("serving metrics and health", url=f"http://{settings.host}:{server.server_port}")
