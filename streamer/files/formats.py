"""Streams each file format as numbered rows of named cells."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pydantic_core

from streamer.errors import Reject, Stop
from streamer.records.parsing import MAX_EVENT_BYTES, decode

_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 20
_BYTES_NOT_DECODED = re.compile("[\udc80-\udcff]")

RawRow = tuple[int, Mapping[str, Any] | Reject]


def delimited_rows(file: TextIO, is_header: Callable[[list[str]], bool]) -> Iterator[RawRow]:
    csv.field_size_limit(4 * MAX_EVENT_BYTES)
    line, separator, header = _find_header(file, is_header)
    skipped, reader = line, csv.reader(file, delimiter=separator, strict=True, skipinitialspace=separator != "\t")
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = skipped + reader.line_num
            reach = f"; lines up to {last} were taken as part of this row" if last > line else ""
            yield line, Reject("invalid", f'{error}. Put a cell with " in quotes, and double the "{reach}')
            continue
        if any(map(str.strip, cells[len(header) :])):
            yield line, Reject("invalid", f"more cells than the header's {len(header)}; quote cells with {separator!r}")
        elif separator == "\t" and _swallows_rows(cells):
            reach = f"lines up to {skipped + reader.line_num} were taken as one row"
            yield line, Reject("invalid", f'a cell starts with ", so {reach}. Put it in quotes, and double the "')
        elif cells != header:  # joined files repeat it
            yield line, _undecoded(cells) or {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _swallows_rows(cells: list[str]) -> bool:
    """TSV is often written with no quoting. Then one quote at the start of a cell pairs with an inch mark below."""
    return any("\n" in cell and cell.count("\t") >= max(1, len(cells) - 1) for cell in cells)


def _find_header(file: TextIO, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    for line, text in enumerate(islice(file, _LINES_ABOVE_HEADER), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([text[:65_536]], delimiter=separator, skipinitialspace=separator != "\t"), [])
            if is_header(cells):
                return line, separator, cells
    raise Stop(
        f"{file.name} has no header with columns such as query, title and label. Name yours with "
        "--column query=NAME, and give --encoding if the file is not UTF-8."
    )


def _undecoded(texts: Iterable[str]) -> Reject | None:
    if any(map(_BYTES_NOT_DECODED.search, texts)):
        return Reject("invalid", "the text is in another encoding; give it with --encoding, such as cp1252")
    return None


def json_rows(file: TextIO) -> Iterator[RawRow]:
    for line, text in enumerate(file, 1):
        if line == 1 and text.lstrip().startswith("["):
            raise Stop(f"{file.name} holds a JSON array. Write one object on each line, with: jq -c '.[]'")
        try:
            if text.strip():
                yield line, _undecoded([text]) or decode(text.encode())
        except Reject as error:
            yield line, error


def parquet_rows(path: Path) -> Iterator[RawRow]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1_000)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield number, pydantic_core.to_jsonable_python(row, bytes_mode="utf8", inf_nan_mode="null")
    except (pyarrow.ArrowException, ValueError) as error:
        raise Stop(f"cannot read {path} as Parquet: {error}") from None
