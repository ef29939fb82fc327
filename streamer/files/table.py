"""Reads the rows of a file as events, expert labels or bare pairs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import pydantic_core
from more_itertools import consume

from streamer.errors import Reject, Stop, counted
from streamer.files.cells import Input, RecordMaker, UnknownLabel, Unlabelled, likely_meaning
from streamer.files.checks import check_encoding, check_fields, check_header
from streamer.files.escapes import JSON_OPENINGS, REQUEST_COLUMN, REVIEW_COLUMN, exact, holds_records, is_own, unescaped
from streamer.files.fields import FieldReader, Fields
from streamer.files.layout import IGNORE, LABEL_FIELDS, PAIR_COLUMNS, Layout, cell_at, matching_sources
from streamer.files.rows import Batch, RawRow, heading_of
from streamer.files.saved import SavedTable
from streamer.files.sheets import as_requested, check_alignment
from streamer.files.totals import Totals, lacking
from streamer.records.events import ExpertLabel

_MOST_LISTED = 20


class Row(NamedTuple):
    raw: RawRow  # with the product's own escapes taken off
    fields: Fields
    problem: Reject | None
    is_total: bool = False


class Table:
    def __init__(self, path: Path, layout: Layout, *, shares_layout: bool = False) -> None:
        """With `shares_layout`, a named column may be absent, since it may be meant for another file."""
        self.path = path
        self.layout = layout
        self.saved = SavedTable(path, layout)
        self._shares_layout = shares_layout
        self._fields = FieldReader(layout, str(path), null_retracts=self.saved.format == "json")
        self._total_lines: dict[int, None] = {}
        self._has_checked_encoding = False
        self._checks_passed: set[bool] = set()  # by `labelled`. A check may read the whole file, so none is repeated.

    @property
    def headings(self) -> Sequence[str]:
        return self.saved.head.headings

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        """Each field's columns and paths."""
        return self._fields.sources(tuple(self.headings))

    @property
    def ignored_columns(self) -> set[str]:
        """The columns that nothing reads, and that the user has not asked to leave out."""
        used = self._used_columns | set(self.layout.named(self.headings).get(IGNORE, ()))
        return {heading_of(name) for name in self.headings if name not in used} - {""}

    @property
    def absent_columns(self) -> set[str]:
        """The columns and paths that --column names, and that the first rows do not have."""
        names = {name for names in self.layout.columns.values() for name in names}
        return {name for name in names if not any(map(self._has, matching_sources(name, self.headings)))}

    @property
    def notes(self) -> list[str]:
        """What the readings so far have passed over."""
        if not self._total_lines:
            return []
        lines = ", ".join(map(str, list(self._total_lines)[:10]))
        rows = counted(len(self._total_lines), "row")
        return [f"{self.path}: passed over {rows} of totals or notes, on line {lines}."]

    @property
    def is_review_sheet(self) -> bool:
        """Experts answer as much of such a sheet as they have time for."""
        return REVIEW_COLUMN in self.headings or REQUEST_COLUMN in self.headings

    def batches(self) -> Iterator[Batch]:
        """Yield the rows as they were saved, for a caller that needs only a few columns."""
        check_header(self.saved)
        if self.headings and self.absent_columns and not self._shares_layout:
            listed = ", ".join(repr(heading_of(name)[:40]) for name in self.headings[:30])
            raise Stop(f"{self.path} has no column '{min(self.absent_columns)}'. It has: {listed}.")
        for batch in self.saved.batches():
            if batch.may_have_bad_bytes and not self._has_checked_encoding:
                check_encoding(self.saved, self._used_columns, self.layout.named(self.headings).get(IGNORE, ()))
                self._has_checked_encoding = True
            yield batch

    def check_form(self) -> None:
        """Raise Stop if the first rows cannot be read. That is the cause to name, before a column is missed."""
        next(filter(len, self.batches()), None)

    def check(self, *, labelled: bool = False) -> None:
        """Raise Stop if the file lacks the columns for a pair, or with `labelled` for a label."""
        if labelled in self._checks_passed:
            return
        self.check_form()
        if self.headings:
            check_fields(self.saved, self.layout, labelled=labelled)
        if REQUEST_COLUMN in self.headings:
            check_alignment(self.saved)
        self._checks_passed.add(labelled)

    def check_to_the_end(self) -> None:
        """Raise Stop as `check` does, or if a later part of the file cannot be read or is past a limit."""
        self.check()
        consume(self.batches())

    def rows(self, *, labelled: bool = False) -> Iterator[Row]:
        self.check(labelled=labelled)
        return (self.read(raw) for batch in self.batches() for raw in batch.rows())

    def read(self, raw: RawRow) -> Row:
        row = self._without_totals(raw)
        has_pair_columns = "query" in self.sources
        if not row.problem and has_pair_columns and self._totals.covers(row.raw, row.fields):
            self._total_lines[raw.line] = None
            return row._replace(fields=Fields({}), is_total=True)
        return row

    def records(self, kind: type[Input]) -> Iterator[tuple[int, Input | Reject]]:
        """Yield each row's line, and its record or the reason why it is none."""
        maker = RecordMaker(self.layout, self._values)
        for row in self.rows(labelled=kind is ExpertLabel):
            if row.is_total:
                continue
            faults = (one for name, one in row.fields.faults.items() if kind is ExpertLabel or name not in LABEL_FIELDS)
            problem = row.problem or next(faults, None)
            for fields in row.fields.per_judge() if kind is ExpertLabel else [row.fields.values]:
                try:
                    yield row.raw.line, problem or maker.make(kind, fields)
                except Reject as error:
                    yield row.raw.line, error

    def all(self, kind: type[Input], on_unlabelled: Callable[[], object] | None = None) -> Iterator[Input]:
        """Yield the records, for uses in which a missing row would bend the result. Bad rows end it with a Stop."""
        listed: list[str] = []
        unknown: Counter[str] = Counter()
        bad_rows = 0
        for line, record in self.records(kind):
            if isinstance(record, Unlabelled) and on_unlabelled:
                on_unlabelled()
            elif isinstance(record, Reject):
                bad_rows += 1
                if len(listed) < _MOST_LISTED:
                    listed.append(f"\n{self.saved.place(line)}: {record}")
                if isinstance(record, UnknownLabel):
                    unknown[record.value] += 1
            elif not bad_rows:
                yield record
        if unknown.total() > _MOST_LISTED:
            raise self._unknown_labels(unknown)
        if bad_rows:
            raise Stop(f"{self.path} has {counted(bad_rows, 'bad row')}:{''.join(listed)}")

    def _unknown_labels(self, unknown: Counter[str]) -> Stop:
        commonest = unknown.most_common(12)
        values = ", ".join(f"{value!r} ({count:,})" for value, count in commonest)
        advised = " ".join(likely_meaning(value) for value, _ in commonest)
        grades = self.layout.scale.grades
        known = f"The grades are {', '.join(grades)}" if grades else "List them in [scale] if they are grades"
        return Stop(f"{self.path} has labels that are unknown: {values}. {known}. Or say what each means: {advised}")

    def _without_totals(self, raw: RawRow) -> Row:
        """Read a row without asking whether it is a total."""
        raw = raw._replace(cells=self._restore(raw.cells))
        try:
            cells = as_requested(raw.cells) if REQUEST_COLUMN in raw.cells else raw.cells
            return Row(raw, self._fields.read(cells), raw.problem)
        except Reject as error:
            return Row(raw, Fields({}), raw.problem or error)

    @cached_property
    def _restore(self) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
        """The function that gives a row's cells as their writer meant them. `escapes.py` says why they may differ."""
        form = self.saved.format
        is_records = holds_records(self.headings)

        def restore_own(cells: Mapping[str, Any]) -> Mapping[str, Any]:
            if is_records and form != "json":
                cells = {
                    **cells,
                    **{name: _unpacked(cells[name]) for name in ("keywords", "metadata") if name in cells},
                }
            if form in ("json", "parquet"):
                return exact(cells)
            return {name: unescaped(cell, formulas=form == "delimited") for name, cell in cells.items()}

        if is_records or (form in ("delimited", "workbook") and is_own(self.headings)):
            return restore_own
        if PAIR_COLUMNS["ad"] in self.headings:
            return lambda cells: {**cells, **exact({name: cells.get(name) for name in PAIR_COLUMNS.values()})}
        if form == "parquet":  # Its ids often come from pandas, which writes 1 as 1.0.
            return partial(self._fields.trusting, fields=["query"])
        return self._fields.trusting if form == "json" else lambda cells: cells

    @cached_property
    def _totals(self) -> Totals:
        return Totals(self.saved, [*self.sources.get("event_id", ()), *self.sources.get("ad_id", ())], self._data_lines)

    def _data_lines(self) -> Iterator[int]:
        rows = map(self._without_totals, self.saved.rows())
        return (row.raw.line for row in rows if row.problem or not lacking(row.fields.values))

    def _values(self, field: str) -> Iterator[object]:
        rows = map(self._without_totals, self.saved.rows())
        return (fields[field] for row in rows for fields in row.fields.per_judge() if field in fields)

    @property
    def _used_columns(self) -> set[str]:
        sources = [source for found in self.sources.values() for source in found]
        return {name for name in self.headings if any(one == name or one.startswith(f"{name}.") for one in sources)}

    def _has(self, source: str) -> bool:
        rows = self.saved.head.rows()
        return source in self.headings or not rows or any(cell_at(source, row.cells) is not None for row in rows)


def _unpacked(cell: Any) -> Any:
    """Return the list or object that the product wrote as JSON, or else the cell as it is."""
    if isinstance(cell, str) and cell.startswith(JSON_OPENINGS):
        with suppress(ValueError):
            return pydantic_core.from_json(cell)
    return cell


def check_named_columns(tables: Sequence[Table]) -> None:
    """Raise Stop if --column names a column that none of these tables has."""
    if absent := set.intersection(*(table.absent_columns for table in tables)):
        names = " nor ".join(str(table.path) for table in tables)
        raise Stop(f"--column: neither {names} has a column '{min(absent)}'.")
