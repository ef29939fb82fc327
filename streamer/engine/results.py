"""A labelling job's pairs and their results, on disk, so that memory stays flat and an interrupted job resumes.

Invariants:
- Results are kept under a key of everything that decides them: the judged pairs and the settings.
- The list of a file's distinct pairs is temporary, and in the file's order.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from streamer.errors import Reject
from streamer.keys import Keys, earlier
from streamer.llm.cache import is_final
from streamer.records.decisions import DecidedBy, Decision
from streamer.records.events import ExpertLabel
from streamer.records.pairs import Label, Pair, digest
from streamer.settings import Settings

_SCHEMA = """
CREATE TABLE IF NOT EXISTS results_v2 (
    model TEXT, pair_hash TEXT, label TEXT, probability REAL, decided_by TEXT, error TEXT, grade TEXT, reason TEXT,
    is_final INTEGER, PRIMARY KEY (model, pair_hash)) WITHOUT ROWID;
CREATE TEMP TABLE pairs (number INTEGER PRIMARY KEY, hash TEXT UNIQUE, line INTEGER, query TEXT, ad TEXT);
"""
_JOINED = "FROM pairs LEFT JOIN results_v2 ON model = ? AND pair_hash = hash"


class Result(NamedTuple):
    """A pair's label, or the `error` that left it with none. `probability` is that of `relevant`."""

    label: Label | None = None
    probability: float | None = None
    decided_by: DecidedBy | None = None
    error: str | None = None
    grade: str | None = None  # with a [scale]
    reason: str | None = None  # the LLM's, with llm.reasons


def result_of(outcome: Decision | Reject) -> Result:
    if isinstance(outcome, Reject):
        return Result(error=f"{outcome.reason}: {outcome}")
    reason = outcome.llm.reason if outcome.llm else None
    return Result(outcome.label, round(outcome.probability, 6), outcome.decided_by, None, outcome.grade, reason)


def keeps_threshold(settings: Settings) -> bool:
    """Return whether results depend on the threshold in more than their labels.

    If they do not, it is applied as they are written, so that trying another costs nothing.
    """
    return settings.trains_student or bool(settings.scale)


def has_results(db: sqlite3.Connection) -> bool:
    has_table = db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'results_v2'").fetchone()
    return bool(has_table and db.execute("SELECT 1 FROM results_v2").fetchone())


class Results:
    def __init__(
        self, db: sqlite3.Connection, settings: Settings, generation: str, judged: Sequence[ExpertLabel]
    ) -> None:
        """Results that an earlier release kept for this job are adopted under today's key."""
        self._db = db
        # A student's labels depend on the pairs before them, so a job that has one always starts from its first pair.
        self._resumes = not settings.trains_student
        labels = [str((one.pair, one.label, one.grade, one.reason, one.source)) for one in judged]
        deciding = settings if keeps_threshold(settings) else settings.changed(calibration={"threshold": 0.5})
        self._model = digest(Keys(deciding, generation).results, *labels)
        db.executescript(_SCHEMA)
        identity = earlier.results_identity(settings, with_threshold=keeps_threshold(settings))
        # By default, that release let the latest of a pair's judges win.
        has_several_judges = len({one.pair.hash for one in judged if one.pair}) < len(judged)
        if identity and not (has_several_judges and settings.labels.resolve == "majority"):
            adopt = "UPDATE OR IGNORE results_v2 SET model = ? WHERE model = ?"
            db.execute(adopt, [self._model, digest(*identity, *labels)])

    def add_pairs(self, pairs: Iterable[tuple[int, Pair]]) -> None:
        """Each comes with its line."""
        with self._db:
            self._db.execute("BEGIN")
            rows = ((pair.hash, line, pair.query, pair.ad) for line, pair in pairs)
            self._db.executemany("INSERT OR IGNORE INTO pairs VALUES (NULL, ?, ?, ?, ?)", rows)

    def stretches(self, size: int) -> Iterator[list[tuple[Pair, bool]]]:
        """The pairs in fixed stretches, each with whether it still needs a result."""
        for after in count(0, size):
            query = f"SELECT query, ad, is_final IS NOT 1 {_JOINED} WHERE number > ? ORDER BY number LIMIT ?"
            if not (rows := self._db.execute(query, [self._model, after, size]).fetchall()):
                return
            yield [(Pair(query, ad), bool(needed) or not self._resumes) for query, ad, needed in rows]

    def put(self, pair_hash: str, outcome: Decision | Reject) -> None:
        row = self._model, pair_hash, *result_of(outcome), not isinstance(outcome, Reject) or is_final(outcome)
        self._db.execute("REPLACE INTO results_v2 VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def get(self, line: int, pair: Pair) -> Result | None:
        """A repeat of an earlier line's pair has reused its answer."""
        query = f"SELECT line, label, probability, decided_by, error, grade, reason {_JOINED} WHERE hash = ?"
        if not (row := self._db.execute(query, [self._model, pair.hash]).fetchone()):
            return None
        return Result(*row[1:]) if row[0] == line else as_repeat(Result(*row[1:]))


def as_repeat(result: Result) -> Result:
    return result._replace(decided_by="cache") if result.decided_by == "llm" else result
