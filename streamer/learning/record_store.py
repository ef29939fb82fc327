"""The last record of each key of the log, less its vectors, which the pool keeps. Any thread may read it."""

from collections.abc import Collection, Iterator

import orjson

from streamer.evidence.calibration import Outcome
from streamer.evidence.database import Database
from streamer.learning.quality import ScoredDecision
from streamer.learning.reward import judged
from streamer.learning.updates import Update, read_update

_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    slot INTEGER PRIMARY KEY, id TEXT UNIQUE, outcome TEXT, body BLOB,
    crc INTEGER CHECK (crc = checksum(slot, id, outcome, body)));
CREATE INDEX IF NOT EXISTS with_outcome ON records (slot) WHERE outcome IS NOT NULL;
CREATE INDEX IF NOT EXISTS sampled ON records (slot) WHERE outcome NOT LIKE '%"uncertain"]]';
CREATE TABLE IF NOT EXISTS waiting (id TEXT PRIMARY KEY, demonstration TEXT, pair_hash TEXT) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS waiting_for ON waiting (demonstration, pair_hash);
CREATE TABLE IF NOT EXISTS unreviewed_ties (id TEXT PRIMARY KEY) WITHOUT ROWID;
"""
# Labels that were requested as uncertain join the window, but push none of the others out of it.
_LATEST_JUDGED = """FROM records WHERE slot IN (
    SELECT * FROM (SELECT slot FROM records WHERE outcome IS NOT NULL ORDER BY slot DESC LIMIT ?1) UNION
    SELECT * FROM (SELECT slot FROM records WHERE outcome NOT LIKE '%"uncertain"]]' ORDER BY slot DESC LIMIT ?1)
) ORDER BY slot"""


class RecordStore:
    def __init__(self, db: Database, window: int) -> None:
        self._db = db
        self._window = window
        db.script(_SCHEMA)
        db.verified(f"SELECT * {_LATEST_JUDGED}", window)  # once, since a refit reads only one column of these rows

    def get(self, keys: Collection[str]) -> dict[str, Update]:
        query = "SELECT * FROM records WHERE id IN (SELECT value FROM json_each(?))"
        rows = self._db.verified(query, orjson.dumps(list(keys)).decode())
        return {key: read_update(body) for _, key, _, body in rows}

    def replace(self, key: str, slot: int, update: Update | None) -> Update | None:
        """Returns the record that was there."""
        former = self._db.verified("SELECT * FROM records WHERE id = ?", key)
        if former:
            self._db.execute("DELETE FROM waiting WHERE id = ?", key)
            self._db.execute("DELETE FROM unreviewed_ties WHERE id = ?", key)
        if update:
            self._put(slot, update)
        else:
            self._db.execute("DELETE FROM records WHERE id = ?", key)
        return read_update(former[0][-1]) if former else None

    def _put(self, slot: int, update: Update) -> None:
        key, found = update.event_id, judged(update)
        outcome = found and (found[0], found[1][:6])  # the review stays last, where the index looks for it
        body = update.model_copy(update={"vectors": None}).to_json()
        self._db.put("records", slot, key, outcome and orjson.dumps(outcome, default=tuple).decode(), body)
        if update.needs_review:
            self._db.execute("INSERT INTO unreviewed_ties VALUES (?)", key)
        if awaited := update.trial and update.trial.awaited:
            missing = awaited.demonstrations[awaited.missing]
            source = self.get([missing.id]).get(missing.id)
            has_come = source and any(pair.hash == missing.pair_hash for pair in source.known_pairs)
            self._db.execute(
                "INSERT INTO waiting VALUES (?, ?, ?)", key, None if has_come else missing.id, missing.pair_hash
            )
        for pair in update.known_pairs:
            release = "UPDATE waiting SET demonstration = NULL WHERE demonstration = ? AND pair_hash = ?"
            self._db.execute(release, key, pair.hash)

    def no_longer_waiting(self, limit: int) -> list[str]:
        """Keys whose decision waited for a demonstration that has since come."""
        return [key for (key,) in self._db.execute("SELECT id FROM waiting WHERE demonstration IS NULL LIMIT ?", limit)]

    def unreviewed_ties(self, limit: int) -> list[Update]:
        return list(
            self.get([key for (key,) in self._db.execute("SELECT id FROM unreviewed_ties LIMIT ?", limit)]).values()
        )

    def outcomes(self) -> list[tuple[Outcome, ScoredDecision]]:
        """Of the latest labelled decisions, oldest first."""
        rows = (orjson.loads(row) for (row,) in self._db.execute(f"SELECT outcome {_LATEST_JUDGED}", self._window))
        return [(Outcome(*outcome), ScoredDecision(*scored, *outcome[4:])) for outcome, scored in rows]

    def containing(self, text: str) -> Iterator[list[Update]]:
        """In batches."""
        query, slot = "SELECT * FROM records WHERE slot > ? AND instr(body, ?) ORDER BY slot LIMIT 1000", -1
        while rows := self._db.verified(query, slot, text.encode()):
            slot = rows[-1][0]
            yield [read_update(body) for *_, body in rows]

    def read_differently_in_format_1(self) -> list[str]:
        """Keys whose date is ahead of their record, or whose text may hold markup."""
        version = "json_extract(CAST(body AS TEXT), '$.judgment.version[{}]')".format
        query = f"SELECT id FROM records WHERE {version(0)} > 1000 * {version(1)} OR CAST(body AS TEXT) GLOB '*[<&]*'"
        return [key for (key,) in self._db.execute(query)]
