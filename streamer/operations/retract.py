"""Withdraws expert labels."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from streamer.errors import Reject, Stop
from streamer.kafka.dead_letters import fact
from streamer.kafka.sender import Sender
from streamer.kafka.topics import Topics
from streamer.learning.join import version_of
from streamer.records.events import ExpertLabel
from streamer.records.parsing import encode, parse
from streamer.settings import Settings


def retract(
    settings: Settings,
    ids: Collection[str],
    source: str | None,
    since: datetime | None,
    until: datetime | None,
    *,
    dry_run: bool,
) -> dict[str, Any]:
    """Those standing labels that match every filter given."""
    topics, wanted = Topics(settings), set(ids)
    first, last = (moment and moment.replace(tzinfo=moment.tzinfo or UTC) for moment in (since, until))

    def matches(label: ExpertLabel) -> bool:
        assert label.labeled_at
        in_time = (not first or first <= label.labeled_at) and (not last or label.labeled_at < last)
        return in_time and source in (None, label.source) and (not wanted or label.event_id in wanted)

    standing, others = {}, set()
    for label in _in_order(topics):
        standing[label.event_id] = label
        if label.label and not matches(label):
            others.add(label.event_id)
    chosen = [label for label in standing.values() if label.label and matches(label)]
    if not dry_run:
        sender = Sender(topics.kafka, topics.labels.name)
        for label in chosen:
            # With the label's own date, the retraction outranks that label and loses to any later correction.
            retraction = ExpertLabel(event_id=label.event_id, label=None, labeled_at=label.labeled_at, source="retract")
            sender.send(label.event_id, encode(retraction))
        sender.flush()

    event_ids = sorted(label.event_id for label in chosen)
    return {
        "schema_version": 1,
        "dry_run": dry_run,
        "retracted": len(chosen),
        "by_source": Counter(label.source or "" for label in chosen),
        "event_ids": event_ids,
        "had_overwritten": sorted(others.intersection(event_ids)),
    }


def _refused(topics: Topics) -> set[tuple[int, int]]:
    """The places of labels that look valid, and that the learner found ambiguous. Empty without the ACL."""
    with suppress(Stop), topics.reading(topics.dead_letters, "retract") as reader:
        return {
            (int(fact(letter, "source.partition")), int(fact(letter, "source.offset")))
            for letter in reader.read_to(topics.ends(topics.dead_letters))
            if fact(letter, "reason") == "ambiguous_id"
        }
    return set()


def _in_order(topics: Topics) -> Iterator[ExpertLabel]:
    """Every valid label, dated and without its pair, the winners last."""
    labels, ends, refused = [], topics.ends(topics.labels), _refused(topics)
    with topics.reading(topics.labels, "retract") as reader:
        for record in reader.read_to(ends):
            with suppress(Reject):
                label = parse(ExpertLabel, record.value)
                version = version_of(label, record.timestamp_ms, record.partition, record.offset)
                if (record.partition, record.offset) not in refused:
                    labels.append((version, label.event_id, label.label, label.source))
    for version, event_id, verdict, source in sorted(labels):
        labeled_at = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=version.labeled_at_us)
        yield ExpertLabel(event_id=event_id, label=verdict, source=source, labeled_at=labeled_at)
