import os
import socket
import subprocess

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
        self._log = folder / "kafka.log"
        # A killed broker cannot register again until its old session has lapsed.
        quick = {"broker.session.timeout.ms": 4_000, "broker.heartbeat.interval.ms": 500}
        self.command = prepare(self.port, folder, quick | (overrides or {}))
        self.command.insert(1, "-XX:TieredStopAtLevel=1")  # a short-lived broker would spend its CPU on compiling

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
