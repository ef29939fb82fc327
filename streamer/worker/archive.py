"""Fetches single decisions back from `labeled-events`, by the places that the ledger keeps."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import structlog
from confluent_kafka import TopicPartition
from pydantic import ValidationError

from streamer.events import Decision
from streamer.learning.ledger import Place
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
    def __init__(self, kafka: Kafka, topic: str) -> None:
        consumer = kafka.consumer(
            "archive",
            fetch_wait_max_ms=5,
            max_partition_fetch_bytes=65_536,
            queued_min_messages=_READ_THROUGH,
            fetch_queue_backoff_ms=2,
        )
        self._reader = Reader(consumer, topic)

    def fetch(self, places: Sequence[Place]) -> list[Decision]:
        """`places` are in topic order. Those that have aged out are counted, and left out."""
        records = list(self._records(places)) if places else []
        if lost := len(places) - len(records):
            metrics.offsets_lost.inc(lost)
            log.error("decisions aged out within the join window; raise the topic's retention.ms", lost=lost)
        return [decision for record in records if (decision := read_decision(record))]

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
