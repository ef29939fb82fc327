"""Finds where the labelers have got to in the input topic, even if Kafka has forgotten their offsets.

Invariant: the commit of a dead letter holds its partition's bookmark, and so does any commit that comes
BOOKMARK_SECONDS after the last one. Only labels can therefore be ahead of a bookmark. They were written soon after it,
and each names its input's offset.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import structlog

from streamer.errors import Reject
from streamer.kafka.bookmarks import Bookmark, Bookmarks
from streamer.kafka.clients import LABELERS
from streamer.kafka.decisions import read_decision
from streamer.kafka.fetcher import Fetcher
from streamer.kafka.topics import Topics

log = structlog.get_logger()

BOOKMARK_SECONDS = 10
# With room for a slow commit, and for workers whose clocks differ.
_AFTER_A_BOOKMARK = timedelta(seconds=BOOKMARK_SECONDS + 120)
_FIRST_STRETCH = 5_000  # offsets of each partition of labeled-events


class _Labelled(NamedTuple):
    """An input record that has a label."""

    partition: int
    offset: int
    event_id: str
    written_ms: int


def labelers_positions(topics: Topics, partitions: list[int], *, stable: bool = False) -> dict[int, int] | None:
    """Return each partition's next offset, or None if this deployment has never had a position in the topic.

    A partition that is left out is new, and is read from its beginning.
    """
    committed = topics.committed(LABELERS, topics.events, partitions, stable=stable)
    if len(committed) == len(partitions):
        return committed
    bookmarks = Bookmarks(topics, LABELERS, topics.events).read()
    if bookmarks is None:
        return committed or _from_labels_alone(topics) or None
    lost = {p: bookmark for p, bookmark in bookmarks.items() if p in partitions and p not in committed}
    recovered = _from_bookmarks(topics, lost)
    if recovered:
        log.info("the group has no offsets for these partitions, so their bookmarks count", offsets=recovered)
    return recovered | committed


def _from_bookmarks(topics: Topics, bookmarks: Mapping[int, Bookmark]) -> dict[int, int]:
    positions = {partition: bookmark.offset for partition, bookmark in bookmarks.items()}
    if topics.kafka.settings.delivery != "exactly-once":
        return positions  # without transactions, a label does not show that those before it were written
    ends = topics.ends(topics.events, settled=False)
    behind = {p: bookmark for p, bookmark in bookmarks.items() if bookmark.offset < ends[p]}
    for period in _periods_after(behind):
        first, last = (topics.first_since(topics.decisions, moment, settled=False) for moment in period)
        for one in _labelled_between(topics, first, last):
            # A label from before the bookmark may be from before an operator's rewind, too.
            if one.partition in behind and one.written_ms >= behind[one.partition].written_ms:
                positions[one.partition] = max(positions[one.partition], one.offset + 1)
    return positions


def _periods_after(bookmarks: Mapping[int, Bookmark]) -> list[tuple[datetime, datetime]]:
    """Return the times in which labels ahead of these bookmarks were written, with overlaps merged."""
    periods: list[tuple[datetime, datetime]] = []
    for written_ms in sorted(bookmark.written_ms for bookmark in bookmarks.values()):
        written = datetime.fromtimestamp(written_ms // 1000, UTC)
        overlaps = periods and written <= periods[-1][1]
        since = periods.pop()[0] if overlaps else written
        periods.append((since, written + _AFTER_A_BOOKMARK))
    return periods


def _from_labels_alone(topics: Topics) -> dict[int, int]:
    """Search `labeled-events` backwards, for a deployment whose offsets were lost before it had any bookmark."""
    if topics.decisions.name not in topics.existing():
        return {}
    input_starts, input_ends = topics.starts(topics.events), topics.ends(topics.events)
    wanted = {partition for partition, end in input_ends.items() if end > input_starts[partition]}
    starts, ends = topics.starts(topics.decisions), topics.ends(topics.decisions, settled=False)
    latest: dict[int, _Labelled] = {}
    stretch = _FIRST_STRETCH
    while ends != starts and not wanted <= latest.keys():
        firsts = {partition: max(starts[partition], end - stretch) for partition, end in ends.items()}
        for one in _labelled_between(topics, firsts, ends):
            latest[one.partition] = max(one, latest.get(one.partition, one))
        if not latest:  # the deployment has been reading another topic
            break
        ends, stretch = firsts, 4 * stretch
    if not _are_still_there(topics, latest, input_ends):
        return {}
    positions = {partition: one.offset + 1 for partition, one in latest.items()}
    log.info("the group has no offsets and no bookmarks, so the latest labels count", offsets=positions)
    return positions


def _are_still_there(topics: Topics, labelled: Mapping[int, _Labelled], ends: Mapping[int, int]) -> bool:
    """Return False if the offsets now hold other events, because the topic has been recreated."""
    if not labelled or any(one.offset >= ends.get(one.partition, 0) for one in labelled.values()):
        return False
    with closing(Fetcher(topics.kafka, topics.events.name)) as fetcher:
        for record in fetcher.fetch((one.partition, one.offset) for one in labelled.values()):
            with suppress(Reject):  # input.fields may have changed since
                event = topics.inputs.event(record)
                if not event or event.event_id != labelled[record.partition].event_id:
                    return False
    return True


def _labelled_between(topics: Topics, starts: Mapping[int, int], ends: Mapping[int, int]) -> Iterator[_Labelled]:
    with topics.reading(topics.decisions, "positions", starts) as reader:
        for record in reader.read_to(ends):
            decision = read_decision(record, topics.codec)
            if decision and decision.decision_id.startswith(f"{topics.events.name}:"):
                _, partition, offset = decision.decision_id.split(":")
                yield _Labelled(int(partition), int(offset), decision.event_id, record.timestamp_ms)
