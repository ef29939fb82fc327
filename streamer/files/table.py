"""Reads the rows of a file as events or expert labels, whatever its columns and labels are called."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from streamer.errors import Reject, Stop
from streamer.files.dates import read_date
from streamer.files.formats import RawRow, delimited_rows, json_rows, parquet_rows
from streamer.records.events import Event, ExpertLabel
from streamer.records.pairs import LABELS, normalise
from streamer.records.parsing import decode, nest, validate, with_id

COLUMNS = (
    *("event_id", "query", "ad", "title", "description", "keywords", "ad_id", "url", "locale", "metadata"),
    *("label", "source", "labeled_at", "decision_id"),
)
RETRACT = "retract"
_ALIASES = {"ad_title": "title", "ad_description": "description", "ad_url": "url", "labelled_at": "labeled_at"}

R = TypeVar("R", Event, ExpertLabel)


class Row(NamedTuple, Generic[R]):
    line: int
    content: R | Reject


def _plain(name: object) -> str:
    """`Event ID`, `event-id` and `eventId` are one name."""
    return re.sub(r"[\s._-]+", "", str(name)).casefold()


def _label_key(value: object) -> str:
    return re.sub(r"\.0*$", "", normalise(str(value)))


def _repaired_id(event_id: object) -> object:
    """Spreadsheets take ids for numbers. Sent as they come back, they would never meet their events."""
    if isinstance(event_id, str) and re.fullmatch(r"\d[.,]\d+E\+\d+", event_id):
        raise Reject("invalid", f"event_id: a spreadsheet has rounded it to {event_id}; export the column as text")
    return re.sub(r"^(\d+)\.0$", r"\1", event_id) if isinstance(event_id, str) else event_id


@dataclass(frozen=True)
class Layout:
    """How a file differs from the plain form."""

    columns: Mapping[str, str] = field(default_factory=dict)  # ours to the file's
    label_values: Mapping[str, str] = field(default_factory=dict)  # the file's to ours
    date_format: str | None = None
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        if unknown := [name for name in self.columns if name not in COLUMNS]:
            raise Stop(f"--column: '{unknown[0]}' is no field. Write FIELD=COLUMN, with one of {', '.join(COLUMNS)}.")
        if unknown := [name for name in self.label_values.values() if name not in (*LABELS, RETRACT)]:
            raise Stop(f"--label-value: '{unknown[0]}' is no label. Write VALUE=relevant, =irrelevant or ={RETRACT}.")


class Table:
    def __init__(self, path: Path, layout: Layout) -> None:
        self.path = path
        self._layout = layout
        names = {name: name for name in COLUMNS} | _ALIASES
        self._fields = {_plain(theirs): ours for theirs, ours in names.items() if ours not in layout.columns}
        self._fields |= {_plain(theirs): ours for ours, theirs in layout.columns.items()}
        labels = {"relevant": "relevant", "irrelevant": "irrelevant", "not relevant": "irrelevant"}
        self._labels = {_label_key(k): v for k, v in (labels | dict(layout.label_values)).items()}
        self.ignored_columns: set[str] = set()

    def rows(self, kind: type[R]) -> Iterator[Row[R]]:
        """Every row that is not empty, as a record or the reason why it is none."""
        try:
            for line, cells in self._checked(self._raw_rows()):
                try:
                    if isinstance(cells, Reject):
                        raise cells
                    if any(map(_filled, cells.values())):
                        yield Row(line, self._record(kind, cells))
                except Reject as error:
                    yield Row(line, error)
        except (OSError, LookupError, UnicodeError) as error:
            raise Stop(f"cannot read {self.path}: {error}") from None

    def all(self, kind: type[R]) -> Iterator[R]:
        """For uses in which a missing row would bend the result: it stops, and lists the bad ones."""
        rows: Iterator[Row[R]] = self.rows(kind)
        for row in rows:
            if isinstance(row.content, Reject):
                bad = [row, *(later for later in rows if isinstance(later.content, Reject))]
                listed = "".join(f"\n{self.path}:{line}: {error}" for line, error in bad[:20])
                raise Stop(f"{self.path} has {len(bad):,} bad rows:{listed}")
            yield row.content

    def estimate_rows(self) -> int | None:
        """For a progress bar, from the length of the first lines."""
        if self._is_parquet or not self.path.is_file():
            return None
        with self.path.open("rb") as file:
            head = file.read(2**20)
        return head.count(b"\n") * self.path.stat().st_size // max(1, len(head))

    def _record(self, kind: type[R], cells: Mapping[str, Any]) -> R:
        flat: dict[str, Any] = {}
        for column, value in cells.items():
            if not (name := self._fields.get(_plain(column))):
                self.ignored_columns.add(column)
            elif name in flat:
                raise Stop(f"{self.path} has two columns for '{name}'. Rename or remove one.")
            elif _filled(value) or (name == "label" and value is None and self._is_json):
                flat[name] = _as_text(value) if name not in ("metadata", "labeled_at") else value
        if not self._is_json:
            flat["event_id"] = _repaired_id(flat.get("event_id"))
        if kind is ExpertLabel:
            if flat.get("label") is not None:
                flat["label"] = self._label(flat["label"])
            if isinstance(flat.get("labeled_at"), str):
                flat["labeled_at"] = read_date(flat["labeled_at"].strip(), self._layout.date_format)
        record = validate(kind, with_id(nest(flat)))
        decode(record.to_json())  # the worker's own limits
        return record

    def _label(self, value: object) -> str | None:
        if not (label := self._labels.get(_label_key(value))):
            shown = str(value)[:40]
            raise Reject("invalid", f"label: '{shown}' is unknown; add --label-value '{shown}=relevant' or =irrelevant")
        return None if label == RETRACT else label

    @property
    def _is_parquet(self) -> bool:
        return self.path.suffix.lower() in (".parquet", ".pq")

    @property
    def _is_json(self) -> bool:
        return self.path.suffix.lower() in (".jsonl", ".ndjson", ".json")

    def _raw_rows(self) -> Iterator[RawRow]:
        if self._is_parquet:
            yield from parquet_rows(self.path)
        elif self._is_json or self.path.suffix.lower() in (".csv", ".tsv", ".tab", ".txt"):
            with self.path.open(encoding=self._layout.encoding, errors="surrogateescape", newline="") as file:
                yield from json_rows(file) if self._is_json else delimited_rows(file, self._is_header)
        else:
            raise Stop(f"{self.path}: the name must end in .jsonl, .csv, .tsv or .parquet. Save it as one of those.")

    def _checked(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        """A mistyped --column must stop us before any row is sent. JSON has no header, so the first rows stand in."""
        head = list(islice(rows, 1_000))
        columns = dict.fromkeys(column for _, cells in head if not isinstance(cells, Reject) for column in cells)
        absent = [name for name in self._layout.columns.values() if _plain(name) not in map(_plain, columns)]
        if absent and columns:
            raise Stop(f"{self.path} has no column '{absent[0]}'. It has: {', '.join(columns)}.")
        return chain(head, rows)

    def _is_header(self, cells: list[str]) -> bool:
        known = [self._fields[name] for name in map(_plain, cells) if name in self._fields]
        if len(known) < 2:
            return False
        if len(set(known)) < len(known):
            raise Stop(f"{self.path} has two columns for one field. Rename or remove one.")
        return True


def _filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value == value  # NaN


def _as_text(value: object) -> object:
    """Typed formats make numbers of ids, labels, and queries such as 501."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip() if isinstance(value, int | str) else value
