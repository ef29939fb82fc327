"""Reads a file of experts' labels, and notices where its judges differ."""

from itertools import count

from streamer.errors import Stop, counted
from streamer.files.table import Table
from streamer.records.events import ExpertLabel
from streamer.records.judges import Resolve


def read_labels(table: Table) -> tuple[list[ExpertLabel], list[str]]:
    """Return a file's labels in its order, and notes on what was passed over. Raises Stop if it has no label."""
    unlabelled = count()
    labels = list(table.all(ExpertLabel, lambda: next(unlabelled)))
    if not labels:
        raise Stop(f"{table.path} has no labelled pairs.")
    notes = table.notes
    if passed := next(unlabelled):
        notes.append(f"{table.path}: passed over {counted(passed, 'row')} with no label.")
    return labels, notes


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
