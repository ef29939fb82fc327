"""Reads a file of experts' labels, and notices where its judges differ."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import count

from streamer.errors import Stop, counted
from streamer.files.table import Table
from streamer.records.events import ExpertLabel
from streamer.records.judges import Resolve, resolve
from streamer.records.scale import Scale


def read_labels(table: Table, rule: Resolve) -> tuple[list[ExpertLabel], list[str]]:
    """Return a file's labels in its order, and notes on what was passed over. Raise Stop if it has no label."""
    unlabelled = count()
    labels = list(table.all(ExpertLabel, lambda: next(unlabelled)))
    if not labels:
        raise Stop(f"{table.path} has no labelled pairs.")
    notes = table.notes
    if passed := next(unlabelled):
        notes.append(f"{table.path}: passed over {counted(passed, 'row')} with no label.")
    lost = outvoted(labels, list(map(pair_key, labels)), rule, table.layout.scale)
    return [label for place, label in enumerate(labels) if place not in lost], notes + outvoted_notes(table, lost)


def pair_key(label: ExpertLabel) -> str:
    return label.pair.hash if label.pair else label.event_id


def outvoted(labels: Sequence[ExpertLabel], keys: Sequence[Hashable], rule: Resolve, scale: Scale) -> set[int]:
    """Return the places of one file's rows that lose a vote. Rows with the same key are about the same pair.

    Rows with no source and no date cannot be told to be corrections, so each is a judge's vote. Once the losers are
    left out, the last row holds the result, as if it had corrected the others.
    """
    ballots: dict[Hashable, list[int]] = defaultdict(list)
    for place, (label, key) in enumerate(zip(labels, keys, strict=True)):
        if not label.label:
            ballots.pop(key, None)  # A retraction voids the votes before it.
        elif not label.source and not label.labeled_at:
            ballots[key].append(place)
    lost = set()
    for places in (places for places in ballots.values() if len(places) > 1):
        result = resolve([labels[at] for at in places], rule, scale)
        lost |= {
            at for at in places if labels[at].label != result.label or result.grade not in (None, labels[at].grade)
        }
    return lost


def outvoted_notes(table: Table, lost: set[int]) -> list[str]:
    return [f"{table.path}: {counted(len(lost), 'row')} lost a vote among rows of the same pair."] if lost else []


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
        if not self._disputed or rule != "latest":
            return []
        pairs = counted(len(self._disputed), "pair")
        return [
            f'Judges differ on {pairs}, and the latest label wins. Set labels.resolve = "majority" for that of most.'
        ]
