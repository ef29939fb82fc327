"""Reads the rows of a file as events, expert labels or bare pairs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from streamer.errors import Reject, Stop, counted
from streamer.files.cells import (
    Input,
    RecordMaker,
    UnknownLabel,
    Unlabelled,
    field_value,
    is_total,
    likely_meaning,
    without_errors,
)
from streamer.files.delimited import delimited_rows
from streamer.files.json_rows import json_rows
from streamer.files.layout import Layout, advice, missing_fields
from streamer.files.rows import RawRow, heading_of, is_filled, undecoded
from streamer.files.writing import without_guard
from streamer.records.events import ExpertLabel

_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
_EXCEL = (".xlsx", ".xlsm")
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
REVIEW_COLUMN = "requested_at"
# Any of these marks a file that the product wrote, in which an apostrophe may guard a formula.
_OWN_COLUMNS = ({REVIEW_COLUMN}, {"audit_line"}, {"decided_by"}, {"grade", "reason", "source", "labeled_at"})
_HEAD_ROWS = 1_000  # JSON has no header, so its first rows stand in


class Row(NamedTuple):
    raw: RawRow
    fields: dict[str, Any]
    problem: Reject | None
    is_total: bool = False
    judges: Mapping[str, Any] | None = None  # their labels, where each has a column

    def per_judge(self) -> list[dict[str, Any]]:
        """The fields of each label that it holds."""
        return [self.fields | {"label": one, "source": name} for name, one in (self.judges or {}).items()] or [
            self.fields
        ]


class Table:
    def __init__(self, path: Path, layout: Layout, *, shares_layout: bool = False) -> None:
        """With `shares_layout`, a named column may be absent, since it may be meant for another file."""
        self.path = path
        self.layout = layout
        self.headings: list[str] = []  # once its rows are being read
        self.absent_columns: set[str] = set()
        self.ignored_columns: set[str] = set()
        self.total_lines: list[int] = []
        self._suffix = path.suffix.lower()
        self._shares_layout = shares_layout
        self._is_own_csv = False
        self._sources = lru_cache(64)(self._find_sources)

    @property
    def notes(self) -> list[str]:
        """What a reading has passed over."""
        lines = ", ".join(map(str, self.total_lines[:10]))
        return [f"{self.path}: passed over a total, on line {lines}."] if lines else []

    @property
    def is_review_sheet(self) -> bool:
        """Once its rows are being read. Experts answer as much of such a sheet as they have time for."""
        return REVIEW_COLUMN in self.ignored_columns

    @property
    def is_parquet(self) -> bool:
        return self._suffix in _PARQUET

    def rows(self, *, labelled: bool = False) -> Iterator[Row]:
        return map(self.read, self.raw_rows(labelled=labelled))

    def raw_rows(self, *, labelled: bool = False) -> Iterator[RawRow]:
        """Every row that is not empty."""
        self.total_lines = []
        try:
            raws = (raw for raw in self._saved_rows() if raw.problem or any(map(is_filled, raw.cells.values())))
            head = list(islice(raws, _HEAD_ROWS))
            self.headings = list(dict.fromkeys(name for raw in head for name in raw.cells))
            is_own = any(marks <= set(self.headings) for marks in _OWN_COLUMNS)
            self._is_own_csv = is_own and self._suffix in _DELIMITED
            self._check(self.headings, labelled)
            yield from chain(head, raws)
        except (OSError, LookupError, UnicodeError) as error:
            raise Stop(f"cannot read {self.path}: {error}") from None

    def records(self, kind: type[Input]) -> Iterator[tuple[int, Input | Reject]]:
        """Each row's line, and its record or the reason why it is none."""
        values = self._label_values if kind is ExpertLabel else tuple
        maker = RecordMaker(self.layout, values, from_spreadsheet=self._suffix not in _JSON)
        for row in self.rows(labelled=kind is ExpertLabel):
            for fields in [] if row.is_total else row.per_judge() if kind is ExpertLabel else [row.fields]:
                try:
                    yield row.raw.line, row.problem or maker.make(kind, fields)
                except Reject as error:
                    yield row.raw.line, error

    def _label_values(self) -> Iterator[object]:
        return (one["label"] for row in self.rows(labelled=True) for one in row.per_judge() if "label" in one)

    def all(self, kind: type[Input], on_unlabelled: Callable[[], object] | None = None) -> Iterator[Input]:
        """For uses in which a missing row would bend the result: it stops, and lists the bad ones."""
        bad: list[tuple[int, Reject]] = []
        for line, record in self.records(kind):
            if isinstance(record, Unlabelled) and on_unlabelled:
                on_unlabelled()
            elif isinstance(record, Reject):
                bad.append((line, record))
            elif not bad:
                yield record
        unknown = Counter(error.value for _, error in bad if isinstance(error, UnknownLabel))
        if unknown.total() > 20:
            values = ", ".join(f"{value!r} ({count:,})" for value, count in unknown.most_common(12))
            advised = " ".join(map(likely_meaning, list(unknown)[:4]))
            grades = self.layout.scale.grades
            known = f"The grades are {', '.join(grades)}" if grades else "List them in [scale] if they are grades"
            raise Stop(
                f"{self.path} has labels that are unknown: {values}. {known}. Or say what each means, as in {advised}."
            )
        if bad:
            listed = "".join(f"\n{self.path}:{line}: {error}" for line, error in bad[:20])
            raise Stop(f"{self.path} has {counted(len(bad), 'bad row')}:{listed}")

    def estimate_rows(self) -> int | None:
        """For a progress bar, from the length of the first lines."""
        if self._suffix in _PARQUET + _EXCEL or not self.path.is_file():
            return None
        with self.path.open("rb") as file:
            head = file.read(2**20)
        return head.count(b"\n") * self.path.stat().st_size // max(1, len(head))

    def _saved_rows(self) -> Iterator[RawRow]:
        if self._suffix in _PARQUET:
            from streamer.files.parquet import parquet_rows

            yield from parquet_rows(self.path)
        elif self._suffix in _EXCEL:
            from streamer.files.excel import excel_rows

            yield from excel_rows(self.path, self.layout)
        elif self._suffix in _JSON + _DELIMITED:
            with self.path.open(encoding=self.layout.encoding, errors="surrogateescape", newline="") as file:
                yield from json_rows(file) if self._suffix in _JSON else delimited_rows(file, self.layout)
        else:
            raise Stop(f"{self.path}: the name must end in .csv, .tsv, .xlsx, .json, .jsonl or .parquet.")

    def _check(self, headings: list[str], labelled: bool) -> None:
        """A missing or mistyped column must stop us before any row is used."""
        if not headings:
            return
        if "\0" in heading_of(headings[0]):
            raise Stop(f"{self.path} is not UTF-8. Give --encoding: utf-16 is what Excel calls Unicode text.")
        self.absent_columns, sources = self.layout.absent(headings), self._sources(tuple(headings))
        if self.absent_columns and not self._shares_layout:
            listed = ", ".join(repr(heading_of(name)[:40]) for name in headings[:30])
            raise Stop(f"{self.path} has no column '{min(self.absent_columns)}'. It has: {listed}.")
        if missing := missing_fields(sources, labelled=labelled):
            used = {name for names in sources.values() for name in names}
            how = advice(missing, [heading_of(name) for name in headings if heading_of(name)], used)
            how += "\nIt is not UTF-8: give --encoding, such as cp1252." if undecoded(headings) else ""
            raise Stop(f"{self.path} has no column for {' or '.join(missing)}. {how}")

    def _find_sources(self, headings: tuple[str, ...]) -> dict[str, list[str]]:
        sources = self.layout.sources(headings)
        used = {name for names in sources.values() for name in names}
        self.ignored_columns |= {heading_of(name) for name in headings if name not in used} - {""}
        return sources

    def sources(self, raw: RawRow) -> dict[str, list[str]]:
        return self._sources(tuple(raw.cells))

    def read(self, raw: RawRow) -> Row:
        fields: dict[str, Any] = {}
        judges = None
        try:
            for name, columns in self.sources(raw).items():
                values = [raw.cells[column] for column in columns if is_filled(raw.cells[column])]
                if name in ("label", "grade") and len(self.layout.columns.get(name, ())) > 1:
                    filled = (column for column in columns if is_filled(raw.cells[column]))
                    judges = {heading_of(column).strip(): field_value(name, [raw.cells[column]]) for column in filled}
                    continue
                if name in ("grade", "reason") and len(values) > 1:
                    continue  # they are extras, and the file's own columns may have these names
                if self._is_own_csv:
                    values = list(map(without_guard, values))
                if len(values) > max(1, len(self.layout.columns.get(name, ()))):
                    raise Stop(f"{self.path} has two columns for '{name}'. Choose one with --column {name}=NUMBER.")
                if self._suffix not in _JSON:
                    values = without_errors(name, values)
                if values:
                    fields[name] = field_value(name, values)
                elif name == "grade":
                    fields[name] = None  # the label column beside it then holds only labels
                elif name == "label" and self._suffix in _JSON and raw.cells[columns[0]] is None:
                    fields[name] = None  # a retraction
        except Reject as error:
            return Row(raw, {}, error)
        if is_total(raw.cells, fields):
            self.total_lines.append(raw.line)
            return Row(raw, {}, None, is_total=True)
        return Row(raw, fields, raw.problem, judges=judges)


def check_named_columns(tables: Sequence[Table]) -> None:
    """Raise Stop if --column names a column that none of these tables has. They must have been read."""
    if absent := set.intersection(*(table.absent_columns for table in tables)):
        names = " nor ".join(str(table.path) for table in tables)
        raise Stop(f"--column: neither {names} has a column '{min(absent)}'.")
