"""Writes a table in the format that its name's suffix stands for."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from streamer.errors import Stop
from streamer.files.columns import Columns, as_json, cell_text
from streamer.files.permissions import replacing

OWN_PREFIX = "streamer_"  # for a column of ours whose name the file has taken
_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".json", ".parquet")
_EXCEL_ROWS = 1_048_575
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_HARMLESS = re.compile(r"\s*([+-]?[\d.,]+([eE][+-]?\d+)?%?|-+)\s*")


def check_writable(path: Path, rows: int = 0) -> None:
    """So that a job is refused before it is paid for."""
    if path.suffix.lower() not in _SUFFIXES:
        raise Stop(f"{path}: the name must end in one of {', '.join(_SUFFIXES)}.")
    if path.suffix.lower() == ".xlsx" and rows > _EXCEL_ROWS:
        raise Stop(f"{path}: Excel holds {_EXCEL_ROWS:,} rows, and there are {rows:,}. Write .csv or .parquet.")


def write_table(path: Path, columns: Columns, rows: Iterable[Mapping[str, Any]]) -> None:
    """The file appears only once it is whole."""
    try:
        with replacing(path) as unfinished:
            _write(unfinished, path.suffix.lower(), columns, _within_limit(path, rows))
    except OSError as error:
        raise Stop(f"cannot write {path} ({error.strerror}). If a spreadsheet has it open, close that.") from None


def _write(path: Path, suffix: str, columns: Columns, rows: Iterable[Mapping[str, Any]]) -> None:
    in_order = ([row.get(name) for name in columns.kinds] for row in rows)
    if suffix == ".parquet":
        from streamer.files.parquet import write_parquet

        write_parquet(path, columns, in_order)
    elif suffix == ".xlsx":
        from streamer.files.excel import write_excel

        write_excel(path, columns, in_order)
    elif suffix in (".csv", ".tsv"):
        _write_delimited(path, columns, in_order, "," if suffix == ".csv" else "\t")
    else:
        _write_json(path, columns, rows, as_array=suffix == ".json")


def _within_limit(path: Path, rows: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    for number, row in enumerate(rows, 1):
        if number == _EXCEL_ROWS + 1:
            check_writable(path, number)
        yield row


def _write_delimited(path: Path, columns: Columns, rows: Iterable[Sequence[Any]], separator: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(map(_inert, row) for row in chain([columns.headings], rows))


def _inert(value: object) -> str:
    """An apostrophe makes a spreadsheet take as text what it would have run as a formula."""
    text = cell_text(value)
    return "'" + text if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def without_guard(text: str) -> str:
    """Takes off the apostrophe that `_inert` puts on."""
    return text[1:] if text.startswith("'") and _inert(text[1:]) == text else text


def _write_json(path: Path, columns: Columns, rows: Iterable[Mapping[str, Any]], *, as_array: bool) -> None:
    keys = dict(zip(columns.kinds, columns.unique_headings, strict=True))
    with path.open("wb") as file:
        file.write(b"[\n" * as_array)
        for number, row in enumerate(rows):
            fields = {keys[name]: cell_text(value) if isinstance(value, str) else value for name, value in row.items()}
            file.write((b",\n" if as_array else b"\n") * bool(number) + as_json(fields))
        file.write(b"\n]\n" if as_array else b"\n")
