"""Reads judged pairs to learn from or to score on."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from streamer.errors import Stop, counted
from streamer.files.table import Table
from streamer.records.events import ExpertLabel

_EARLIEST = datetime.min.replace(tzinfo=UTC)


class Judged(NamedTuple):
    labels: list[ExpertLabel]  # each has a pair and a label
    notes: list[str]


def read_judged(table: Table) -> Judged:
    unlabelled = count()
    labels = standing(list(table.all(ExpertLabel, lambda: next(unlabelled))), str(table.path))
    if not labels:
        raise Stop(f"{table.path} has no labelled pairs.")
    notes = table.notes
    if passed := next(unlabelled):
        notes.append(f"{table.path}: passed over {counted(passed, 'row')} with no label.")
    return Judged(labels, notes)


def standing(labels: Sequence[ExpertLabel], origin: str) -> list[ExpertLabel]:
    """Later labels of an event replace earlier ones. Files reuse ids, so one id with another pair is another event."""
    if all(label.labeled_at for label in labels):
        labels = sorted(labels, key=lambda label: label.labeled_at or _EARLIEST)
    events: dict[str, dict[str, ExpertLabel]] = defaultdict(dict)
    for label in labels:
        pairs = events[label.event_id]
        if label.pair:
            pairs[label.pair.hash] = label
        elif pairs or not label.label:
            pairs |= {key: earlier.model_copy(update={"label": label.label}) for key, earlier in pairs.items()}
        else:
            raise Stop(f"{origin}: the row for '{label.event_id}' has no query and ad. Every row needs its pair.")
    return [label for pairs in events.values() for label in pairs.values() if label.label]
