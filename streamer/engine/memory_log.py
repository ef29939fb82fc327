"""The learner's work with the log in memory, for uses that have no Kafka."""

from collections.abc import Iterable
from datetime import timedelta
from itertools import count

from more_itertools import batched

from streamer.embedding.embedder import Embedder
from streamer.learning.join import DecisionsInMemory, Joiner
from streamer.learning.replica import Entry, Replica
from streamer.learning.updates import Update, Version, generation_of
from streamer.records.decisions import Decision
from streamer.records.events import ExpertLabel
from streamer.settings import Settings


class MemoryLog:
    def __init__(self, settings: Settings, embedder: Embedder) -> None:
        self.replica = Replica(settings, embedder.dimension, generation_of(embedder.fingerprint))
        self._joiner = Joiner(self.replica, embedder, timedelta.max)
        self._clock = count()

    def learn(self, labels: Iterable[ExpertLabel], decisions: Iterable[Decision] = ()) -> None:
        """Of an event's labels, the last one wins."""
        known = DecisionsInMemory(decisions)
        for batch in batched(labels, 1_000):
            self._append(
                self._joiner.merge([(one, Version(0, 0, 0, next(self._clock))) for one in batch], known).updates
            )
        self.replica.index_builder.rebuild_due()
        self.replica.refit()

    def _append(self, updates: Iterable[Update]) -> None:
        numbered = enumerate(updates, self.replica.offset)
        self.replica.apply(Entry(offset, update.event_id, update.to_json()) for offset, update in numbered)
