"""Reads judged pairs to learn from or to score on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import count
from operator import itemgetter
from typing import NamedTuple

from streamer.errors import Stop, counted
from streamer.files.table import Table
from streamer.records.events import ExpertLabel
from streamer.records.judges import Resolve

_EARLIEST = datetime.min.replace(tzinfo=UTC)


class Judged(NamedTuple):
    labels: list[ExpertLabel]  # each source's, oldest first. Each has a pair and a label
    notes: list[str]


def read_judged(table: Table, rule: Resolve) -> Judged:
    unlabelled = count()
    labels = standing(list(table.all(ExpertLabel, lambda: next(unlabelled))), str(table.path))
    if not labels:
        raise Stop(f"{table.path} has no labelled pairs.")
    notes = table.notes
    if passed := next(unlabelled):
        notes.append(f"{table.path}: passed over {counted(passed, 'row')} with no label.")
    disputes = Disputes()
    for label in labels:
        disputes.add(label.pair.hash if label.pair else "", label)
    return Judged(labels, notes + disputes.notes(rule))


class Disputes:
    """Notices judges who differ, so that the last one never wins in silence."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str | None, str | None, str | None]] = {}
        self._disputed: set[str] = set()

    def add(self, key: str, label: ExpertLabel) -> None:
        if label.label:
            source, side, grade = self._first.setdefault(key, (label.source, label.label, label.grade))
            if source != label.source and (side != label.label or (grade and label.grade and grade != label.grade)):
                self._disputed.add(key)

    def notes(self, rule: Resolve) -> list[str]:
        if not self._disputed or rule == "vote":
            return []
        pairs = counted(len(self._disputed), "pair")
        return [
            f'Judges differ on {pairs}, and the latest label wins. Set labels.resolve = "vote" for the majority\'s.'
        ]


def by_pair(labels: Iterable[ExpertLabel]) -> dict[str, list[ExpertLabel]]:
    """Each pair's labels, one for each source, oldest first."""
    pairs: dict[str, dict[str | None, ExpertLabel]] = defaultdict(dict)
    for label in labels:
        if label.pair:
            pairs[label.pair.hash].pop(label.source, None)
            pairs[label.pair.hash][label.source] = label
    return {key: list(sources.values()) for key, sources in pairs.items()}


def standing(labels: Sequence[ExpertLabel], origin: str) -> list[ExpertLabel]:
    """A source's later label for an event replaces its earlier one, and a retraction all of them.

    Files reuse ids, so one id with another pair is another event.
    """
    if all(label.labeled_at for label in labels):
        labels = sorted(labels, key=lambda label: label.labeled_at or _EARLIEST)
    events: dict[str, dict[str, dict[int, ExpertLabel]]] = defaultdict(dict)  # by id, pair and place
    for place, label in enumerate(labels):
        pairs = events[label.event_id]
        if not (label.pair or pairs or not label.label):
            raise Stop(f"{origin}: the row for '{label.event_id}' has no query and ad. Every row needs its pair.")
        for key in [label.pair.hash] if label.pair else list(pairs):
            earlier = pairs.get(key, {})
            texts = label if label.pair else next(iter(earlier.values()))
            whole = label if label.pair else ExpertLabel(**dict(label) | {"query": texts.query, "ad": texts.ad})
            pairs[key] = {at: one for at, one in earlier.items() if label.label and one.source != label.source}
            pairs[key][place] = whole
    kept = (item for pairs in events.values() for found in pairs.values() for item in found.items())
    return [label for _, label in sorted(kept, key=itemgetter(0)) if label.label]
