"""Reads CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, tee, zip_longest
from typing import TextIO

from streamer.errors import Reject
from streamer.files.layout import Layout
from streamer.files.rows import LINES_ABOVE_HEADER, RawRow, distinct_names, first_full_line, header_place, undecoded
from streamer.records.parsing import MAX_EVENT_BYTES

_SEPARATORS = ",\t;|"
_LONGEST_HEADER = 65_536
_QUOTED_CELL = r'"(?:[^"]|"")*+"'
_WELL_QUOTED = re.compile(rf'(?:(?:{_QUOTED_CELL}|[^"\t\r\n]*+)(?:\t|\r\n?|\n|\Z))*+')


def delimited_rows(file: TextIO, layout: Layout) -> Iterator[RawRow]:
    csv.field_size_limit(4 * MAX_EVENT_BYTES)
    head = [text[:_LONGEST_HEADER] for text in islice(file, LINES_ABOVE_HEADER)]
    if not head:
        return
    separator, place, has_header = _find_start(head, layout)
    spaced = separator != "\t" and f"{separator} " in head[place]
    quoted = separator != "\t" or _is_quoted(_from_line(file, place))
    reader = csv.reader(
        _from_line(file, place),
        delimiter=separator,
        strict=True,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    header = _cells(head[place], separator, spaced)
    names = distinct_names(header) if has_header else [str(number) for number in range(1, len(header) + 1)]
    while True:
        line = place + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = place + reader.line_num
            reach = f"; lines up to {last} were taken as part of this row" if last > line else ""
            yield RawRow(line, {}, Reject("invalid", f'{error}. Put a cell with " in quotes, and double the "{reach}'))
            continue
        if has_header and (cells == header or line == place + 1):  # joined files repeat it
            continue
        if len(cells) == len(names):  # nearly always, and in half the time
            yield RawRow(line, dict(zip(names, cells, strict=False)), undecoded(cells))
            continue
        named, extra = dict(zip_longest(names, cells[: len(names)], fillvalue="")), cells[len(names) :]
        if any(map(str.strip, extra)):
            problem = Reject("invalid", f"more cells than the header's {len(names)}; quote cells with {separator!r}")
            yield RawRow(line, named, problem, separator.join(extra))
        else:
            yield RawRow(line, named, undecoded(cells))


def _from_line(file: TextIO, place: int) -> TextIO:
    file.seek(0)
    for _ in range(place):
        file.readline()
    return file


def _cells(text: str, separator: str, spaced: bool = True) -> list[str]:
    return next(csv.reader([text], delimiter=separator, skipinitialspace=spaced and separator != "\t"), [])


def _find_start(head: Sequence[str], layout: Layout) -> tuple[str, int, bool]:
    """The separator, the table's first line, and whether that is a header."""
    tables = {separator: [_cells(text, separator) for text in head] for separator in _SEPARATORS}
    places = {separator: header_place(lines, layout) for separator, lines in tables.items()}
    if found := [(place, separator) for separator, place in places.items() if place is not None]:
        place, separator = min(found, key=lambda one: one[0])
        return separator, place, True

    def evenness(separator: str) -> tuple[int, bool, int]:
        widths = Counter(len(cells) for cells in tables[separator] if len(cells) > 1)
        width, lines = widths.most_common(1)[0] if widths else (0, 0)
        return lines, separator != ",", width  # text holds commas far more often than the other three

    separator = max(_SEPARATORS, key=evenness)
    return separator, first_full_line(tables[separator]), not layout.is_by_number


def _is_quoted(lines: Iterable[str]) -> bool:
    """Whether a TSV was written with quoting. Many are not, and then a quote mark is part of the text."""
    lines, copy = tee(lines)
    reader, read, needed = csv.reader(lines, delimiter="\t", strict=True), 0, False
    try:
        for cells in reader:
            text = "".join(islice(copy, reader.line_num - read))
            if '"' in text and (not _WELL_QUOTED.fullmatch(text) or (_swallows_rows(cells) and '""' not in text)):
                return False
            # A writer quotes every cell, the header's too, or only those that need it.
            needed |= any(not read or re.search(r'["\t\r\n,;]', cell[1:-1]) for cell in re.findall(_QUOTED_CELL, text))
            read = reader.line_num
    except csv.Error:
        return False
    return needed


def _swallows_rows(cells: list[str]) -> bool:
    """As when a quote at the start of one cell pairs with an inch mark some rows below."""
    return any("\n" in cell and cell.count("\t") >= max(1, len(cells) - 1) for cell in cells)
