"""Knows the rows of a report that are no data: its totals, its notes and its groups of rare queries.

Their words differ by language, so they are known by their shape. Such a row has no label, and it is one of these:

- It is a line of dashes.
- Its query is in brackets, as `(Low volume terms)` is.
- It has no query and no ad, and a caption with a colon, as `Total: campaign` is.
- It lacks a query or an ad, and stands above or below all the data. Its caption has a colon, or its numbers are the
  sums of their columns. With no number, it is a note if it has neither query nor ad, or is one cell set apart.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from streamer.errors import Stop
from streamer.files.fields import Fields
from streamer.files.layout import AD_FIELDS, missing_fields
from streamer.files.rows import RawRow, is_filled
from streamer.files.saved import SavedTable
from streamer.records.plain_text import is_placeholder

_CAPTION_WITH_COLON = re.compile(r"[^:：]{1,40}(:(\s|$)|：)")
_RULE = re.compile(r"\s*[-=+]{3,}\s*")  # as SQL clients draw under the header
_ROUNDING = 0.001  # of a sum, since a report rounds each row
_MOST_COLUMNS_SUMMED = 6


class Totals:
    def __init__(self, saved: SavedTable, ids: Collection[str], data_lines: Callable[[], Iterator[int]]) -> None:
        """`ids` are the columns of ids, which are never summed. `data_lines` gives the lines that hold a pair."""
        self._saved = saved
        self._ids = ids
        self._data_lines = data_lines
        self._sums: dict[str, float | None] = {}

    def covers(self, raw: RawRow, fields: Fields) -> bool:
        values = fields.values
        if not lacking(values) and not fields.is_group:
            return False
        if all(_RULE.fullmatch(str(cell)) for cell in raw.cells.values() if is_filled(cell)):
            return True
        if fields.judges or _is_given(values.get("label", "")) or values.get("grade"):
            return False
        return fields.is_group or self._has_its_shape(raw, values)

    def _has_its_shape(self, raw: RawRow, values: Mapping[str, Any]) -> bool:
        from streamer.files.numbers import amount_in

        cells = {name: str(cell).strip() for name, cell in raw.cells.items() if is_filled(cell) and _is_given(cell)}
        amounts = {name: amount for name, text in cells.items() if (amount := amount_in(text)).readings}
        caption = next((text for name, text in cells.items() if name not in amounts), "")
        if not cells or caption != values.get("query", caption):
            return False
        missing = missing_fields(values, labelled=False)
        has_no_pair = len(missing) == 2
        has_colon = bool(missing and amounts and _CAPTION_WITH_COLON.match(caption))
        if has_colon and has_no_pair:
            return True
        first, last, count = self._data
        if first <= raw.line <= last or not count:
            return False
        if has_colon:
            return True
        if amounts:
            summed = {name: one.readings for name, one in amounts.items() if one.unit != "%" and name not in self._ids}
            if missing:
                return self._are_sums(summed, may_be_larger=caption[:1].isupper())
            return count > 1 and not caption.islower() and self._are_sums(summed, may_be_larger=False)
        if not missing or self._saved.format in ("json", "parquet"):  # Those have no footers, and no row of units.
            return False
        is_set_apart = not re.search(r"\w", caption) or self._follows_an_empty_line(raw.line)
        is_footer = len(cells) == 1 and raw.line > last and is_set_apart
        return is_footer or (has_no_pair and "event_id" not in values)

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
        return line - 1 not in self._lines_below_data

    def _are_sums(self, numbers: dict[str, dict[str, float]], *, may_be_larger: bool) -> bool:
        """A third of the numbers will do, since rates and averages are no sums.

        A total may also count rows that the report leaves out, so with `may_be_larger` it is enough that most numbers
        are no smaller. That is for a caption with a capital, since reports give queries in lower case.
        """
        names = list(numbers)[:_MOST_COLUMNS_SUMMED]
        equal = larger = 0
        for name in names:
            if total := self._sum(name):
                gaps = [value / total - 1 for value in numbers[name].values()]
                equal += any(abs(gap) <= _ROUNDING for gap in gaps)
                larger += max(gaps) >= -_ROUNDING
        return bool(names) and (3 * equal >= len(names) or (may_be_larger and 2 * larger > len(names)))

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


def lacking(values: Mapping[str, Any]) -> list[str]:
    """Return which of a query and an ad a row lacks. Some reports repeat a total's caption in place of the ad."""
    repeats_query = "query" in values and [values[name] for name in AD_FIELDS if name in values] == [values["query"]]
    return ["title"] if repeats_query else missing_fields(values, labelled=False)


def _is_given(value: Any) -> bool:
    """A null label is given: it is a retraction."""
    return not isinstance(value, str) or (bool(value) and not is_placeholder(value))
