"""Knows the rows of a report that are no data: its totals, its notes and its groups of rare queries.

Their words differ by language, so they are known by their shape. Such a row has no label, and it is one of these:

- Its query is in brackets, as `(Low volume terms)` is.
- It has a caption, but no query and no ad.
- It lacks a query or an ad, and stands above or below all the data. Its caption has a colon, as `Total: account` has.
  Or its numbers are the sums of their columns. Or it is a single cell, with no word or below an empty line.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from streamer.errors import Stop
from streamer.files.fields import Fields
from streamer.files.layout import missing_fields
from streamer.files.rows import RawRow, is_filled
from streamer.files.saved import SavedTable
from streamer.records.plain_text import is_placeholder

_CAPTION_WITH_COLON = re.compile(r"[^:：]{1,40}(:(\s|$)|：)")
_ROUNDING = 0.001  # of a sum, since a report rounds each row
_MOST_COLUMNS_SUMMED = 6


class Totals:
    def __init__(self, saved: SavedTable, data_lines: Callable[[], Iterator[int]]) -> None:
        """`data_lines` gives the line of each row with a query and an ad. It is called only if another row comes up."""
        self._saved = saved
        self._data_lines = data_lines
        self._sums: dict[str, float | None] = {}

    def covers(self, raw: RawRow, fields: Fields) -> bool:
        values = fields.values
        missing = missing_fields(values, labelled=False)
        if not missing and not fields.is_group:
            return False
        if fields.judges or _is_given(values.get("label", "")) or values.get("grade"):
            return False
        if fields.is_group:
            return True
        from streamer.files.numbers import amount_in

        cells = {name: str(cell).strip() for name, cell in raw.cells.items() if is_filled(cell) and _is_given(cell)}
        numbers = {name: amount.readings for name, text in cells.items() if (amount := amount_in(text)).readings}
        captions = [text for name, text in cells.items() if name not in numbers]
        if not captions:
            return False
        if len(missing) == 2 and "event_id" not in values:
            return True
        first, last, count = self._data
        if first <= raw.line <= last or not count or captions[0] != values.get("query", captions[0]):
            return False
        if not numbers:
            is_set_apart = not re.search(r"\w", captions[0]) or self._follows_an_empty_line(raw.line)
            return len(cells) == 1 and raw.line > last and is_set_apart
        return bool(_CAPTION_WITH_COLON.match(captions[0])) or self._are_sums(numbers, captions[0])

    @cached_property
    def _data(self) -> tuple[int, int, int]:
        """The first and last lines that hold data, and how many do."""
        first = last = count = 0
        for last in self._data_lines():
            first = first or last
            count += 1
        return first, last, count

    @cached_property
    def _lines_below_data(self) -> set[int]:
        return {line for batch in self._saved.batches() for line in batch.lines if line >= self._data[1]}

    def _follows_an_empty_line(self, line: int) -> bool:
        return self._saved.format in ("delimited", "workbook") and line - 1 not in self._lines_below_data

    def _are_sums(self, numbers: dict[str, dict[str, float]], caption: str) -> bool:
        """A third of the numbers will do, since rates and averages are no sums.

        A total may also count rows that the report leaves out. Reports give queries in lower case, so a larger number
        counts only under a caption that is not.
        """
        names = list(numbers)[:_MOST_COLUMNS_SUMMED]
        may_exceed = not caption.islower()
        matches = 0
        for name in names:
            if total := self._sum(name):
                gaps = [value / total - 1 for value in numbers[name].values()]
                matches += any(abs(gap) <= _ROUNDING or (may_exceed and gap > 0) for gap in gaps)
        return 3 * matches >= len(names)

    def _sum(self, heading: str) -> float | None:
        """Return the sum of a column's data, or None if it cannot be read as numbers."""
        import numpy as np

        from streamer.files.numbers import NumberColumn

        if heading not in self._sums:
            self._sums[heading] = None
            first, last, _ = self._data
            column = NumberColumn(heading, partial(self._saved.column, heading))
            with suppress(Stop):
                total = 0.0
                for batch in self._saved.batches():
                    lines = np.array(batch.lines, int)
                    total += np.nansum(column.read(batch.column(heading))[(first <= lines) & (lines <= last)])
                self._sums[heading] = total
        return self._sums[heading]


def _is_given(value: Any) -> bool:
    """A null label is given: it is a retraction."""
    return not isinstance(value, str) or (bool(value) and not is_placeholder(value))
