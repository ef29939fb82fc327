import os
import re
import socket
import subprocess
from pathlib import Path

from streamer.kafka.local_broker import HOST, free_port, prepare
from tests.support.waiting import until

GIVEN_BROKER = os.environ.get("TEST_KAFKA_BOOTSTRAP_SERVERS")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class LocalBroker:
    """The broker of `streamer broker`, for tests to stop, start and configure."""

    def __init__(self, folder, overrides=None, port=None):
        self.port = port or free_port()
        self.address = f"{HOST}:{self.port}"
        self._folder = folder
        self._log = folder / "kafka.log"
        # A killed broker cannot register again until its old session has lapsed.
        quick = {"broker.session.timeout.ms": 4_000, "broker.heartbeat.interval.ms": 500}
        self.command = prepare(self.port, folder, quick | (overrides or {}))
        self.command.insert(1, "-XX:TieredStopAtLevel=1")  # a short-lived broker would spend its CPU on compiling

    def neighbour(self, node):
        """Another broker of this one's cluster, not yet started."""
        folder, port = self._folder / f"node{node}", free_port()
        settings = dict(line.split("=", 1) for line in Path(self.command[-1]).read_text().splitlines())
        (folder / "topics").mkdir(parents=True, exist_ok=True)
        cluster = re.search("cluster.id=.*", (self._folder / "topics/meta.properties").read_text())[0]
        if not (meta := folder / "topics/meta.properties").exists():
            meta.write_text(f"version=1\nnode.id={node}\n{cluster}\n")
        own = {"process.roles": "broker", "node.id": node, "log.dirs": folder / "topics"}
        return LocalBroker(folder, settings | own | {"listeners": f"PLAINTEXT://{HOST}:{port}"}, port)

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self.command, stdout=log, stderr=log)
        until(lambda: listening(self.port) or self._process.poll() is not None, what="the broker")
        assert self._process.poll() is None, self._log.read_text()[-3000:]

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
