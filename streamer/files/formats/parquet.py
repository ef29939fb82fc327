"""Reads and writes Parquet."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from more_itertools import constrained_batches

from streamer.errors import Stop
from streamer.files.columns import Columns, LongInteger, cell_text
from streamer.files.layout import Layout
from streamer.files.parts import MAX_ROW_BYTES, Part
from streamer.files.rows import Batch, RawRow, RowBatch, distinct_names

# A few bytes can stand for a long text in every row, so batches are short, and their size is checked as they come.
_ROWS_READ_AT_ONCE = 128
_ROWS_WRITTEN_AT_ONCE = 5_000
_BYTES_IN_A_CELL = 8  # at the least, once it is unpacked
_TYPES = {bool: "bool", int: "int64", LongInteger: "int64", float: "double", date: "date32", datetime: "timestamp[us]"}
_FAULTS = (pyarrow.ArrowException, ValueError, OverflowError)


class ParquetReader:
    def __init__(self, part: Part, layout: Layout) -> None:
        self._part = part
        try:
            with part.open() as file:
                metadata = pyarrow.parquet.read_metadata(file)
                self.schema = _open(file).schema_arrow
            part.check_width(metadata.num_columns)
            stated = sum(metadata.row_group(number).total_byte_size for number in range(metadata.num_row_groups))
            part.check_row_size(stated // max(1, metadata.num_rows))
            part.check_unpacked_size(max(stated, metadata.num_rows * metadata.num_columns * _BYTES_IN_A_CELL))
            unpacked = 0
            for batch in self._arrow_batches():
                unpacked += batch.nbytes
                part.check_unpacked_size(unpacked)
        except _FAULTS as error:
            raise self._unreadable(error) from None

    def batches(self) -> Iterator[Batch]:
        names = distinct_names(self.schema.names)
        yield RowBatch(names, [])
        numbers = count(1)
        try:
            for batch in self._arrow_batches():
                rows = zip(zip(*map(_python_values, batch.columns), strict=True), numbers, strict=False)
                yield RowBatch.of(names, (RawRow(number, dict(zip(names, row, strict=True))) for row, number in rows))
        except _FAULTS as error:
            raise self._unreadable(error) from None

    def _arrow_batches(self) -> Iterator[Any]:
        with self._part.open() as file:
            for batch in _open(file).iter_batches(_ROWS_READ_AT_ONCE, use_threads=False):
                if batch.nbytes <= MAX_ROW_BYTES:
                    yield batch
                    continue
                for row in (batch.slice(place, 1) for place in range(len(batch))):
                    self._part.check_row_size(row.nbytes)
                    yield row

    def _unreadable(self, error: Exception) -> Stop:
        return Stop(f"cannot read {self._part.path} as Parquet: {str(error)[:200]}")


def _open(file: Any) -> Any:
    """With a buffer, a row group is read a page at a time. Spark's oldest timestamps overflow as nanoseconds."""
    return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="us")


def _python_values(array: Any) -> list[Any]:
    """Python's times hold microseconds. One that is finer than that is given as text, so that no digit is lost."""
    try:
        converted = array.cast(_without_nanoseconds(array.type, as_text=False))
    except pyarrow.ArrowInvalid:
        converted = array.cast(_without_nanoseconds(array.type, as_text=True))
    values: list[Any] = converted.to_pylist()
    return values


def _without_nanoseconds(kind: Any, *, as_text: bool) -> Any:
    def inner(field: Any) -> Any:
        return field.with_type(_without_nanoseconds(field.type, as_text=as_text))

    if pyarrow.types.is_struct(kind):
        return pyarrow.struct(map(inner, kind))
    if pyarrow.types.is_map(kind):
        return pyarrow.map_(inner(kind.key_field), inner(kind.item_field))
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(inner(kind.value_field))
    if pyarrow.types.is_large_list(kind):
        return pyarrow.large_list(inner(kind.value_field))
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pyarrow.types.is_timestamp(kind):
        return pyarrow.string() if as_text else pyarrow.timestamp("us", kind.tz)
    return pyarrow.int64()  # a time of day or a duration, as its count of nanoseconds


def write_parquet(path: Path, columns: Columns, rows: Iterable[Sequence[Any]]) -> None:
    """A column keeps the type that it had in a Parquet file. Otherwise, one of mixed or nested values becomes text."""
    types = [columns.arrow_types.get(name) or _type_of(kinds) for name, kinds in columns.kinds.items()]
    schema = pyarrow.schema(zip(columns.unique_headings, types, strict=True))
    batches = constrained_batches(rows, MAX_ROW_BYTES, _ROWS_WRITTEN_AT_ONCE, get_len=_text_size, strict=False)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in batches:
            arrays = [_array(values, kind) for values, kind in zip(zip(*batch, strict=True), types, strict=True)]
            writer.write_batch(pyarrow.record_batch(arrays, schema))


def _text_size(row: Sequence[Any]) -> int:
    return sum(len(value) for value in row if isinstance(value, str))


def _array(values: Sequence[Any], kind: Any) -> Any:
    if kind == pyarrow.string():
        return pyarrow.array([value if value is None else cell_text(value) for value in values], kind)
    try:
        return pyarrow.array(values, kind)
    except pyarrow.ArrowTypeError:  # Some timestamps were read as text.
        return pyarrow.array([_as_text(one, kind) for one in values], _without_nanoseconds(kind, as_text=True)).cast(
            kind
        )


def _as_text(value: Any, kind: Any) -> Any:
    """Return a value with text in place of each timestamp whose type has nanoseconds."""
    if isinstance(value, datetime):
        return value.isoformat() if kind.unit == "ns" else value
    if isinstance(value, dict):
        return {field.name: _as_text(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return [(_as_text(key, kind.key_type), _as_text(item, kind.item_type)) for key, item in value]
    return [_as_text(item, kind.value_type) for item in value] if isinstance(value, list) else value


def _type_of(kinds: set[type]) -> Any:
    """A long integer among floats makes the column text, since a float would round it."""
    common = {frozenset({int, float}): float, frozenset({int, LongInteger}): int}.get(frozenset(kinds), str)
    kind = next(iter(kinds)) if len(kinds) == 1 else common
    return pyarrow.type_for_alias(_TYPES.get(kind, "string"))


def common_types(readers: Iterable[ParquetReader]) -> dict[str, Any]:
    """Return the type of each column on which all these parts agree."""
    schemas = [dict(zip(distinct_names(one.schema.names), one.schema.types, strict=True)) for one in readers]
    return {name: kind for name, kind in schemas[0].items() if all(other.get(name) == kind for other in schemas)}
