"""A real broker, a stub LLM in its own process, and real workers."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from benchmarks.traffic import distinct, labelled
from streamer.kafka.local_broker import free_port
from tests.support.broker import GIVEN_BROKER, LocalBroker, listening
from tests.support.cluster import ROOT, Cluster
from tests.support.waiting import until

PEER_PYTHON = ROOT / ".venv/peers/bin/python"  # Quix Streams pins an older confluent-kafka than the worker needs
POOL = labelled(distinct(1_000, "seed"))
LONG_TAIL = 0.8  # of the log of the latency: p99 is 6.4 times the median


class Stopwatch:
    def __enter__(self):
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_):
        self.seconds = time.perf_counter() - self._started


@contextmanager
def broker():
    if GIVEN_BROKER:
        yield GIVEN_BROKER
        return
    with tempfile.TemporaryDirectory(prefix="streamer-bench-") as name, LocalBroker(Path(name)) as one:
        yield one.address


class Rig(Cluster):
    def worker(self, real=True, **settings):
        """With the product's time-outs and threads in place of the tests'. A rehearsal would count as traffic."""
        kept = ("kafka__bootstrap_servers", "kafka__prefix", "kafka__partitions", "llm__base_url", "rehearsal__labels")
        self._defaults = {name: self._defaults[name] for name in kept}
        return self.start(real=real, **settings)

    def seeded_worker(self, **settings):
        self.send_labels(POOL)
        worker = self.worker(**settings)
        worker.reaches("pool_size", len(POOL))
        return worker.ready()

    def llm_totals(self):
        with urllib.request.urlopen(self._defaults["llm__base_url"].replace("/v1", "/totals")) as reply:
            return json.load(reply)

    def llm_load(self, seconds):
        """Calls a second, and the mean number in flight, as the LLM sees them."""
        before = self.llm_totals()
        time.sleep(seconds)
        after = self.llm_totals()
        return [(after[name] - before[name]) / (after["at"] - before["at"]) for name in ("calls", "slot_seconds")]

    def rate(self, events):
        """Events a second, from the first one sent to the last one written, by Kafka's timestamps."""
        expected = len(self.records(self.topics.decisions)) + len(events)
        started = time.time()
        partitions = self.settings.kafka.partitions
        for partition in range(partitions):
            self.send_events(events[partition::partitions], partition=partition)
        # Reading the output as it comes would take CPU from the worker.
        while sum(self.topics.ends(self.topics.decisions).values()) < expected:
            assert all(worker.process.poll() is None for worker in self.workers), self.workers[-1].log
            time.sleep(0.5)
        finished = max(record.timestamp_ms for record in self.records(self.topics.decisions, expected)) / 1000
        return len(events) / (finished - started)


@contextmanager
def rig(address, median=0, spread=0, partitions=1):
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.stub", *map(str, (port, median, spread))]
    with subprocess.Popen(command, cwd=ROOT) as stub, tempfile.TemporaryDirectory(prefix="streamer-bench-") as folder:
        try:
            until(lambda: listening(port))
            with Rig(address, f"http://127.0.0.1:{port}/v1", Path(folder), partitions=partitions) as made:
                yield made
        finally:
            stub.kill()
