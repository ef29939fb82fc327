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

from streamer.evidence.database import Corrupt, Database
from streamer.files.permissions import private_database, private_folder

log = structlog.get_logger()

FORMAT_VERSION = 2
FILE_NAME = "checkpoint.sqlite"
_READ_THROUGH_BYTES = 128 << 20  # about a second's worth
_SCHEMA = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -32768; PRAGMA wal_autocheckpoint = 0;
CREATE TABLE IF NOT EXISTS header (body BLOB, crc INTEGER CHECK (crc = checksum(body)));
CREATE TABLE IF NOT EXISTS sums (body BLOB, crc INTEGER CHECK (crc = checksum(body)));
"""


class Header(BaseModel):
    format_version: int = FORMAT_VERSION
    topic_id: str
    generation: str
    prompt_key: str | None = None  # whose rewards the second of the sums holds; format 1 has only the first
    meaning: str = ""  # of the settings that its records were read under
    counts_judges: bool = False  # format 1 did not
    offset: int = 0
    tallies: dict[str, int] = {}
    written_at: float = 0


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
            private_folder(folder)
            path = folder / FILE_NAME
            if path.exists() and (problem := _problem(path, fresh)):
                discard(folder, problem)
            elif not path.exists():
                _empty(folder)
            private_database(path)
        self._path, self.db = path, Database(path)
        self.db.script(_SCHEMA)
        rows = self.db.execute("SELECT body FROM header")
        header = Header.model_validate_json(rows[0][0]) if rows else fresh
        self.header = header.model_copy(update={"format_version": FORMAT_VERSION})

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


def _problem(path: Path, wanted: Header) -> str | None:
    try:
        with closing(Database(path)) as db:
            [(body,)] = db.verified("SELECT * FROM header")
            header = Header.model_validate_json(body)
            if header.format_version > FORMAT_VERSION:
                return f"it has format {header.format_version}, and this release reads up to {FORMAT_VERSION}"
            if header.generation != wanted.generation:
                return "it was made with another embedder"
            if header.meaning != wanted.meaning:
                return "it was made with another [scale] or labels.resolve"
            if header.topic_id != wanted.topic_id:
                return "it belongs to another model-updates topic, or to one that was since recreated"
            [_] = db.verified("SELECT * FROM sums")
            whole = db.execute("SELECT count(*) FROM records") == [(header.tallies.get("records", 0),)]
            # quick_check also evaluates each row's checksum constraint.
            large = path.stat().st_size > _READ_THROUGH_BYTES
            if whole and (large or db.execute("PRAGMA quick_check(1)") == [("ok",)]):
                return None
    except (sqlite3.DatabaseError, Corrupt, ValueError):
        pass
    return "it is truncated or corrupt"
