"""Finds the files that hold a table, and reads them as bytes or text, within the limits on size."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, cast
from urllib.parse import unquote

import webencodings

from streamer.errors import Stop

Format = Literal["delimited", "json", "parquet", "workbook"]
FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "delimited"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
}

MAX_ROW_BYTES = 16 << 20
MAX_COLUMNS = 16_384
_MAX_PACKING = 200  # Reports unpack to about 10 times their size.
_ALWAYS_UNPACKED_BYTES = 512 << 20
_CHUNK_BYTES = 2 << 20
_SIGNATURES = {
    b"\xd0\xcf\x11\xe0": "a workbook. Rename it to end in .xls",
    b"PK\x03\x04": "a workbook or a zip archive. Rename it to end in .xlsx, or unzip it",
    b"PAR1\x15": "Parquet. Rename it to end in .parquet",
    b"\x1f\x8b": "gzipped. Add .gz to its name",
}


class Part(NamedTuple):
    """One file. A table is one part, or a folder of them, as Spark and warehouses write."""

    path: Path
    format: Format
    partition: dict[str, str]  # the cells that folders such as `market=DE` hold for all its rows

    @property
    def is_gzipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    def open(self) -> BinaryIO:
        return cast(BinaryIO, gzip.open(self.path)) if self.is_gzipped else self.path.open("rb")

    def byte_chunks(self) -> Iterator[bytes]:
        with self.open() as file:
            yield from iter(partial(file.read, _CHUNK_BYTES), b"")

    def text_chunks(self, encoding: str) -> Iterator[str]:
        """A byte-order mark decides the encoding, if there is one. Bytes that do not decode become lone surrogates."""
        given = webencodings.Encoding(encoding, codecs.lookup(encoding))
        chunks: Iterator[str] = webencodings.iter_decode(self.byte_chunks(), given, "surrogateescape")[0]
        return chunks

    def line_chunks(self, encoding: str) -> Iterator[str]:
        """Yield the text in chunks of whole lines."""
        rest = ""
        for chunk in self.text_chunks(encoding):
            text = rest + chunk
            end = text.rfind("\n") + 1 or text.rfind("\r", 0, -1) + 1
            rest = text[end:]
            self.check_row_size(len(rest))
            if end:
                yield text[:end]
        if rest:
            yield rest

    def check(self) -> None:
        """Raise Stop if the file is not what its name says, or unpacks to too much."""
        if self.is_gzipped:
            unpacked = 0
            for chunk in self.byte_chunks():
                unpacked += len(chunk)
                self.check_unpacked_size(unpacked)
        if self.format in ("delimited", "json"):
            with self.open() as file:
                start = file.read(8)
            for signature, advice in _SIGNATURES.items():
                if start.startswith(signature):
                    raise Stop(f"{self.path} is not text: it is {advice}.")

    def check_unpacked_size(self, size: int) -> None:
        if size > max(_ALWAYS_UNPACKED_BYTES, _MAX_PACKING * self.path.stat().st_size):
            raise Stop(
                f"{self.path} unpacks to over {_ALWAYS_UNPACKED_BYTES >> 20} MiB and {_MAX_PACKING} times its size, "
                "which is the limit. If it is sound, save it as plain CSV."
            )

    def check_row_size(self, size: int) -> None:
        if size > MAX_ROW_BYTES:
            limit = f"over {MAX_ROW_BYTES >> 20} MiB, the limit"
            raise Stop(f"{self.path} has a row of {limit}. Shorten it, or give each record a line of its own.")

    def check_width(self, columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise Stop(f"{self.path} has over {MAX_COLUMNS:,} columns, the limit. Remove those that you do not need.")


def parts_of(path: Path) -> list[Part]:
    """Return the file, or a folder's files in order. Those that start with `_` or `.` are a writer's own notes."""
    if not path.is_dir():
        return [Part(path, _format_of(path), {})]
    parts = []
    for file in sorted(path.rglob("*"), key=_numbers_in_order):
        names = file.relative_to(path).parts
        if file.is_file() and file.stat().st_size and not any(name.startswith(("_", ".")) for name in names):
            named = (unquote(name).partition("=") for name in names[:-1] if "=" in name)
            parts.append(Part(file, _format_of(file, path), {column: value for column, _, value in named}))
    if not parts:
        raise Stop(f"{path} is a folder with no table in it.")
    if others := [part for part in parts if part.format != parts[0].format]:
        raise Stop(f"{path} mixes formats, as in {parts[0].path.name} and {others[0].path.name}. Give it one only.")
    return parts


def lines_of(text: str) -> list[str]:
    """Unlike `str.splitlines`, this splits only at the line ends that CSV and JSON know."""
    return io.StringIO(text, newline="").readlines()


def _format_of(file: Path, folder: Path | None = None) -> Format:
    """A part with no suffix has its folder's."""
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix or (folder.suffix.lower() if folder else "")
    if suffix not in FORMATS:
        raise Stop(f"{file}: the name must end in .csv, .tsv, .xlsx, .xls, .ods, .json, .jsonl or .parquet.")
    return FORMATS[suffix]


def _numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))
