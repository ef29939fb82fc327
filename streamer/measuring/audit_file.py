"""Experts' labels for a sample of a file's rows: the sheet that is drawn for them, and what comes back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from more_itertools import consume

from streamer.errors import Stop
from streamer.files.escapes import AUDIT_COLUMN
from streamer.files.fields import field_value
from streamer.files.judged import outvoted
from streamer.files.layout import matching_headings
from streamer.files.rows import is_filled
from streamer.files.table import Row, Table
from streamer.records.events import ExpertLabel
from streamer.records.judges import resolve
from streamer.records.pairs import Pair, digest, normalise
from streamer.settings import Settings

# A drawn sheet's own columns.
LINE, DRAWS, DRAWN_BY = AUDIT_COLUMN, "audit_draws", "audit_weight"


class Audit(NamedTuple):
    """One sampled row."""

    irrelevant: bool
    event_id: str | None  # only if the file gave one
    pair: Pair | None
    cells: dict[str, Any]

    def number(self, column: str) -> int | None:
        if not is_filled(value := self.cells.get(column)):
            return None
        if not (text := str(field_value(column, value))).isdecimal() or not 0 < int(text) <= 10**9:
            raise Stop(f"the audit's {column} has been changed to '{text[:20]}'. Restore it.")
        return int(text)


class _Answer(NamedTuple):
    key: str  # the same for all the answers about one sampled row
    label: ExpertLabel | None  # None if it was left blank
    row: Row


def read_audits(tables: Sequence[Table], settings: Settings) -> tuple[list[Audit], int]:
    """Return the audits in these files, and how many more were not answered, or are tied."""
    if not tables:
        return [], 0
    from streamer.learning.standing import standing_places  # It takes a while to import.

    answers: list[_Answer] = []
    given: list[tuple[str, ExpertLabel, Row]] = []
    for table in tables:
        own_answers = list(_answers(table))
        own = [(answer.key, answer.label, answer.row) for answer in own_answers if answer.label]
        lost = outvoted(
            [label for _, label, _ in own], [key for key, _, _ in own], settings.labels.resolve, settings.scale
        )
        answers += own_answers
        given += (one for place, one in enumerate(own) if place not in lost)
    audits = []
    for places in standing_places([label for _, label, _ in given], [key for key, _, _ in given]).values():
        side = resolve([given[place][1] for place in places], settings.labels.resolve, settings.scale).label
        if side:
            _, label, row = given[places[0]]
            event_id = label.event_id if "event_id" in row.fields.values else None
            audits.append(Audit(side == "irrelevant", event_id, label.pair, dict(row.raw.cells)))
    return audits, len({answer.key for answer in answers}) - len(audits)


def _answers(table: Table) -> Iterator[_Answer]:
    """Yield each judge's answer to each row.

    Judges meet on a drawn sheet's line, or else on an id, or else on a text, also across files. With no id, the same
    text again from the same judge in the same file is another audit.
    """
    consume(table.all(ExpertLabel, lambda: None))  # This stops at bad rows.
    rows = {row.raw.line: _with_own_columns(row) for row in table.rows(labelled=True)}
    repeats: Counter[object] = Counter()
    for line, record in table.records(ExpertLabel):
        row = rows[line]
        label = record if isinstance(record, ExpertLabel) else None
        key: object
        if is_filled(row.raw.cells.get(LINE)):
            key = field_value(LINE, row.raw.cells[LINE]), normalise(str(row.fields.values.get("query")))
        elif not label:
            key = table.path, line
        else:
            key = label.event_id, label.pair and label.pair.hash
            if "event_id" not in row.fields.values:
                repeats[key, label.source] += 1
                key = key, repeats[key, label.source]
        yield _Answer(digest(str(key)), label, row)


def _with_own_columns(row: Row) -> Row:
    """Return the row with a drawn sheet's own columns under their usual names, whatever their case and spacing."""
    cells = dict(row.raw.cells)
    for name in (LINE, DRAWS, DRAWN_BY):
        if found := matching_headings(name, list(cells)):
            cells[name] = cells[found[0]]
    return row._replace(raw=row.raw._replace(cells=cells))
