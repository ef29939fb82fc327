"""Experts' labels for a sample of a file's rows: the sheet that is drawn for them, and what comes back."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from streamer.errors import Stop
from streamer.files.cells import field_value
from streamer.files.rows import is_filled
from streamer.files.table import Table
from streamer.records.events import ExpertLabel
from streamer.records.judges import resolve
from streamer.records.pairs import Pair
from streamer.settings import Settings

# A drawn sheet's own columns.
LINE, DRAWS, DRAWN_BY = "audit_line", "audit_draws", "audit_weight"


class Audit(NamedTuple):
    """One sampled row."""

    irrelevant: bool
    event_id: str | None  # only if the file gave one
    pair: Pair | None
    cells: dict[str, Any]

    def number(self, column: str) -> int | None:
        if not is_filled(value := self.cells.get(column)):
            return None
        if not (text := str(field_value(column, [value]))).isdecimal() or not 0 < int(text) <= 10**9:
            raise Stop(f"the audit's {column} has been changed to '{text[:20]}'. Restore it.")
        return int(text)


def read_audits(table: Table, settings: Settings) -> tuple[list[Audit], int]:
    """And how many were not answered, or are tied.

    Judges who share an id, or with no id a text, make one audit. The same text again from the same judge is another.
    """
    unanswered: list[None] = []
    labels = list(table.all(ExpertLabel, lambda: unanswered.append(None)))
    rows = {row.raw.line: row for row in table.rows(labelled=True)}
    lines = (line for line, record in table.records(ExpertLabel) if isinstance(record, ExpertLabel))
    groups: dict[object, dict[str | None, tuple[ExpertLabel, int]]] = defaultdict(dict)
    repeats: Counter[object] = Counter()
    for label, line in zip(labels, lines, strict=True):
        key: object = label.event_id, label.pair and label.pair.hash, rows[line].raw.cells.get(LINE)
        if "event_id" not in rows[line].fields:
            repeats[key, label.source] += 1
            key = key, repeats[key, label.source]
        groups[key].pop(label.source, None)
        groups[key][label.source] = label, line
    audits = []
    for judged in groups.values():
        label, line = next(iter(judged.values()))
        if side := resolve([one for one, _ in judged.values()], settings.labels.resolve, settings.scale).label:
            event_id = label.event_id if "event_id" in rows[line].fields else None
            audits.append(Audit(side == "irrelevant", event_id, label.pair, dict(rows[line].raw.cells)))
    return audits, len(unanswered) + len(groups) - len(audits)
