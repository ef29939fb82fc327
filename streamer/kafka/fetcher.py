"""Reads single records by partition and offset."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from confluent_kafka import TopicPartition

from streamer.kafka.clients import Kafka
from streamer.kafka.errors import Reconnect
from streamer.kafka.reader import Incoming, Reader

_READ_THROUGH = 200  # offsets; past this, a seek is cheaper
_PATIENCE_SECONDS = 30


class Fetcher(Reader):
    def __init__(self, kafka: Kafka, topic: str) -> None:
        super().__init__(
            kafka,
            topic,
            "archive",
            fetch_wait_max_ms=5,
            max_partition_fetch_bytes=65_536,
            queued_min_messages=_READ_THROUGH,
            fetch_queue_backoff_ms=2,
        )

    def fetch(self, places: Iterable[tuple[int, int]]) -> Iterator[Incoming]:
        """Those that have aged out are left out."""
        wanted: dict[int, deque[int]] = defaultdict(deque)
        for partition, offset in sorted(places):
            wanted[partition].append(offset)
        self._consumer.assign([TopicPartition(self.topic, partition, at[0]) for partition, at in wanted.items()])
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(wanted.values()):
            if time.monotonic() > deadline:
                raise Reconnect(f"{self.topic} does not answer")
            self.positions.clear()
            record = next(self.read(1, 0.1), None)
            for partition, position in self.positions.items():
                deadline = time.monotonic() + _PATIENCE_SECONDS
                offsets = wanted[partition]
                while offsets and offsets[0] < position:
                    if offsets.popleft() == position - 1 and record:
                        yield record
                if offsets and offsets[0] - position > _READ_THROUGH:
                    self._consumer.seek(TopicPartition(self.topic, partition, offsets[0]))
        self._consumer.unassign()
