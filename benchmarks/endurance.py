"""What must stay flat as time passes."""

import random
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import psutil

from benchmarks.rig import POOL, Stopwatch, broker, rig
from benchmarks.traffic import distinct
from streamer.learning.ledger import Ledger, LedgerRow, Place
from tests.support.fakes import SimulatedLlm, ToyEngine, case, shop

_MS_APART = 8.64  # 10 million a day


def ledger(decisions: int = 10_000_000):
    """Memory, insert rate and look-up time as the ledger fills, with commits as the learner makes them."""
    with tempfile.TemporaryDirectory(prefix="streamer-bench-") as name:
        book, rng, step = Ledger(Path(name) / "ledger", "", timedelta(days=7)), random.Random(0), decisions // 5
        for size in range(step, decisions + 1, step):
            started = committed = time.perf_counter()
            for first in range(size - step, size, 2_000):
                book.add(
                    LedgerRow(f"e{n}", round(n * _MS_APART), Place(n % 6, n // 6)) for n in range(first, first + 2_000)
                )
                if time.perf_counter() > committed + 5:
                    book.commit()
                    committed = time.perf_counter()
            book.commit()
            filled = time.perf_counter()
            found = sum(len(book.find([f"e{n}" for n in rng.sample(range(size), 100)])) for _ in range(100))
            assert found == 10_000
            yield {
                "decisions": size,
                "inserts_a_second": step / (filled - started),
                "find_microseconds": (time.perf_counter() - filled) * 100,
                "memory_mb": psutil.Process().memory_info().rss / 1e6,
                "bytes_a_row": (Path(name) / "ledger").stat().st_size / size,
            }


def learner(decisions: int = 500_000):
    """With no ledger: the time from its election to its first label, and how fast it reads decisions of 2 KB."""
    with broker() as address, rig(address, partitions=6) as made:
        for first in range(0, decisions, 10_000):
            made.send(
                made.topics.decisions, ({"event_id": n, "rest": "x" * 2_000} for n in range(first, first + 10_000))
            )
        made.send_labels(POOL[:1])
        worker = made.worker(role="learner", real=False)
        worker.reaches("learner_active", 1)
        with Stopwatch() as reading:
            with Stopwatch() as first:
                worker.reaches("pool_size", 1)
            worker.reaches("expert_labels_total", 1)
        yield {"first_label_seconds": first.seconds, "decisions_a_second": decisions / reading.seconds}


def repeats(sizes: str = "3000,30000"):
    """The join's time for each decision of one id, and selection's beside one pair labelled under many ids."""
    for size in map(int, sizes.split(",")):
        engine, others = ToyEngine(shop(500, "pool")), shop(500, "new")
        with Stopwatch() as before:
            engine.plan(others)
        engine.teach([case(f"twin{n}", "thing1", "thing1 twin") for n in range(size)])
        with Stopwatch() as after:
            engine.plan(others)
        decision = engine.decide(others[:1], SimulatedLlm(lambda *_: 0.7))[0]
        decisions = [decision.model_copy(update={"decision_id": str(n)}) for n in range(size)]
        with Stopwatch() as joining:
            engine.teach(others[:1], decisions)
        yield {
            "repeats": size,
            "join_microseconds_a_decision": 1e6 * joining.seconds / size,
            "selection_slowed_by": after.seconds / before.seconds,
        }


def soak(minutes: int = 30, rate: int = 20):
    """A worker's memory and join time under steady events, a tenth of which get a label 10 s later."""
    with broker() as address, rig(address, 0.4, 0.5, partitions=6) as made:
        # Small caches fill in the first minutes, so that growth after that would be a leak.
        worker = made.seeded_worker(embedder__cache_size=5_000, skip__cache_size=2_000)
        begun, labels, joins = time.monotonic(), 0, []
        for second in range(1, 60 * minutes + 1):
            made.send_events(distinct(rate, f"{second}-"))
            if second > 10 and second % 5 == 0:
                ids = [f"{second - 10}-{n}" for n in range(rate // 2)]
                sent, labels = time.monotonic(), labels + len(ids)
                made.send_labels({"event_id": key, "label": random.choice(["relevant", "irrelevant"])} for key in ids)
                worker.reaches("model_records", labels, state="rewarded")
                joins.append(time.monotonic() - sent)
            if second % (10 * minutes) == 0:
                memory = worker.metric("process_resident_memory_bytes") / 1e6
                yield {
                    "minute": second // 60,
                    "memory_mb": memory,
                    "median_join_seconds": sorted(joins)[len(joins) // 2],
                }
                joins.clear()
            time.sleep(max(0, begun + second - time.monotonic()))
