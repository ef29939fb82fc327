"""A table's rows as they were saved, whatever its format, and whether it is one file or a folder of parts."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from streamer.errors import Stop
from streamer.files.layout import Layout
from streamer.files.parts import Part, parts_of
from streamer.files.rows import Batch, RawRow, RowBatch, as_list

_HEAD_ROWS = 1_000
_HEAD_BATCHES = 10  # Where rows are very long, fewer must do.


class Reader(Protocol):
    """Reads one part. It is made with the part and a layout."""

    def batches(self) -> Iterator[Batch]:
        """Start from the first row. Several readings may be under way at once."""


class SavedTable:
    """Nothing is read until it is asked for. Every method raises Stop if the file cannot be read."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path = path
        self._layout = layout
        self._parts = parts_of(path)
        self.format = self._parts[0].format
        self.encoding = re.sub(r"(?i)^utf[-_]?8.*", "UTF-8", layout.encoding_of(path))
        self._readers: dict[Path, Reader] = {}
        self._lines_before: dict[Path, int] = {}

    @cached_property
    def head(self) -> RowBatch:
        """The first rows. JSON has no header, so their keys stand in for one."""
        headings: dict[str, None] = {}
        rows: list[RawRow] = []
        for batch in islice(self.batches(), _HEAD_BATCHES):
            headings |= dict.fromkeys(batch.headings)
            rows += batch.rows(range(min(len(batch), _HEAD_ROWS - len(rows))))
            if len(rows) == _HEAD_ROWS:
                break
        return RowBatch(list(headings), rows)

    def batches(self) -> Iterator[Batch]:
        """Lines are numbered on through a folder's parts."""
        last_line = 0
        for part in self._parts:
            lines_before = self._lines_before[part.path] = last_line
            with _explaining(part):
                for batch in self._reader(part).batches():
                    if len(self._parts) > 1 or part.partition:
                        batch = self._as_part(batch, part, lines_before)
                        last_line = max([last_line, *batch.lines])
                    yield batch

    def rows(self) -> Iterator[RawRow]:
        return (row for batch in self.batches() for row in batch.rows())

    def column(self, heading: str) -> Iterator[list[Any]]:
        """Yield a column's cells, a batch at a time."""
        return (as_list(batch.column(heading)) for batch in self.batches())

    def place(self, line: int) -> str:
        """Return the file and the line in it of a row that has been read, for a message."""
        path = [path for path, before in self._lines_before.copy().items() if before < line][-1]
        return f"{path}:{line - self._lines_before[path]}"

    def arrow_types(self) -> dict[str, Any]:
        """Return the types that a Parquet table states for its columns, where all its parts agree."""
        if self.format != "parquet":
            return {}
        from streamer.files.formats.parquet import common_types

        return common_types(self._reader(part) for part in self._parts)

    def estimate_rows(self) -> int | None:
        """For a progress bar, from the length of the first lines."""
        if self.format not in ("delimited", "json") or self._parts[0].is_gzipped:
            return None
        with _explaining(self._parts[0]):
            start = next(self._parts[0].byte_chunks(), b"\n")
        return start.count(b"\n") * sum(part.path.stat().st_size for part in self._parts) // len(start)

    def _reader(self, part: Part) -> Any:
        if part.path not in self._readers:
            part.check()
            self._readers[part.path] = _reader_class(part)(part, self._layout)
        return self._readers[part.path]

    def _as_part(self, batch: Batch, part: Part, lines_before: int) -> Batch:
        if self.format == "delimited":
            first = self._parts[0]
            if batch.headings and set(batch.headings) != set(next(self._reader(first).batches()).headings):
                raise Stop(f"{part.path} has another header than {first.path}. Every part needs the same one.")
        rows = [RawRow(lines_before + row.line, {**part.partition, **row.cells}, *row[2:]) for row in batch.rows()]
        return RowBatch(list(dict.fromkeys([*part.partition, *batch.headings])), rows, batch.may_have_bad_bytes)


def _reader_class(part: Part) -> Any:
    """Each format's library takes a while to import, so only the one that is needed is."""
    if part.format == "parquet":
        from streamer.files.formats.parquet import ParquetReader

        return ParquetReader
    if part.format == "workbook":
        from streamer.files.formats.workbook import WorkbookReader

        return WorkbookReader
    if part.format == "json":
        from streamer.files.formats.json_rows import JsonReader

        return JsonReader
    from streamer.files.formats.delimited import DelimitedReader

    return DelimitedReader


@contextmanager
def _explaining(part: Part) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise Stop(f"cannot read {part.path} as text ({cause}). Save it again as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise Stop(f"cannot read {part.path}: {getattr(error, 'strerror', None) or error}.") from None
    except MemoryError:
        raise Stop(f"{part.path} unpacks to more than fits in memory. If it is sound, save it as CSV.") from None
