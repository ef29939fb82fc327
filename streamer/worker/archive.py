"""Fetches single decisions back from `labeled-events`, by the places that the ledger keeps."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence

import structlog
from cachetools import LRUCache
from confluent_kafka import TopicPartition
from pydantic import ValidationError

from streamer.events import Decision
from streamer.learning.join import Candidate
from streamer.learning.ledger import Ledger, Place
from streamer.worker import metrics
from streamer.worker.kafka import Kafka, Reconnect
from streamer.worker.reader import Incoming, Reader

log = structlog.get_logger()

_READ_THROUGH = 200  # offsets; past this, a seek is cheaper
_PATIENCE_SECONDS = 30


def read_decision(record: Incoming) -> Decision | None:
    try:
        return Decision.model_validate_json(record.value or b"")
    except ValidationError:
        log.warning("passing over a record that is no decision", partition=record.partition, offset=record.offset)
        return None


class Archive:
    def __init__(self, kafka: Kafka, topic: str, ledger: Ledger) -> None:
        self._ledger = ledger
        # An id with thousands of decisions is read once, and not again for each of its labels.
        self._candidates: LRUCache[Place, Candidate] = LRUCache(100_000)
        self._decisions: LRUCache[Place, Decision] = LRUCache(1_024)
        self._places: dict[Candidate, Place] = {}  # of those offered since the last `load`
        consumer = kafka.consumer(
            "archive",
            fetch_wait_max_ms=5,
            max_partition_fetch_bytes=65_536,
            queued_min_messages=_READ_THROUGH,
            fetch_queue_backoff_ms=2,
        )
        self._reader = Reader(consumer, topic)

    def candidates(self, event_ids: Collection[str]) -> list[Candidate]:
        return [found for found in self.at(self._ledger.find(event_ids)) if found.event_id in event_ids]

    def at(self, places: Sequence[Place]) -> list[Candidate]:
        found = {place: self._candidates[place] for place in places if place in self._candidates}
        for place, decision in self._fetch([place for place in places if place not in found]):
            found[place] = self._candidates[place] = Candidate.of(decision, decision.event_id)
        self._places |= {candidate: place for place, candidate in found.items()}
        return list(found.values())

    def load(self, candidates: Sequence[Candidate]) -> list[Decision]:
        places, self._places = [self._places[candidate] for candidate in candidates], {}
        at_hand = {place: self._decisions[place] for place in places if place in self._decisions}
        return list((at_hand | dict(self._fetch([place for place in places if place not in at_hand]))).values())

    def _fetch(self, places: Sequence[Place]) -> Iterator[tuple[Place, Decision]]:
        """Those that have aged out are counted, and left out."""
        lost = len(places)
        for record in self._records(sorted(places)) if places else ():
            lost -= 1
            if decision := read_decision(record):
                self._decisions[place := Place(record.partition, record.offset)] = decision
                yield place, decision
        if lost:
            metrics.offsets_lost.inc(lost)
            log.error("decisions aged out within the join window; raise the topic's retention.ms", lost=lost)

    def close(self) -> None:
        self._reader.consumer.close()

    def _records(self, places: Sequence[Place]) -> Iterator[Incoming]:
        reader, consumer = self._reader, self._reader.consumer
        wanted: dict[int, deque[int]] = defaultdict(deque)
        for place in places:
            wanted[place.partition].append(place.offset)
        consumer.assign([TopicPartition(reader.topic, partition, offsets[0]) for partition, offsets in wanted.items()])
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(wanted.values()):
            if time.monotonic() > deadline:
                raise Reconnect(f"{reader.topic} does not answer")
            reader.positions.clear()
            record = next(reader.read(1, 0.1), None)
            for partition, position in reader.positions.items():
                deadline = time.monotonic() + _PATIENCE_SECONDS
                offsets = wanted[partition]
                while offsets and offsets[0] < position:
                    if offsets.popleft() == position - 1 and record:
                        yield record
                if offsets and offsets[0] - position > _READ_THROUGH:
                    consumer.seek(TopicPartition(reader.topic, partition, offsets[0]))
        consumer.unassign()
