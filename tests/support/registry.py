"""Apicurio's Schema Registry from Maven, in memory, behind a gateway that tests can take down."""

import subprocess
import tarfile
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from filelock import FileLock
from jgo.constants import MAVEN_CENTRAL_URL

from streamer.kafka.local_broker import HOST, free_port
from tests.support.broker import listening
from tests.support.waiting import until

NAME, VERSION = "apicurio-registry-app", "2.3.1.Final"
HOME = Path.home() / ".cache" / f"streamer-test-registry-{VERSION}"


def _runner():
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / "lock"):
        if not (HOME / "whole").exists():
            url = f"{MAVEN_CENTRAL_URL}/io/apicurio/{NAME}/{VERSION}/{NAME}-{VERSION}-all.tar.gz"
            with urllib.request.urlopen(url) as download, tarfile.open(fileobj=download, mode="r|gz") as archive:
                archive.extractall(HOME, filter="data")
            (HOME / "whole").touch()
    return next(HOME.glob("*runner.jar"))


@contextmanager
def apicurio(folder):
    port = free_port()
    command = ["java", "-XX:TieredStopAtLevel=1", f"-Dquarkus.http.host={HOST}", f"-Dquarkus.http.port={port}"]
    with (
        (folder / "registry.log").open("wb") as log,
        subprocess.Popen([*command, "-jar", _runner()], stdout=log) as java,
    ):
        try:
            until(lambda: listening(port), what="the registry")
            yield f"http://{HOST}:{port}/apis/ccompat/v6"
        finally:
            java.kill()


@contextmanager
def gateway(registry):
    """It asks for the login `user:secret`. Set its `status` to answer every request with that."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = server.status or 401, b"no"
            if not server.status and self.headers["Authorization"] == "Basic dXNlcjpzZWNyZXQ=":
                data = self.rfile.read(int(self.headers["Content-Length"] or 0)) or None
                request = urllib.request.Request(registry + self.path, data, {"Content-Type": "application/json"})
                try:
                    reply = urllib.request.urlopen(request)
                except urllib.error.HTTPError as error:
                    reply = error
                status, body = reply.status, reply.read()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.status, server.url = None, f"http://{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
