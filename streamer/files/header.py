"""Finds where a table starts, below a report's title and details."""

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from streamer.files.advice import looks_like_header
from streamer.files.layout import Layout
from streamer.files.rows import is_filled

LINES_SEARCHED = 200
Lines = Sequence[Sequence[object]]


class Start(NamedTuple):
    place: int  # among the lines
    has_header: bool
    known_names: int = 0  # how many of the header's names are those of fields


def find_start(lines: Lines, layout: Layout) -> Start:
    counts = [layout.known_names(cells) for cells in lines]
    place = next((place for place, count in enumerate(counts) if count >= 2), None)
    if place is not None and layout.is_by_number and _width(lines[place]) <= max(map(_width, lines[:place]), default=0):
        place = None  # Rows stand above it, so it is a row whose words only look like a header's.
    if place is not None:
        if counts[place + 1 :] and counts[place + 1] > counts[place]:  # A row of group names stands above it.
            place += 1
        return Start(place, True, counts[place])
    if layout.is_by_number:
        place = _first_full_line(lines)
        while place and _width(lines[place - 1]) > 1:  # The first rows may leave a column empty.
            place -= 1
        return Start(place, False)
    likely = (place for place, cells in enumerate(lines) if looks_like_header(cells))
    return Start(next(likely, _first_full_line(lines)), True)


def _first_full_line(lines: Lines) -> int:
    """Return the first line that fills as many cells as most do."""
    widths = list(map(_width, lines))
    usual = median_low([width for width in widths if width > 1] or [1])
    return next((place for place, width in enumerate(widths) if width >= usual), 0)


def _width(cells: Sequence[object]) -> int:
    return sum(map(is_filled, cells))
