"""A replica on disk: one SQLite file, in which a commit is a checkpoint.

Invariants:
- The records, the pool, the sums and the offset are committed together, so the file is always the replica at one
  offset, and a checkpoint costs what has changed rather than what is there.
- Every row that the model rests on carries a checksum. A file that fails them, or belongs to another log, is discarded
  whole: the log holds everything that it did. Only a small file is read through at the start; in any, no such row is
  used unverified.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import structlog
from pydantic import BaseModel

from streamer.checksums import Corrupt, checksum, verified

log = structlog.get_logger()

FORMAT_VERSION = 2
FILE_NAME = "checkpoint.sqlite"
_READ_THROUGH_BYTES = 128 << 20  # about a second's worth
_SCHEMA = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -32768; PRAGMA wal_autocheckpoint = 0;
CREATE TABLE IF NOT EXISTS header (body BLOB, crc INTEGER CHECK (crc = checksum(body)));
CREATE TABLE IF NOT EXISTS sums (body BLOB, crc INTEGER CHECK (crc = checksum(body)));
CREATE TABLE IF NOT EXISTS records (
    slot INTEGER PRIMARY KEY, id TEXT UNIQUE, outcome TEXT, body BLOB,
    crc INTEGER CHECK (crc = checksum(slot, id, outcome, body)));
CREATE INDEX IF NOT EXISTS with_outcome ON records (slot) WHERE outcome IS NOT NULL;
CREATE TABLE IF NOT EXISTS waiting (id TEXT PRIMARY KEY, demonstration TEXT, pair_hash TEXT) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS waiting_for ON waiting (demonstration, pair_hash);
"""


class Header(BaseModel):
    format_version: int = FORMAT_VERSION
    topic_id: str
    generation: str
    voice: str | None = None  # whose rewards the second of the sums holds; format 1 has only the first
    offset: int = 0
    tallies: dict[str, int] = {}
    written_at: float = 0


def _connect(path: Path | None) -> sqlite3.Connection:
    db = sqlite3.connect(path or ":memory:", check_same_thread=False)
    db.create_function("checksum", -1, checksum, deterministic=True)
    return db


def discard(folder: Path, reason: str) -> None:
    log.warning("discarding the checkpoint, to rebuild it from the log", reason=reason)
    _empty(folder)


def _empty(folder: Path) -> None:
    for file in folder.iterdir():
        file.unlink()


class Checkpoint:
    def __init__(self, folder: Path | None, fresh: Header) -> None:
        """With no folder, the replica lives in memory."""
        path = None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / FILE_NAME
            if path.exists() and (problem := _problem(path, fresh)):
                discard(folder, problem)
            elif not path.exists():
                _empty(folder)
        self._path, self.db = path, _connect(path)
        self.db.executescript(_SCHEMA)
        row = self.db.execute("SELECT body FROM header").fetchone()
        header = Header.model_validate_json(row[0]) if row else fresh
        self.header = header.model_copy(update={"format_version": FORMAT_VERSION})

    def sums(self) -> bytes | None:
        return next((body for (body,) in self.db.execute("SELECT body FROM sums")), None)

    def commit(self, header: Header, sums: bytes | None) -> None:
        """The sums run to megabytes, so they are given only if they have changed."""
        for table, body in (("header", header.model_dump_json()), ("sums", sums)):
            if body:
                self.db.execute(f"DELETE FROM {table}")
                self.db.execute(f"INSERT INTO {table} VALUES (?1, checksum(?1))", [body])
        self.db.commit()
        self.header = header

    def settle(self) -> None:
        """Moves the commits from the write-ahead log to the file. This waits for the disk, and needs no lock."""
        with closing(_connect(self._path)) as db:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _problem(path: Path, wanted: Header) -> str | None:
    try:
        with closing(_connect(path)) as db:
            [(body,)] = verified(db, "SELECT * FROM header")
            header = Header.model_validate_json(body)
            if header.format_version > FORMAT_VERSION:
                return f"it has format {header.format_version}, and this release reads up to {FORMAT_VERSION}"
            if header.generation != wanted.generation:
                return "it was made with another embedder"
            if header.topic_id != wanted.topic_id:
                return "it belongs to another model-updates topic, or to one that was since recreated"
            [_] = verified(db, "SELECT * FROM sums")
            whole = db.execute("SELECT count(*) FROM records").fetchone() == (header.tallies.get("records", 0),)
            # quick_check also evaluates each row's checksum constraint.
            large = path.stat().st_size > _READ_THROUGH_BYTES
            if whole and (large or db.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)):
                return None
    except (sqlite3.DatabaseError, Corrupt, ValueError):
        pass
    return "it is truncated or corrupt"
