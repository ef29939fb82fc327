"""Where each recent decision is in `labeled-events`, by `event_id`.

Invariants:
- It is a cache of that topic. Rows and the offsets that they reach are committed together, after Kafka's commit.
- A row is a hash and a position, and no more; the decision itself stays in Kafka.
- Rows are kept in one table per slice of stream time, so inserts touch one small tree and expiry drops a table.
"""

import hashlib
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import orjson
import structlog

from streamer.files.permissions import private_database

log = structlog.get_logger()

FORMAT_VERSION = 1
_SLICES_PER_WINDOW = 14


class Place(NamedTuple):
    partition: int
    offset: int


class LedgerRow(NamedTuple):
    event_id: str
    timestamp_ms: int
    place: Place


def _hash(event_id: str) -> int:
    return int.from_bytes(hashlib.blake2b(event_id.encode(), digest_size=8).digest(), signed=True)


def discard(path: Path, reason: str) -> None:
    log.warning("discarding the ledger and rebuilding it from labeled-events", reason=reason)
    for file in path.parent.glob(path.name + "*"):
        file.unlink()


class Ledger:
    def __init__(self, path: Path, identity: str, window: timedelta) -> None:
        """`identity` names the topics that the offsets refer to."""
        self._window_ms = window // timedelta(milliseconds=1)
        try:
            self._open(path, identity)
        except (sqlite3.DatabaseError, ValueError) as error:
            self.close()
            discard(path, str(error))
            self._open(path, identity)

    def _open(self, path: Path, identity: str) -> None:
        private_database(path)
        self._db = sqlite3.connect(path)
        self._db.executescript("""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
            PRAGMA cache_size = -65536; PRAGMA wal_autocheckpoint = 16384;
            CREATE TABLE IF NOT EXISTS header (format_version INTEGER, identity TEXT);
            CREATE TABLE IF NOT EXISTS offsets (part INTEGER PRIMARY KEY, next INTEGER, timestamp_ms INTEGER);
        """)
        header = self._db.execute("SELECT * FROM header").fetchone()
        if not header:
            self._db.execute("INSERT INTO header VALUES (?, ?)", [FORMAT_VERSION, identity])
            self._db.commit()
        elif header != (FORMAT_VERSION, identity):
            raise ValueError("it belongs to other topics, or to a later release")
        names = self._db.execute("SELECT name FROM sqlite_schema WHERE name GLOB 'until_*'")
        self._slices = {int(name.removeprefix("until_")) for (name,) in names}

    @property
    def offsets(self) -> dict[int, int]:
        return dict(self._db.execute("SELECT part, next FROM offsets"))

    def add(self, added: Iterable[LedgerRow]) -> None:
        """Visible to `find` at once, and durable at `commit`."""
        width = max(1, self._window_ms // _SLICES_PER_WINDOW)
        rows = defaultdict(list)
        latest = {}
        for event_id, timestamp_ms, place in added:
            rows[(max(0, timestamp_ms) // width + 1) * width].append((_hash(event_id), *place))
            latest[place.partition] = (place.partition, place.offset + 1, timestamp_ms)
        self._db.executemany("REPLACE INTO offsets VALUES (?, ?, ?)", latest.values())
        for until, batch in rows.items():
            if until not in self._slices:
                columns = "id INTEGER, part INTEGER, at INTEGER, PRIMARY KEY (id, part, at)"
                self._db.execute(f"CREATE TABLE until_{until} ({columns}) WITHOUT ROWID")
                self._slices.add(until)
            self._db.executemany(f"INSERT OR IGNORE INTO until_{until} VALUES (?, ?, ?)", sorted(batch))

    def find(self, event_ids: Collection[str]) -> list[Place]:
        """In topic order. Two ids may share a hash, so check what is found there."""
        hashes = orjson.dumps([_hash(event_id) for event_id in event_ids]).decode()
        query = "SELECT part, at FROM until_{} WHERE id IN (SELECT value FROM json_each(?))"
        return sorted(Place(*row) for until in self._slices for row in self._db.execute(query.format(until), [hashes]))

    def expire(self, now_ms: int) -> None:
        """Stream time is the newest decision's, but one worker's wild clock must not empty the ledger."""
        (newest,) = self._db.execute("SELECT coalesce(max(timestamp_ms), 0) FROM offsets").fetchone()
        for until in [until for until in self._slices if until < min(newest, now_ms) - self._window_ms]:
            self._db.execute(f"DROP TABLE until_{until}")
            self._slices.remove(until)

    def commit(self) -> None:
        self._db.commit()

    def close(self) -> None:
        self._db.close()
