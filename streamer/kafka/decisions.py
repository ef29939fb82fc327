"""Reads the records of `labeled-events`."""

from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta

import structlog

from streamer.errors import Reject
from streamer.kafka.reader import Incoming, Reader
from streamer.kafka.topics import Topics
from streamer.kafka.wire.codec import Codec
from streamer.records.decisions import Decision
from streamer.records.period import Period

log = structlog.get_logger()

_LONGEST_DELAY = timedelta(hours=6)
_FIRST_STRETCH = 10_000


def read_decision(record: Incoming, codec: Codec) -> Decision | None:
    try:
        return codec.read_decision(record.value or b"")
    except (ValueError, Reject):
        log.warning("passing over a record that is no decision", partition=record.partition, offset=record.offset)
        return None


def decisions_in(topics: Topics, period: Period) -> Iterator[Decision]:
    """Yield the decisions whose `decided_at` is in the period. An outage can delay their records, so it reads on."""
    topic = topics.decisions
    starts = topics.first_since(topic, period.since) if period.since else {}
    ends = topics.first_since(topic, period.until + _LONGEST_DELAY) if period.until else topics.ends(topic)
    with topics.reading(topic, "export", starts) as reader:
        decisions = (read_decision(record, topics.codec) for record in reader.read_to(ends))
        yield from (one for one in decisions if one and one.decided_at in period)


def latest_decision(topics: Topics, event_id: str) -> Decision | None:
    """Search the key's partition from its end backwards, since people mostly ask about recent events."""
    key = event_id.encode()
    starts = topics.starts(topics.decisions)
    ends = topics.ends(topics.decisions)
    for partition in topics.likely_partitions(topics.decisions, key):
        end = ends[partition]
        stretch = _FIRST_STRETCH
        while end > starts[partition]:
            start = max(starts[partition], end - stretch)
            with closing(Reader(topics.kafka, topics.decisions.name, "explain")) as reader:
                reader.start([partition], {partition: start})
                if found := [record for record in reader.read_to({partition: end}) if record.key == key]:
                    return read_decision(found[-1], topics.codec)
            end = start
            stretch *= 4
    return None


def has_labelled(topics: Topics) -> bool:
    """Return False for a new deployment."""
    return any(topics.ends(topics.decisions).values())
