"""Builds dead letters that the broker will take."""

import structlog

from streamer.errors import Reject, Stop
from streamer.kafka.clients import MAX_MESSAGE_BYTES
from streamer.kafka.errors import TooLarge
from streamer.kafka.reader import Incoming
from streamer.kafka.writer import Headers, Outgoing

log = structlog.get_logger()

HEADER_PREFIX = "streamer."
REDRIVEN = (HEADER_PREFIX + "redriven", b"1")
_OWN_BYTES = 4_096  # our headers, and Kafka's framing
_HEADER_FRAMING_BYTES = 10


def size_of(record: Incoming) -> int:
    headers = sum(len(name.encode()) + len(value or b"") + _HEADER_FRAMING_BYTES for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers


def fact(letter: Incoming, name: str) -> str:
    value = dict(letter.headers).get(HEADER_PREFIX + name) or ""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def source_of(letter: Incoming) -> tuple[str, int, int] | None:
    """Return the topic, partition and offset that a dead letter came from, or None for a record that is none."""
    topic, partition, offset = (fact(letter, f"source.{part}") for part in ("topic", "partition", "offset"))
    is_ours = topic and partition.isdecimal() and offset.isdecimal()
    return (topic, int(partition), int(offset)) if is_ours else None


class DeadLetters:
    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._limit = MAX_MESSAGE_BYTES - _OWN_BYTES

    def letter(self, record: Incoming, error: Reject) -> Outgoing:
        """What cannot be copied is named in `omitted`, and stays at the source offset."""
        whole = size_of(record) <= self._limit
        facts = {
            "schema_version": 1,
            "reason": error.reason,
            "detail": error,
            "source.topic": record.topic,
            "source.partition": record.partition,
            "source.offset": record.offset,
        }
        if not whole or record.lost_headers:
            facts["omitted"] = "headers" if whole else "record"
        headers: Headers = [(HEADER_PREFIX + name, str(value)) for name, value in facts.items()]
        if not whole:
            return Outgoing(self._topic, None, None, headers)
        return Outgoing(self._topic, record.key, record.value, [*record.headers, *headers])

    def shrink(self, error: TooLarge, rejected: list[Incoming]) -> None:
        """We may not be allowed to read the topic's limit, so it is learned from what the broker refuses."""
        copied = [size for size in map(size_of, rejected) if _OWN_BYTES < size <= self._limit]
        if not copied or error.topic not in (self._topic, None):
            raise Stop(f"{error}. Raise the topic's max.message.bytes.")
        self._limit = max(copied) - 1
        log.warning("larger dead letters will only point to their records", topic=self._topic, bytes=self._limit)
