"""Stores the log's outcomes. An outcome is a labelled decision or a rehearsal, together with the expert's label.

Invariants:
- What a query returns for one reference never depends on how many outcomes other references have. So rolling another
  model out and back loses nothing.
- Pairs are chosen for rehearsal, and read back, in the order of their hashes. That is a uniform sample however a file
  was sorted, and it is the same on every replica.
- One thread writes, and any thread may read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from streamer.evidence.calibration import Outcome
from streamer.evidence.database import Database
from streamer.learning.quality import ScoredDecision
from streamer.learning.reward import judged, outcome_of, valid_rehearsals
from streamer.learning.updates import Update

# `reference` is that of the decision or rehearsal. It is NULL where no LLM was involved, or where it was not logged.
_OUTCOME = "reference, answered, relevant, ask_chance, grade, served_grade, evidence, answer"
_OUTCOME_COLUMNS = """reference TEXT, answered INTEGER, relevant INTEGER, ask_chance REAL, grade TEXT,
    served_grade TEXT, evidence TEXT, answer TEXT"""
_SCORE = "probability, final_right, llm_right, locale, review"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS decided (
    slot INTEGER PRIMARY KEY, id TEXT UNIQUE, {_OUTCOME_COLUMNS},
    probability REAL, final_right INTEGER, llm_right INTEGER, locale TEXT, review TEXT,
    crc INTEGER CHECK (crc = checksum(slot, id, {_OUTCOME}, {_SCORE})));
CREATE INDEX IF NOT EXISTS decided_by_reference ON decided (reference, slot, review);
CREATE INDEX IF NOT EXISTS decided_fairly ON decided (slot) WHERE review IS NOT 'uncertain';
CREATE TABLE IF NOT EXISTS rehearsed (
    slot INTEGER, id TEXT, pair_hash TEXT, is_latest INTEGER, {_OUTCOME_COLUMNS},
    crc INTEGER CHECK (crc = checksum(slot, id, pair_hash, is_latest, {_OUTCOME})));
CREATE INDEX IF NOT EXISTS rehearsed_by_id ON rehearsed (id);
CREATE INDEX IF NOT EXISTS rehearsed_by_pair ON rehearsed (pair_hash, id);
CREATE INDEX IF NOT EXISTS rehearsed_by_reference ON rehearsed (reference, answered);
"""


def _latest_slots(condition: str) -> str:
    """Return SQL for the slots of the latest decisions that meet a condition. Its first parameter is the window.

    Decisions that were reviewed as uncertain are included, but push none of the others out of the window.
    """
    return " UNION ".join(
        f"SELECT * FROM (SELECT slot FROM decided WHERE {condition} AND {fair} ORDER BY slot DESC LIMIT ?1)"
        for fair in ("TRUE", "review IS NOT 'uncertain'")
    )


_LATEST_OF_ALL = _latest_slots("TRUE")
_LATEST_OF_ONE = f"{_latest_slots('reference = ?2')} UNION {_latest_slots('reference IS NULL')}"
# Pool pairs with neither a rehearsal nor an answered decision under reference ?1, or with neither at all if ?1 is NULL.
# A pair whose decision was reviewed as uncertain is left out too, since it is not a fair sample.
_UNREHEARSED = """
SELECT pair_hash FROM pool INDEXED BY pool_by_pair LEFT JOIN decided USING (slot)
WHERE NOT EXISTS (SELECT 1 FROM rehearsed r WHERE r.pair_hash = pool.pair_hash AND (?1 IS NULL OR r.reference = ?1))
GROUP BY pair_hash
HAVING NOT max(decided.id IS NOT NULL AND (?1 IS NULL OR (reference IS ?1 AND answered) OR review IS 'uncertain'))
ORDER BY pair_hash LIMIT ?2
"""
_UNREHEARSED_STUDENT_DECISIONS = f"""
SELECT id FROM decided WHERE slot IN ({_LATEST_OF_ONE}) AND ask_chance < 1 AND NOT answered
AND NOT EXISTS (SELECT 1 FROM rehearsed r WHERE r.id = decided.id AND r.reference = ?2) ORDER BY slot
"""


class Decided(NamedTuple):
    """A labelled decision."""

    reference: str | None
    outcome: Outcome
    scored: ScoredDecision


