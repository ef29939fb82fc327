"""Puts rows in segments, by a column's values or by the period of its dates."""

from collections.abc import Callable, Iterable
from datetime import UTC
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamer.errors import Reject, Stop
from streamer.files.arrays import distinct
from streamer.files.dates import DateColumn
from streamer.files.escapes import unescaped
from streamer.files.fields import field_value
from streamer.files.rows import is_filled
from streamer.records.plain_text import is_placeholder

MOST_SEGMENTS = 100_000
NO_SEGMENT = "(none)"
_PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}


def field_of(by: str) -> str:
    """Return what --by names, without any `:day`, `:week` or `:month`."""
    name, _, period = by.rpartition(":")
    return name if period in _PERIODS else by


class Segments:
    def __init__(self, by: str, date_format: str | None, cells: Callable[[], Iterable[object]]) -> None:
        """`cells` gives the whole column, in case its dates need that."""
        self.numbers: dict[str, int] = {}  # by name
        self._by = by
        self._period = _PERIODS[by.rpartition(":")[2]] if field_of(by) != by else None
        self._dates = DateColumn(f"--by {by}", date_format, cells)
        self._name_of_text = lru_cache(MOST_SEGMENTS)(self.name_of)

    def add(self, column: Any) -> NDArray[np.int32]:
        """Return the number of each cell's segment."""
        cells, places = distinct(column)
        names = (self._name_of_text(cell) if isinstance(cell, str) else self.name_of(cell) for cell in cells)
        numbers = np.array([self.numbers.setdefault(name, len(self.numbers)) for name in names], np.int32)
        if len(self.numbers) > MOST_SEGMENTS:
            raise Stop(f"--by {self._by} makes over {MOST_SEGMENTS:,} segments. Choose a coarser column.")
        return numbers.take(places)

    def name_of(self, cell: Any) -> str:
        if not is_filled(cell) or (self._period and is_placeholder(str(cell))):
            return NO_SEGMENT
        if not self._period:
            return str(field_value("segment", unescaped(cell, formulas=True))).strip()
        try:
            moment = self._dates.read(cell)
        except Reject as error:
            raise Stop(f"{error}.") from None
        return (moment.astimezone(UTC) if moment.tzinfo else moment).strftime(self._period)
