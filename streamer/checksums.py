"""Each row of a checkpoint ends in a checksum of its other columns, which is verified whenever the row is read."""

import sqlite3
import zlib
from collections.abc import Iterator
from typing import Any

from streamer.errors import Stop


class Corrupt(Stop):
    def __init__(self) -> None:
        super().__init__(
            "the checkpoint is corrupt. Nothing is lost: restart the worker, and it rebuilds it from Kafka."
        )


def is_corruption(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorname", None) in ("SQLITE_CORRUPT", "SQLITE_NOTADB")


def checksum(*values: object) -> int:
    """Of the values as text, and then of the last one, which may be a blob."""
    text, blob = "%s" * (len(values) - 1) % values[:-1], values[-1]
    return zlib.crc32(blob if isinstance(blob, bytes) else str(blob).encode(), zlib.crc32(text.encode()))


def verified(db: sqlite3.Connection, query: str, *parameters: object) -> Iterator[tuple[Any, ...]]:
    """The whole rows that a query gives, less their checksums."""
    try:
        for row in db.execute(query, parameters):
            if checksum(*(values := row[:-1])) != row[-1]:
                raise Corrupt
            yield values
    except sqlite3.DatabaseError as error:
        # The error for text that is not UTF-8 has no code, and quotes that text.
        if is_corruption(error) or str(error).startswith("Could not decode"):
            raise Corrupt from None
        raise
