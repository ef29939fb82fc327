"""A pool of the published size: synthetic vectors in clusters of about 300, with texts of real length."""

import subprocess
import time
from contextlib import closing

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.rig import broker, rig
from benchmarks.throughput import PEER_PYTHON
from benchmarks.traffic import distinct
from streamer.embedding.embedder import make_embedder
from streamer.events import LABELS, Event, Pair
from streamer.learning.replica import Entry, Replica
from streamer.learning.updates import Judgment, StatedPair, Update, Version, generation_of
from streamer.selection.bandit import Bandit
from streamer.selection.policy import Belief
from streamer.selection.situation import survey
from streamer.vectors import joined, pack, snap
from tests.support.cluster import ROOT
from tests.support.fakes import WordEmbedder
from tests.support.waiting import until

_CHUNK = 5_000
_TARGETS = 512


class Space:
    def __init__(self, dimension, size):
        self._rng = np.random.default_rng(0)
        self._centres = self._rng.standard_normal((size // 300, 1, dimension), dtype=np.float32)

    def draw(self, count):
        """A query and its ad have a cosine of about 0.5, as do any two texts of a cluster."""
        noise = self._rng.standard_normal((count, 2, self._centres.shape[2]), dtype=np.float32)
        vectors = self._centres[self._rng.integers(len(self._centres), size=count)] + noise
        return snap(vectors / np.linalg.norm(vectors, axis=2, keepdims=True))


def fill(replica, space, size):
    """Through the code that follows the log. Returns the records applied a second."""
    texts, version, seconds = distinct(_CHUNK, "pool"), Version(0, 0, 0, 0), 0
    for first in range(0, size, _CHUNK):
        entries = []
        for n, text, vectors in zip(range(first, size), texts, space.draw(_CHUNK), strict=False):
            update = Update(
                generation=replica.generation,
                event_id=f"pool-{n}",
                judgment=Judgment(label=LABELS[n % 2], version=version),
                stated=StatedPair(pair=Pair(text["query"], f"{text['ad']['title']} {n}"), version=version),
                vectors=pack(vectors),
            )
            entries.append(Entry(n, update.event_id, update.to_json()))
        started = time.perf_counter()
        replica.apply(entries)
        replica.checkpoint()
        seconds += time.perf_counter() - started
    return size / seconds


def selection(replica, space, settings):
    pool, vectors, shortlist = replica.pool, space.draw(_TARGETS), settings.selection.shortlist
    started = time.perf_counter()
    exact = [pool.indexes[label].search(joined(vectors), shortlist) for label in LABELS]
    flat_rate = _TARGETS / (time.perf_counter() - started)
    started = time.perf_counter()
    replica.upkeep.rebuild_due()
    build_seconds = time.perf_counter() - started

    bandit, events, situations = Bandit(pool, 3, settings.bandit), [Event(**e) for e in distinct(_TARGETS, "e")], []
    with threadpool_limits(1, user_api="blas"):  # as in the worker
        started = time.perf_counter()
        for first in range(0, _TARGETS, 16):
            situations += survey(pool, events[first : first + 16], vectors[first : first + 16], shortlist)
        surveyed = time.perf_counter()
        for number, situation in enumerate(situations):
            bandit.select(situation, Belief(replica.model.fit, 0.5, explore=number % 5 == 0))
        finished = time.perf_counter()
    found = (
        len({m.slot for m in s.shortlist} & {*one, *other}) for s, one, other in zip(situations, *exact, strict=True)
    )
    return {
        "flat_searches_a_second": flat_rate,
        "selections_a_second": _TARGETS / (finished - started),
        "shortlists_scored_a_second": _TARGETS / (finished - surveyed),
        "recall": sum(found) / (2 * shortlist * _TARGETS),
        "index_build_seconds": build_seconds,
    }


def large_pool(sizes: str = "157872,1578728", dimension: int = 384):
    """Selection, memory, restart and end-to-end rate. Any dimension but 384 runs a worker with no torch."""
    toy = {} if dimension == 384 else {"real": False, "TEST_EMBEDDER": f"words:{dimension}"}
    with broker() as address:
        for size in map(int, sizes.split(",")):
            with rig(address) as made:
                embedder = WordEmbedder(dimension) if toy else make_embedder(made.settings.embedder)
                identity = generation_of(embedder.fingerprint), made.topics.id(made.topics.log)
                folder, space = made.folder / "state/worker-0/replica", Space(dimension, size)
                with closing(Replica(made.settings, dimension, *identity, folder)) as replica:
                    figures = {"pool": size, "applied_a_second": fill(replica, space, size)}
                    figures |= selection(replica, space, made.settings)
                del replica
                for first in range(0, size, 50_000):  # the log must be as long as the checkpoint says
                    made.send(made.topics.log, [None] * min(50_000, size - first), key="filler")

                started = time.perf_counter()
                worker = made.worker(state=made.folder / "state", **toy)
                until(lambda worker=worker: worker.get("/readyz")[0] == 200, 600)
                figures["restart_seconds"] = time.perf_counter() - started
                assert worker.metric("pool_size") == size
                made.rate(distinct(256, "warm"))
                yield figures | {
                    "events_a_second": made.rate(distinct(2_048, "e")),
                    "memory_mb": worker.metric("process_resident_memory_bytes") / 1e6,
                    "disk_mb": sum(file.stat().st_size for file in folder.iterdir()) / 1e6,
                }
    rate = subprocess.check_output([PEER_PYTHON, "-m", "benchmarks.peers.vowpal"], cwd=ROOT)
    yield {"vowpal_wabbit_shortlists_scored_a_second": float(rate)}
