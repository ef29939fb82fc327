"""Reads CSV and TSV.

Arrow parses quickly, but it forgives a stray quote mark by changing cells and swallowing rows. So it gets only the
stretches of text that are shown to be regular. The `csv` module reads the others, and says what is wrong with a row.
"""

import csv
import io
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.csv
from numpy.typing import NDArray

from streamer.errors import Reject, Stop
from streamer.files.formats.dialect import find_dialect, without_lines
from streamer.files.layout import Layout
from streamer.files.parts import MAX_ROW_BYTES, Part, lines_of
from streamer.files.rows import Batch, RawRow, RowBatch, distinct_names
from streamer.records.damage import has_bad_bytes

_QUOTE, _LINE_FEED = ord('"'), ord("\n")
_CELLS_IN_A_BATCH = 500_000
_HOW_TO_QUOTE = 'Put a cell with " in quotes, and double the "'


@dataclass(frozen=True)
class ArrowBatch:
    headings: Sequence[str]
    _lines: NDArray[np.intp]
    _table: Any
    bad_rows: Sequence[RawRow] = ()
    may_have_bad_bytes: bool = False

    def __len__(self) -> int:
        return len(self._lines)

    @property
    def lines(self) -> list[int]:
        lines: list[int] = self._lines.tolist()
        return lines

    def rows(self, places: Sequence[int] | None = None) -> list[RawRow]:
        table = self._table if places is None else self._table.take(np.array(places, int))
        lines = self._lines if places is None else self._lines[list(places)]
        rows = zip(lines.tolist(), zip(*(column.to_pylist() for column in table.columns), strict=True), strict=True)
        return [RawRow(line, dict(zip(self.headings, cells, strict=True))) for line, cells in rows]

    def column(self, heading: str) -> Any:
        return self._table.column(self.headings.index(heading)).chunk(0)


