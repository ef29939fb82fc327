"""What every format's reader gives: batches of numbered rows, with their cells just as they were saved."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from streamer.errors import Reject


class RawRow(NamedTuple):
    line: int
    cells: Mapping[str, Any]
    problem: Reject | None = None
    unplaced: str = ""  # the text of a bad row that fits no column


class Batch(Protocol):
    """Some rows, none of them empty. Taking a column is much quicker than taking the rows."""

    def __len__(self) -> int: ...

    @property
    def headings(self) -> Sequence[str]: ...

    @property
    def lines(self) -> Sequence[int]: ...

    @property
    def bad_rows(self) -> Sequence[RawRow]: ...

    @property
    def may_have_bad_bytes(self) -> bool: ...

    def rows(self, places: Sequence[int] | None = None) -> Sequence[RawRow]:
        """Return the rows at these places in the batch, or all of them."""

    def column(self, heading: str) -> Any:
        """Return a list of cells, or an Arrow array of texts."""


@dataclass(frozen=True)
class RowBatch:
    headings: Sequence[str]
    _rows: Sequence[RawRow]
    may_have_bad_bytes: bool = False

    @classmethod
    def of(cls, headings: Sequence[str], rows: Iterable[RawRow], *, may_have_bad_bytes: bool = False) -> "RowBatch":
        """Leave out the empty rows."""
        filled = [row for row in rows if row.problem or any(map(is_filled, row.cells.values()))]
        return cls(headings, filled, may_have_bad_bytes)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def lines(self) -> list[int]:
        return [row.line for row in self._rows]

    @property
    def bad_rows(self) -> list[RawRow]:
        return [row for row in self._rows if row.problem]

    def rows(self, places: Sequence[int] | None = None) -> Sequence[RawRow]:
        return self._rows if places is None else [self._rows[place] for place in places]

    def column(self, heading: str) -> list[Any]:
        return [row.cells.get(heading) for row in self._rows]


def as_list(column: Any) -> list[Any]:
    cells: list[Any] = column if isinstance(column, list) else column.to_pylist()
    return cells


def is_filled(value: object) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    is_nan = isinstance(value, float) and value != value
    return not (value is None or is_nan or (isinstance(value, list) and not value))


def distinct_names(headings: Iterable[str]) -> list[str]:
    """A repeated heading gets a NUL for each earlier use, which keeps its cells apart. `heading_of` takes them off."""
    seen: Counter[str] = Counter()
    names = []
    for heading in headings:
        names.append(heading + "\0" * seen[heading])
        seen[heading] += 1
    return names


def heading_of(name: str) -> str:
    return name.rstrip("\0")
