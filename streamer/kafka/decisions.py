"""Reads the records of `labeled-events`."""

from collections.abc import Iterator
from datetime import timedelta

import structlog

from streamer.errors import Reject
from streamer.kafka.reader import Incoming
from streamer.kafka.topics import Topics
from streamer.kafka.wire.codec import Codec
from streamer.records.decisions import Decision
from streamer.records.period import Period

log = structlog.get_logger()

_LONGEST_DELAY = timedelta(hours=6)


def read_decision(record: Incoming, codec: Codec) -> Decision | None:
    try:
        return codec.read_decision(record.value or b"")
    except (ValueError, Reject):
        log.warning("passing over a record that is no decision", partition=record.partition, offset=record.offset)
        return None


def decisions_in(topics: Topics, period: Period) -> Iterator[Decision]:
    """By `decided_at`. A record is written after that time, and mostly within seconds, but an outage can delay it."""
    topic = topics.decisions
    starts = topics.first_since(topic, period.since) if period.since else {}
    ends = topics.first_since(topic, period.until + _LONGEST_DELAY) if period.until else topics.ends(topic)
    with topics.reading(topic, "export", starts) as reader:
        decisions = (read_decision(record, topics.codec) for record in reader.read_to(ends))
        yield from (one for one in decisions if one and one.decided_at in period)


def has_labelled(topics: Topics) -> bool:
    """Return False for a new deployment."""
    return any(topics.ends(topics.decisions).values())
