"""A replica on disk: one SQLite file, in which a commit is a checkpoint.

Invariants:
- The records, the pool, the sums and the offset are committed together, so the file is always the replica at one
  offset, and a checkpoint costs what has changed rather than what is there.
- Every row that the model rests on carries a checksum. A file that fails them, or belongs to another log, is discarded
  whole: the log holds everything that it did. Only a small file is read through at the start; in any, no such row is
  used unverified.
- A file of an earlier format is set aside, and its records are applied to a new one as if they came from the log.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import structlog
from pydantic import BaseModel

from streamer.evidence.database import Corrupt, Database
from streamer.files.permissions import private_database, private_folder
from streamer.learning.updates import Update, read_update

log = structlog.get_logger()

FORMAT_VERSION = 3
FILE_NAME = "checkpoint.sqlite"
_EARLIER_FILE_NAME = "earlier.sqlite"
_READ_THROUGH_BYTES = 128 << 20  # about a second's worth
_MIGRATED_AT_ONCE = 5_000
_SCHEMA = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -32768; PRAGMA wal_autocheckpoint = 0;
CREATE TABLE IF NOT EXISTS header (body BLOB, crc INTEGER CHECK (crc = checksum(body)));
CREATE TABLE IF NOT EXISTS sums (body BLOB, crc INTEGER CHECK (crc = checksum(body)));
"""


class Header(BaseModel):
    format_version: int = FORMAT_VERSION
    topic_id: str
    generation: str
    meaning: str = ""  # the key of the settings that its records were read under
    reference: str | None = None  # whose rewards the sums keep apart
    offset: int = 0
    tallies: dict[str, int] = {}
    written_at: float = 0


def discard(folder: Path, reason: str) -> None:
    log.warning("discarding the checkpoint, to rebuild it from the log", reason=reason)
    _empty(folder)


def _empty(folder: Path) -> None:
    for file in folder.iterdir():
        file.unlink()


class EarlierCheckpoint(NamedTuple):
    """A checkpoint of format 1 or 2, which has yet to be migrated."""

    path: Path
    offset: int

    def records(self) -> Iterator[list[tuple[int, Update]]]:
        """Yield its records with their offsets, in order and in batches. Only the pool's members have vectors."""
        with closing(Database(self.path)) as db:
            slot = -1
            query = "SELECT * FROM records WHERE slot > ? ORDER BY slot LIMIT ?"
            while rows := db.verified(query, slot, _MIGRATED_AT_ONCE):
                members = db.verified("SELECT * FROM pool WHERE slot > ? AND slot <= ?", slot, rows[-1][0])
                vectors = {member[0]: member[-1] for member in members}
                slot = rows[-1][0]
                yield [(at, read_update(body).model_copy(update={"vectors": vectors.get(at)})) for at, *_, body in rows]


class Checkpoint:
    def __init__(self, folder: Path | None, fresh: Header, earlier_meaning: str) -> None:
        """With no folder, the replica lives in memory. `earlier_meaning` is what earlier formats called `meaning`."""
        self.earlier = _prepare(folder, fresh, earlier_meaning) if folder else None
        self._path = folder and folder / FILE_NAME
        self.db = Database(self._path)
        self.db.script(_SCHEMA)
        rows = self.db.execute("SELECT body FROM header")
        self.header = Header.model_validate_json(rows[0][0]) if rows else fresh

    def sums(self) -> bytes | None:
        return next((body for (body,) in self.db.execute("SELECT body FROM sums")), None)

    def commit(self, header: Header, sums: bytes | None) -> None:
        """The sums run to megabytes, so they are given only if they have changed."""
        for table, body in (("header", header.model_dump_json()), ("sums", sums)):
            if body:
                self.db.execute(f"DELETE FROM {table}")
                self.db.put(table, body)
        self.db.commit()
        self.header = header
        # Moving the commit from the write-ahead log to the file waits for the disk, so readers' connection is not used.
        with closing(Database(self._path)) as db:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _prepare(folder: Path, fresh: Header, earlier_meaning: str) -> EarlierCheckpoint | None:
    """Leave a usable file in the folder, which may be a new one. Return any earlier one that was set aside."""
    private_folder(folder)
    path, aside = folder / FILE_NAME, folder / _EARLIER_FILE_NAME
    aside.unlink(missing_ok=True)  # after a migration that was interrupted, the log supplies the rest
    earlier = None
    if not path.exists():
        _empty(folder)
    elif not (header := _verified_header(path)):
        discard(folder, "it is truncated or corrupt")
    elif mismatch := _mismatch(header, fresh, earlier_meaning):
        discard(folder, mismatch)
    elif header.format_version < FORMAT_VERSION:
        log.info("migrating the checkpoint", format=header.format_version)
        with closing(Database(path)) as db:
            db.execute("PRAGMA journal_mode = DELETE")  # so that the one file holds all of it
        earlier = EarlierCheckpoint(path.rename(aside), header.offset)
    private_database(path)
    return earlier


def _verified_header(path: Path) -> Header | None:
    """Return None if the file is damaged. Of a later format, only the header is looked at."""
    try:
        with closing(Database(path)) as db:
            [(body,)] = db.verified("SELECT * FROM header")
            header = Header.model_validate_json(body)
            if header.format_version > FORMAT_VERSION:
                return header
            [_] = db.verified("SELECT * FROM sums")
            has_every_record = db.execute("SELECT count(*) FROM records") == [(header.tallies.get("records", 0),)]
            # quick_check also evaluates each row's checksum constraint.
            is_large = path.stat().st_size > _READ_THROUGH_BYTES
            if has_every_record and (is_large or db.execute("PRAGMA quick_check(1)") == [("ok",)]):
                return header
    except (sqlite3.DatabaseError, Corrupt, ValueError):
        pass
    return None


def _mismatch(header: Header, wanted: Header, earlier_meaning: str) -> str | None:
    if header.format_version > FORMAT_VERSION:
        return f"it has format {header.format_version}, and this release reads up to {FORMAT_VERSION}"
    if header.generation != wanted.generation:
        return "it was made with another embedder"
    if header.meaning != (wanted.meaning if header.format_version == FORMAT_VERSION else earlier_meaning):
        return "it was made with another [scale] or labels.resolve"
    if header.topic_id != wanted.topic_id:
        return "it belongs to another model-updates topic, or to one that was since recreated"
    return None
