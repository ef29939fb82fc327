"""What every format's reader gives: numbered rows of named cells, just as they were saved."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low
from typing import Any, NamedTuple

from streamer.errors import Reject
from streamer.files.layout import Layout

LINES_ABOVE_HEADER = 20
_BYTES_NOT_DECODED = re.compile("[\udc80-\udcff]")


class RawRow(NamedTuple):
    line: int
    cells: Mapping[str, Any]
    problem: Reject | None = None
    unplaced: str = ""  # the text of a bad row that fits no column


def is_filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value == value  # NaN


def undecoded(texts: Iterable[str]) -> Reject | None:
    if not (text := "".join(texts)).isascii() and _BYTES_NOT_DECODED.search(text):
        return Reject("invalid", "the text is in another encoding; give it with --encoding, such as cp1252")
    return None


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


def header_place(lines: Sequence[Sequence[object]], layout: Layout) -> int | None:
    return next((place for place, cells in enumerate(lines) if layout.is_header(cells)), None)


def first_full_line(lines: Sequence[Sequence[object]]) -> int:
    """The likeliest start of a table whose header we do not know: the first line with as many cells as most."""
    widths = [sum(map(is_filled, cells)) for cells in lines]
    usual = median_low([width for width in widths if width > 1] or [1])
    return next((place for place, width in enumerate(widths) if width >= usual), 0)
