"""A real broker, a stub LLM in its own process, and real workers."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.traffic import distinct, labelled
from streamer.kafka.local_broker import free_port
from tests.support.broker import GIVEN_BROKER, LocalBroker, listening
from tests.support.cluster import ROOT, Cluster
from tests.support.waiting import until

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


class Stub(NamedTuple):
    url: str

    def totals(self):
        with urllib.request.urlopen(self.url.replace("/v1", "/totals")) as reply:
            return json.load(reply)

    def load(self, seconds):
        """Calls a second, and the mean number in flight, as the LLM sees them."""
        before = self.totals()
        time.sleep(seconds)
        after = self.totals()
        return [(after[name] - before[name]) / (after["at"] - before["at"]) for name in ("calls", "slot_seconds")]


@contextmanager
def stub_llm(median=0, spread=0):
    port = free_port()
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.stub", *map(str, (port, median, spread))], cwd=ROOT
    ) as stub:
        try:
            until(lambda: listening(port))
            yield Stub(f"http://127.0.0.1:{port}/v1")
        finally:
            stub.kill()


@contextmanager
def rig(address, median=0, spread=0, partitions=1):
    with (
        stub_llm(median, spread) as llm,
        tempfile.TemporaryDirectory(prefix="streamer-bench-") as folder,
        Rig(address, llm.url, Path(folder), partitions=partitions) as made,
    ):
        made.llm = llm
        yield made
