"""Reads and writes Parquet."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from more_itertools import batched

from streamer.errors import Stop
from streamer.files.columns import Columns, cell_text
from streamer.files.rows import RawRow

_BATCH = 5_000
_TYPES = {bool: "bool", int: "int64", float: "double", date: "date32", datetime: "timestamp[us]"}


def parquet_rows(path: Path) -> Iterator[RawRow]:
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1_000)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield RawRow(number, row)
    except (pyarrow.ArrowException, ValueError) as error:
        raise Stop(f"cannot read {path} as Parquet: {error}") from None


def write_parquet(path: Path, columns: Columns, rows: Iterable[Sequence[Any]]) -> None:
    """A column keeps the type that it had in a Parquet file. Otherwise, one of mixed or nested values becomes text."""
    known = {one.name: one.type for one in pyarrow.parquet.read_schema(columns.parquet)} if columns.parquet else {}
    types = [known.get(name) or _type_of(kinds) for name, kinds in columns.kinds.items()]
    schema = pyarrow.schema(zip(columns.unique_headings, types, strict=True))
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in batched(rows, _BATCH):
            arrays = [
                [value if value is None else cell_text(value) for value in values]
                if kind == pyarrow.string()
                else values
                for values, kind in zip(zip(*batch, strict=True), types, strict=True)
            ]
            writer.write_batch(pyarrow.record_batch(arrays, schema))


def _type_of(kinds: set[type]) -> Any:
    (kind,) = {float} if kinds == {int, float} else kinds if len(kinds) == 1 else {str}
    return pyarrow.type_for_alias(_TYPES.get(kind, "string"))
