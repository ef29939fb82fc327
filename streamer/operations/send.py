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
from streamer.learning.standing import oldest_first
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


class _Copy(NamedTuple):
    """A label that was sent earlier."""

    version: Version
    label: ExpertLabel

    def agrees_with(self, row: ExpertLabel) -> bool:
        """Whether no detail that both have differs. An export adds the pair and the date, and drops the decision."""
        own = self.label
        return (
            row.labeled_at in (None, own.labeled_at, self.version.labeled_at)
            and not (row.pair and own.pair and row.pair.hash != own.pair.hash)
            and not (row.decision_id and own.decision_id and row.decision_id != own.decision_id)
        )


def send_events(settings: Settings, events: Iterable[Event]) -> None:
    topics = Topics(settings)
    topics.ensure(topics.events)
    sender = Sender(topics.kafka, topics.events.name)
    for event in events:
        sender.send(event.event_id, encode(event))
    sender.flush()


def send_labels(store: Store, scale: Scale, rows: Sequence[LabelRow], *, restore: bool = False) -> Sent:
    """Send the labels that are new, or with `restore` all of them.

    If the earlier labels may not be read, it raises Stop and sends nothing. A date does not make a row safe to send
    again, since a retraction has the date of the label that it retracts.
    """
    try:
        sent = Sent(_restored(store, [row.label for row in rows])) if restore else _without_repeats(store, scale, rows)
    except Stop as refusal:
        raise Stop(
            f"nothing was sent, since the rows must be compared with earlier labels: {refusal} Or add --restore, to "
            "let the file override earlier corrections and retractions."
        ) from None
    store.add_labels(sent.labels)
    return sent


def _restored(store: Store, labels: list[ExpertLabel]) -> list[ExpertLabel]:
    """Return the labels, without the dates that would keep them behind a later correction or retraction."""
    dated = {label.event_id for label in labels if label.labeled_at}
    try:
        records = standing_in(store, dated) if dated else {}
    except Stop:  # With Write access alone, every row keeps its date.
        return labels
    last_words = {(labels[place].event_id, labels[place].source): place for place in oldest_first(labels)}
    for (event_id, source), place in last_words.items():
        record, date = records.get(event_id), labels[place].labeled_at
        if record and date:
            rivals = [record.retraction, *(one for one in record.judgments if one.source == source)]
            if any(one and one.version.labeled_at > date for one in rivals):
                labels[place] = labels[place].model_copy(update={"labeled_at": None})
    return labels


def _without_repeats(store: Store, scale: Scale, rows: Sequence[LabelRow]) -> Sent:
    earlier = _earlier_copies(store, scale, rows)
    records = standing_in(store, {rows[place].label.event_id for place in earlier}) if earlier else {}
    labels = []
    overruled = 0
    corrected = set()  # Once a judge has a new row for an event, their rows below it must follow it.
    for place, (label, _) in enumerate(rows):
        copy = earlier.get(place)
        record = records.get(label.event_id)
        judge = label.event_id, label.source
        if copy and record and judge not in corrected and _adds_nothing(label, copy, record):
            overruled += copy.version not in _versions(record)
        else:
            labels.append(label)
            corrected.add(judge)
    return Sent(labels, len(rows) - len(labels), overruled)


def _earlier_copies(store: Store, scale: Scale, rows: Sequence[LabelRow]) -> dict[int, _Copy]:
    """Return, for the place of each row that was sent before, its latest copy."""
    copies: dict[Hashable, list[_Copy]] = defaultdict(list)
    for label, version in store.sent_labels({row.label.event_id for row in rows}):
        copies[_statement(label, scale)].append(_Copy(version, label))
    earlier = {}
    times_given: Counter[Hashable] = Counter()  # A file that grows may say the same again, after a change of mind.
    for place, (label, requested_ms) in enumerate(rows):
        statement = _statement(label, scale)
        same = [one for one in copies[statement] if one.version.timestamp_ms > requested_ms and one.agrees_with(label)]
        if same:
            row = statement, label.pair, label.decision_id, label.labeled_at
            times_given[row] += 1
            if times_given[row] <= len(same):
                earlier[place] = max(same, key=lambda one: one.version)
    return earlier


def _statement(label: ExpertLabel, scale: Scale) -> Hashable:
    """Return who said what about which event. A grade says the same on whichever side of the scale it now lies."""
    verdict = under(scale, label).label, label.grade and grade_key(label.grade), label.reason
    return label.event_id, label.source, verdict


def _adds_nothing(label: ExpertLabel, copy: _Copy, record: Update) -> bool:
    """Whether the record holds that copy, or has outranked it. It does neither if the learner refused the copy."""
    if label.pair and not copy.label.pair:
        lacks_the_pair = not record.pair and copy.version in _versions(record)
        is_of_another_pair = record.pair and record.pair.hash != label.pair.hash
        if lacks_the_pair or is_of_another_pair:
            return False
    return _versions(with_label(record, copy.label, copy.version)) == _versions(record)


def _versions(record: Update) -> set[Version]:
    return {one.version for one in (*record.judgments, record.retraction) if one}