class OutcomeStore:
    def __init__(self, db: Database, window: int) -> None:
        self._db = db
        self._window = window
        db.script(_SCHEMA)

    def replace(self, key: str, slot: int, update: Update | None) -> None:
        """Replace a key's outcomes with those of this record. With no record, remove them."""
        self._db.execute("DELETE FROM decided WHERE id = ?", key)
        self._db.execute("DELETE FROM rehearsed WHERE id = ?", key)
        if not update:
            return
        found = judged(update)
        if found and update.trial:
            outcome, scored = found
            llm_right = None if scored.llm_right is None else int(scored.llm_right)
            score = scored.probability + 0.0, int(scored.final_right), llm_right, scored.locale, scored.review
            self._db.put("decided", slot, key, *_columns(update.trial.reference, outcome), *score)
        rehearsals = valid_rehearsals(update)
        for rehearsal in rehearsals:
            is_latest = int(rehearsal is rehearsals[-1])
            columns = _columns(rehearsal.reference, outcome_of(update, rehearsal))
            self._db.put("rehearsed", slot, key, rehearsal.pair_hash, is_latest, *columns)

    def latest_decided(self, reference: str) -> tuple[list[Decided], list[Decided]]:
        """Return two lists of the latest labelled decisions, oldest first.

        The first covers every reference. The second has only this reference's decisions, and those that logged none.
        """
        of_all = self._decided(_LATEST_OF_ALL)
        if all(one.reference in (reference, None) for one in of_all):
            return of_all, of_all
        return of_all, self._decided(_LATEST_OF_ONE, reference)

    def _decided(self, slots: str, *reference: str) -> list[Decided]:
        query = f"SELECT * FROM decided WHERE slot IN ({slots}) ORDER BY slot"
        decided = []
        for _, _, *columns, probability, final_right, llm_right, locale, review in self._db.verified(
            query, self._window, *reference
        ):
            outcome = _outcome(columns)
            right = bool(final_right), None if llm_right is None else bool(llm_right)
            grades = outcome.grade, outcome.served_grade
            scored = ScoredDecision(outcome.relevant, probability, *right, locale, review, outcome.ask_chance, *grades)
            decided.append(Decided(columns[0], outcome, scored))
        return decided

    def rehearsed(self, reference: str | None, limit: int) -> list[Outcome]:
        """Return the rehearsals that the LLM answered under this reference.

        If `reference` is None, return each record's latest rehearsal, whether or not the LLM was asked.
        """
        condition = "reference = ?1 AND answered" if reference else "?1 IS NULL AND is_latest"
        return self._rehearsed(f"{condition} ORDER BY pair_hash, id", reference, limit)

    def rehearsed_for_student(self, reference: str, limit: int) -> list[Outcome]:
        """Return the latest answered rehearsals of pairs that a student had decided."""
        return self._rehearsed("reference = ?1 AND answered AND ask_chance < 1 ORDER BY slot DESC", reference, limit)

    def _rehearsed(self, selection: str, reference: str | None, limit: int) -> list[Outcome]:
        rows = self._db.verified(f"SELECT * FROM rehearsed WHERE {selection} LIMIT ?2", reference, max(0, limit))
        return [_outcome(columns) for _, _, _, _, *columns in rows]

    def count_rehearsed(self, reference: str | None) -> tuple[int, int]:
        """Return how many pairs were rehearsed under this reference, and how many of them the LLM answered.

        If `reference` is None, count each record's latest rehearsal.
        """
        condition = "reference = ?1" if reference else "?1 IS NULL AND is_latest"
        [(asked, answered)] = self._db.execute(
            f"SELECT count(*), total(answered) FROM rehearsed WHERE {condition}", reference
        )
        return asked, int(answered)

    def unrehearsed(self, reference: str | None, limit: int) -> list[str]:
        """Return the hashes of pool pairs that have no outcome under this reference, or none at all if it is None."""
        return [pair_hash for (pair_hash,) in self._db.execute(_UNREHEARSED, reference, max(0, limit))]

    def unrehearsed_student_decisions(self, reference: str) -> list[str]:
        """Return the ids of recent labelled decisions that a student made, and that have not been rehearsed."""
        return [key for (key,) in self._db.execute(_UNREHEARSED_STUDENT_DECISIONS, self._window, reference)]


def _columns(reference: str | None, outcome: Outcome) -> tuple[Any, ...]:
    """Return an outcome's columns, in the types that SQLite gives back.

    A row's checksum is taken over the text of its values, so `True` must be written as 1, and a real 1 as 1.0.
    """
    return (
        reference,
        int(outcome.reference is not None),
        int(outcome.relevant),
        outcome.ask_chance + 0.0,
        outcome.grade,
        outcome.served_grade,
        orjson.dumps(outcome.evidence).decode(),
        orjson.dumps(outcome.answer).decode(),
    )


def _outcome(columns: Sequence[Any]) -> Outcome:
    reference, answered, relevant, ask_chance, grade, served_grade, evidence, answer = columns
    answered_under = reference if answered else None
    return Outcome(
        bool(relevant), orjson.loads(evidence), answered_under, orjson.loads(answer), ask_chance, grade, served_grade
    )
