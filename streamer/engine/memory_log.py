"""The learner's work with the log in memory, for uses that have no Kafka."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from itertools import count

from more_itertools import batched

from streamer.embedding.embedder import Embedder
from streamer.engine.pipeline import Pipeline
from streamer.engine.rehearsal import Rehearser
from streamer.errors import Reject
from streamer.learning.join import DecisionsInMemory, Joiner
from streamer.learning.replica import Entry, Replica
from streamer.learning.updates import Update, Version, generation_of
from streamer.records.decisions import Decision
from streamer.records.events import Event, ExpertLabel
from streamer.settings import Settings

_EVIDENCE_BATCH = 1_000
_FIRST_REHEARSALS = 64


class MemoryLog:
    def __init__(self, settings: Settings, embedder: Embedder) -> None:
        self.replica = Replica(settings, embedder.dimension, generation_of(embedder.fingerprint))
        self._joiner = Joiner(self.replica, embedder, timedelta.max)
        self.rehearser = Rehearser(settings, self.replica)
        self._clock = count()
        self._writing = threading.Lock()  # an interrupted caller's thread may still be at work

    def learn(self, labels: Iterable[ExpertLabel], decisions: Iterable[Decision] = ()) -> None:
        """Of an event's labels, the last one wins."""
        known = DecisionsInMemory(decisions)
        with self._writing:
            for batch in batched(labels, 1_000):
                versioned = [(label, Version(0, 0, 0, next(self._clock))) for label in batch]
                self._append(self._joiner.merge(versioned, known).updates)
            self.replica.index_builder.rebuild_due()
            self.replica.refit()

    async def rehearse(self, pipeline: Pipeline, on_each: Callable[[], None] = lambda: None) -> None:
        # The bandit learns between batches. They grow, since it changes less and less, and each one idles the LLM.
        size, results = _FIRST_REHEARSALS, list[tuple[Event, Decision | Reject]]()
        while events := (await asyncio.to_thread(self._log_rehearsals, results))[:size]:
            results = list(zip(events, await pipeline.decide(events, on_each, rehearsal=True), strict=True))
            size += size // 2

    def _log_rehearsals(self, results: Iterable[tuple[Event, Decision | Reject]]) -> list[Event]:
        """Returns those that are still due."""
        with self._writing:
            self._append(self.rehearser.records(self.rehearser.rehearsals(results)))
            while updates := self.rehearser.gather_evidence(_EVIDENCE_BATCH):
                self._append(updates)
            self.replica.refit()
            return self.rehearser.due()

    def _append(self, updates: Iterable[Update]) -> None:
        numbered = enumerate(updates, self.replica.offset)
        self.replica.apply(Entry(offset, update.event_id, update.to_json()) for offset, update in numbered)
