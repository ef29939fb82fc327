"""Reads the records of `labeled-events`."""

from collections.abc import Iterator
from datetime import timedelta

import structlog
from pydantic import ValidationError

from streamer.kafka.reader import Incoming
from streamer.kafka.topics import Topics
from streamer.records.decisions import Decision
from streamer.records.period import Period

log = structlog.get_logger()

_LONGEST_DELAY = timedelta(hours=6)


def read_decision(record: Incoming) -> Decision | None:
    try:
        return Decision.model_validate_json(record.value or b"")
    except ValidationError:
        log.warning("passing over a record that is no decision", partition=record.partition, offset=record.offset)
        return None


def decisions_in(topics: Topics, period: Period) -> Iterator[Decision]:
    """By `decided_at`. A record is written after that time, and mostly within seconds, but an outage can delay it."""
    topic = topics.decisions
    starts = topics.first_since(topic, period.since) if period.since else {}
    ends = topics.first_since(topic, period.until + _LONGEST_DELAY) if period.until else topics.ends(topic)
    with topics.reading(topic, "export", starts) as reader:
        yield from (one for one in map(read_decision, reader.read_to(ends)) if one and one.decided_at in period)
