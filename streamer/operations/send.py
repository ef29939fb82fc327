"""Sends a file's rows. A label that was sent before is passed over, or it would undo what has been corrected since.

The log keeps only each source's latest label, so it cannot tell an old label from a new correction. Every label that
was ever sent can, and `Store.sent_labels` has those.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from streamer.errors import Stop
from streamer.kafka.sender import Sender
from streamer.kafka.topics import Topics
from streamer.learning.judging import with_label
from streamer.learning.updates import Update, Version
from streamer.records.events import Event, ExpertLabel
from streamer.records.judges import under
from streamer.records.parsing import encode
from streamer.records.scale import Scale, grade_key
from streamer.settings import Settings
from streamer.stores.interface import Store, standing_in


class LabelRow(NamedTuple):
    label: ExpertLabel
    requested_ms: int = 0  # In a review sheet, a label that was sent up to this time answered an earlier request.


class Sent(NamedTuple):
    labels: list[ExpertLabel]
    passed_over: int = 0
    overruled: int = 0  # those passed over that have been corrected or retracted since
    unchecked: str | None = None  # why the labels could not be compared with earlier ones


def send_events(settings: Settings, events: Iterable[Event]) -> None:
    topics = Topics(settings)
    topics.ensure(topics.events)
    sender = Sender(topics.kafka, topics.events.name)
    for event in events:
        sender.send(event.event_id, encode(event))
    sender.flush()


def send_labels(store: Store, scale: Scale, rows: Sequence[LabelRow], *, restore: bool = False) -> Sent:
    """Send the labels that are new, or with `restore` all of them.

    If the earlier labels may not be read, dated ones are sent unchecked, since their dates keep them behind later
    corrections. If any is undated, it raises Stop and sends nothing.
    """
    labels = [row.label for row in rows]
    try:
        sent = Sent(labels) if restore else _without_repeats(store, scale, rows)
    except Stop as refusal:
        if not all(label.labeled_at for label in labels):
            raise Stop(
                f"nothing was sent, since undated rows must be compared with earlier labels: {refusal} Or give each "
                "row a labeled_at, or add --restore to let the file override earlier corrections."
            ) from None
        sent = Sent(labels, unchecked=str(refusal))
    store.add_labels(sent.labels)
    return sent


def _without_repeats(store: Store, scale: Scale, rows: Sequence[LabelRow]) -> Sent:
    earlier = _earlier_versions(store, scale, rows)
    records = standing_in(store, {rows[place].label.event_id for place in earlier}) if earlier else {}
    labels = []
    overruled = 0
    corrected = set()  # Once a judge has a new row for an event, their rows below it must follow it.
    for place, (label, _) in enumerate(rows):
        version = earlier.get(place)
        record = records.get(label.event_id)
        judge = label.event_id, label.source
        if version and record and judge not in corrected and _was_merged(label, version, record):
            overruled += version not in _versions(record)
        else:
            labels.append(label)
            corrected.add(judge)
    return Sent(labels, len(rows) - len(labels), overruled)


def _earlier_versions(store: Store, scale: Scale, rows: Sequence[LabelRow]) -> dict[int, Version]:
    """Return, for the place of each row that was sent before, the version of its latest copy."""
    copies: dict[Hashable, list[Version]] = defaultdict(list)
    for label, version in store.sent_labels({row.label.event_id for row in rows}):
        statement = _statement(label, scale)
        copies[statement, None].append(version)
        if label.pair:
            copies[statement, label.pair.hash].append(version)
    earlier = {}
    times_given: Counter[Hashable] = Counter()  # A file that grows may say the same again, after a change of mind.
    for place, (label, requested_ms) in enumerate(rows):
        key = _statement(label, scale), label.pair.hash if label.pair else None
        versions = [version for version in copies.get(key, ()) if version.timestamp_ms > requested_ms]
        if versions:
            times_given[key] += 1
            if times_given[key] <= len(versions):
                earlier[place] = max(versions)
    return earlier


def _statement(label: ExpertLabel, scale: Scale) -> Hashable:
    """Return what a label says, apart from its pair. Moving a grade across the scale's line does not change that."""
    verdict = under(scale, label).label, label.grade and grade_key(label.grade), label.reason
    return label.event_id, label.decision_id, label.source, label.labeled_at, verdict


def _was_merged(label: ExpertLabel, version: Version, record: Update) -> bool:
    """Whether the record holds that copy, or has outranked it. It does neither if the learner refused the copy."""
    return _versions(with_label(record, label, version)) == _versions(record)


def _versions(record: Update) -> set[Version]:
    return {one.version for one in (*record.judgments, record.retraction) if one}