class DelimitedReader:
    def __init__(self, part: Part, layout: Layout) -> None:
        self._part = part
        self._encoding = layout.encoding_of(part.path)
        self._dialect = find_dialect(part, layout)
        reader = self._dialect.reader(io.StringIO(next(self._dialect.chunks(part, self._encoding)), newline=""))
        try:
            first: list[str] = next(reader, [])
        except csv.Error as error:
            raise Stop(f"{part.path}:{self._dialect.start.place + 1}: {error}. {_HOW_TO_QUOTE}.") from None
        has_header = self._dialect.start.has_header
        self._header: list[str] = first if has_header else []
        self._header_lines: int = reader.line_num if has_header else 0
        self._headings = distinct_names(first) if has_header else [str(n + 1) for n in range(len(first))]

    def batches(self) -> Iterator[Batch]:
        yield RowBatch(self._headings, [])
        chunks = self._dialect.chunks(self._part, self._encoding)
        first = without_lines(next(chunks), self._header_lines)
        line = self._dialect.start.place + self._header_lines + 1
        unfinished = ""  # the start of a row whose quoted cell goes on in the next chunk
        for chunk in chain([first], chunks):
            if not unfinished and chunk.isspace():
                line += chunk.count("\n") or chunk.count("\r")
                continue
            text = unfinished + chunk
            if regular := self._parse_regular(text, line):
                batch, line_count, unfinished = regular
                yield batch
            else:
                line_count, unfinished = yield from self._parse_any(text, line)
            line += line_count
            if len(unfinished) > MAX_ROW_BYTES:
                limit = f"the row has over {MAX_ROW_BYTES >> 20} MiB, the limit"
                raise Stop(f"{self._part.path}:{line}: a quote mark is never closed, or {limit}. {_HOW_TO_QUOTE}.")
        if len(lines_of(unfinished.strip())) > 1:
            raise self._rows_are_unclear(line)
        if unfinished:
            problem = Reject("invalid", f"a quote mark is never closed. {_HOW_TO_QUOTE}")
            yield RowBatch(self._headings, [RawRow(line, {}, problem, unfinished.strip())])

    def _parse_regular(self, text: str, first_line: int) -> tuple[Batch, int, str] | None:
        """Return the whole rows, how many lines they fill, and the text after them. Return None if any is irregular."""
        dialect = self._dialect
        if dialect.is_spaced or not dialect.separator.isascii() or text.startswith("\ufeff"):  # Arrow would drop it.
            return None
        try:
            encoded = text.encode()
        except UnicodeEncodeError:  # Some bytes did not decode.
            return None
        data = np.frombuffer(encoded, np.uint8)
        line_ends = np.flatnonzero(data == _LINE_FEED)
        quotes = np.flatnonzero(data == _QUOTE) if dialect.is_quoted else np.array([], int)
        # A line ends a row if an even number of quote marks comes before its end.
        last_lines = np.flatnonzero(np.searchsorted(quotes, line_ends) % 2 == 0)
        if not len(last_lines):
            return None
        if not self._quotes_are_at_cell_edges(data, quotes) or not text.endswith("\n"):
            return None
        row_ends = line_ends[last_lines]
        has_line_breaks = len(last_lines) <= last_lines[-1]
        table = self._arrow_table(pyarrow.py_buffer(encoded)[: row_ends[-1] + 1], has_line_breaks)
        if table is None or len(table) != len(last_lines) or self._has_row_to_leave_out(table):
            return None
        lines = first_line + np.concatenate([[0], last_lines[:-1] + 1])
        rest = encoded[row_ends[-1] + 1 :].decode()
        return ArrowBatch(self._headings, lines, table.combine_chunks()), int(last_lines[-1]) + 1, rest

    def _quotes_are_at_cell_edges(self, data: NDArray[np.uint8], quotes: NDArray[np.intp]) -> bool:
        """A doubled quote mark counts as one that closes and one that opens."""
        opening, closing = quotes[0::2], quotes[1::2]
        neighbours = np.concatenate([data[opening[opening > 0] - 1], data[closing[closing < len(data) - 1] + 1]])
        return bool(np.isin(neighbours, list(f'{self._dialect.separator}"\r\n'.encode())).all())

    def _arrow_table(self, data: Any, has_line_breaks: bool) -> Any:
        """Return None if a row has another number of cells than the header."""
        names = [str(number) for number in range(len(self._headings))]
        quote = '"' if self._dialect.is_quoted else False
        try:
            return pyarrow.csv.read_csv(
                pyarrow.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=self._dialect.separator, quote_char=quote, newlines_in_values=has_line_breaks
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string()), check_utf8=False),
            )
        except pyarrow.ArrowInvalid:
            return None

    def _has_row_to_leave_out(self, table: Any) -> bool:
        """Return whether some row may be empty, or the header again."""
        # The last columns are tried first, since they tend to be short numbers.
        for column, heading in reversed(list(zip_longest(table.columns, self._header, fillvalue=""))):
            trimmed = pyarrow.compute.utf8_trim_whitespace(column)
            suspects = pyarrow.compute.is_in(trimmed, pyarrow.array(["", heading.strip(), f"\ufeff{heading}"]))
            if not pyarrow.compute.any(suspects).as_py():
                return False
        return True

    def _parse_any(self, text: str, first_line: int) -> Generator[Batch, None, tuple[int, str]]:
        """Yield the whole rows. Return how many lines they fill, and the text after them."""
        lines = lines_of(text)
        reader = self._dialect.reader(lines)
        may_have_bad_bytes = has_bad_bytes(text)
        rows: list[RawRow] = []
        done = 0
        while done < len(lines):
            try:
                cells = next(reader)
            except csv.Error as error:
                if "end of data" in str(error):
                    break
                rows.append(self._misquoted_row(first_line + done, lines[done : reader.line_num], error))
            else:
                if any(cells) and not self._is_header_again(cells):
                    rows.append(self._row(first_line + done, cells))
            done = reader.line_num
            if len(rows) * len(self._headings) > _CELLS_IN_A_BATCH:
                yield RowBatch.of(self._headings, rows, may_have_bad_bytes=may_have_bad_bytes)
                rows = []
        yield RowBatch.of(self._headings, rows, may_have_bad_bytes=may_have_bad_bytes)
        return done, "".join(lines[done:])

    def _is_header_again(self, cells: list[str]) -> bool:
        """Files that were joined repeat it, each with its byte-order mark."""
        return cells[1:] == self._header[1:] and [cells[0].strip('\ufeff"')] == self._header[:1]

    def _row(self, line: int, cells: list[str]) -> RawRow:
        width, separator = len(self._headings), self._dialect.separator
        named = dict(zip_longest(self._headings, cells[:width], fillvalue=""))
        if not any(map(str.strip, cells[width:])):
            return RawRow(line, named)
        problem = Reject("invalid", f"more cells than the header's {width}; quote cells with {separator!r}")
        return RawRow(line, named, problem, separator.join(cells[width:]))

    def _misquoted_row(self, line: int, texts: Sequence[str], error: csv.Error) -> RawRow:
        """Raise Stop unless the fault ends with its line. Otherwise a cell's next lines would be taken for rows."""
        is_balanced = texts[0].count('"') % 2 == 0
        fills_the_row = texts[0].count(self._dialect.separator) >= len(self._headings) - 1
        last_cell = texts[0].rpartition(self._dialect.separator)[2].strip()
        ends_a_cell = last_cell.endswith('"') or '"' not in last_cell
        if len(texts) > 1 or not (is_balanced or (fills_the_row and ends_a_cell)):
            raise self._rows_are_unclear(line)
        return RawRow(line, {}, Reject("invalid", f"{error}. {_HOW_TO_QUOTE}"), texts[0].strip())

    def _rows_are_unclear(self, line: int) -> Stop:
        return Stop(f"{self._part.path}:{line}: a stray quote mark hides where the rows end. {_HOW_TO_QUOTE}.")
