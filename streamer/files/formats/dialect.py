"""Works out how a CSV or TSV file was written: its separator, its quoting, and where its table starts."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, tee
from typing import Any

from streamer.files.escapes import is_own
from streamer.files.header import LINES_SEARCHED, Start, find_start
from streamer.files.layout import Layout
from streamer.files.parts import MAX_COLUMNS, MAX_ROW_BYTES, Part, lines_of

_SEPARATORS = ",\t;|"
_STATED_SEPARATOR = re.compile(r'"?sep=([^\r\n"])"?\s*', re.IGNORECASE)  # Excel's way to be told
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
_QUOTED_CELL = r'"(?:[^"]|"")*+"'
_WELL_QUOTED = re.compile(rf'(?:(?:{_QUOTED_CELL}|[^"\t\r\n]*+)(?:\t|\r\n?|\n|\Z))*+')
_BACKSLASH_ESCAPE = re.compile(r'\\(["\\])')
_LINES_THAT_PROVE_QUOTING = 50_000

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))


@dataclass(frozen=True)
class Dialect:
    separator: str
    start: Start
    is_spaced: bool = False  # A space follows each separator.
    is_quoted: bool = True
    has_backslashes: bool = False  # A quote mark in a cell is written \" and not "", as Spark does.

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            strict=True,
            skipinitialspace=self.is_spaced,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
        )

    def chunks(self, part: Part, encoding: str) -> Iterator[str]:
        """Yield the table's text in chunks of whole lines, with any quote marks in its cells doubled."""
        chunks = part.line_chunks(encoding)
        for chunk in chain([without_lines(next(chunks, ""), self.start.place)], chunks):
            yield "".join(map(_with_doubled_quotes, lines_of(chunk))) if self.has_backslashes else chunk


def without_lines(text: str, count: int) -> str:
    """Return the text after its first lines."""
    start = 0
    for line in islice(_LINE.finditer(text), count):
        start = line.end()
    return text[start:]


def find_dialect(part: Part, layout: Layout) -> Dialect:
    encoding = layout.encoding_of(part.path)
    head = [line[0] for line in islice(_LINE.finditer(next(part.line_chunks(encoding), "")), LINES_SEARCHED)]
    stated = _STATED_SEPARATOR.fullmatch(head[0])
    tables = {mark: [_cells(line, mark) for line in head] for mark in (stated[1] if stated else _SEPARATORS)}
    starts = {mark: find_start(lines, layout) for mark, lines in tables.items()}
    if headed := [mark for mark in tables if starts[mark].known_names]:
        separator = min(headed, key=lambda mark: (starts[mark].place, -starts[mark].known_names))
    else:
        separator = max(tables, key=lambda mark: _evenness(mark, tables[mark]))
    start = starts[separator]
    first_line, first_cells = head[start.place], tables[separator][start.place]
    part.check_width(len(first_cells))
    is_spaced = separator != "\t" and first_line.count(f"{separator} ") == first_line.count(separator) > 0
    dialect = Dialect(separator, start, is_spaced)
    if is_own(first_cells):
        return dialect

    def lines(dialect: Dialect) -> Iterator[str]:
        return chain.from_iterable(map(lines_of, dialect.chunks(part, encoding)))

    # One cell near the end may be all that shows how quote marks are written, so the whole file is looked at.
    if _has_byte(part, b"\\") and any('\\"' in chunk for chunk in part.line_chunks(encoding)):
        rival = replace(dialect, has_backslashes=True)
        if _misfits(rival, lines(rival), len(first_cells)) < _misfits(dialect, lines(dialect), len(first_cells)):
            dialect = rival
    if separator == "\t" and _has_byte(part, b'"') and not _is_quoted(lines(dialect)):
        return replace(dialect, is_quoted=False, has_backslashes=False)
    return dialect


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"), [])
    return cells[: MAX_COLUMNS + 1]


def _evenness(separator: str, lines: Sequence[Sequence[str]]) -> tuple[int, bool, int]:
    """Rank a separator by how many lines it splits alike. A comma loses a tie, since text so often holds one."""
    widths = Counter(len(cells) for cells in lines if len(cells) > 1)
    width, count = widths.most_common(1)[0] if widths else (0, 0)
    return count, separator != ",", width


def _has_byte(part: Part, byte: bytes) -> bool:
    return any(byte in chunk for chunk in part.byte_chunks())


def _with_doubled_quotes(line: str) -> str:
    return _BACKSLASH_ESCAPE.sub(lambda escape: '""' if escape[1] == '"' else "\\", line) if '"' in line else line


def _misfits(dialect: Dialect, lines: Iterable[str], width: int) -> int:
    """Count the rows that do not parse, or have another number of cells than the first."""
    reader = dialect.reader(lines)
    misfits = 0
    while True:
        try:
            misfits += len(next(reader)) not in (0, width)
        except StopIteration:
            return misfits
        except csv.Error:
            misfits += 1


def _is_quoted(lines: Iterable[str]) -> bool:
    """Return whether a TSV was written with quoting. Many are not, and then a quote mark is part of the text."""
    lines, copy = tee(lines)
    reader = csv.reader(lines, delimiter="\t", strict=True)
    lines_read = 0
    was_needed = False
    try:
        for cells in reader:
            text = "".join(islice(copy, reader.line_num - lines_read))
            if '"' in text and (not _WELL_QUOTED.fullmatch(text) or (_swallows_rows(cells) and '""' not in text)):
                return False
            # A writer quotes every cell, the header's too, or only those that need it.
            quoted = re.findall(_QUOTED_CELL, text)
            was_needed |= any(not lines_read or re.search(r'["\t\r\n,;]', cell[1:-1]) for cell in quoted)
            lines_read = reader.line_num
            if was_needed and lines_read > _LINES_THAT_PROVE_QUOTING:
                break
    except csv.Error:
        return False
    return was_needed


def _swallows_rows(cells: list[str]) -> bool:
    """Return whether a quote at the start of one cell seems to have paired with an inch mark some rows below."""
    return any("\n" in cell and _are_rows(lines_of(cell), len(cells)) for cell in cells)


def _are_rows(lines: Sequence[str], width: int) -> bool:
    has_whole_rows_inside = all(line.count("\t") == width - 1 for line in lines[1:-1] if line.strip())
    return has_whole_rows_inside and (lines[0] + lines[-1]).count("\t") >= max(1, width - 1)
