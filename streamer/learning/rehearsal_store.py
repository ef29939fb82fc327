"""The rehearsals that stand, and the pool's pairs that have none. Any thread may read it.

Pairs are taken in the order of their hashes. That is a uniform sample however a file was sorted, and the same one on
every replica.
"""

import orjson

from streamer.evidence.calibration import Outcome
from streamer.evidence.database import Database
from streamer.learning.reward import outcome_of, valid_rehearsal
from streamer.learning.updates import Update

_SCHEMA = """
CREATE TABLE IF NOT EXISTS rehearsals (
    id TEXT PRIMARY KEY, pair_hash TEXT, prompt_key TEXT, answered INTEGER, outcome TEXT,
    crc INTEGER CHECK (crc = checksum(id, pair_hash, prompt_key, answered, outcome)));
CREATE INDEX IF NOT EXISTS rehearsals_by_pair ON rehearsals (pair_hash, id);
"""
# A record's `outcome` holds an Outcome and a ScoredDecision: '$[0][2]' is the prompt key, and '$[1][5]' the review.
_UNREHEARSED = """
SELECT pair_hash FROM pool INDEXED BY pool_by_pair CROSS JOIN records USING (slot)
WHERE NOT EXISTS (SELECT 1 FROM rehearsals r WHERE r.pair_hash = pool.pair_hash AND (?1 IS NULL OR r.prompt_key = ?1))
GROUP BY pair_hash
HAVING NOT max(outcome IS NOT NULL AND (
    ?1 IS NULL OR json_extract(outcome, '$[0][2]') IS ?1 OR json_extract(outcome, '$[1][5]') IS 'uncertain'))
ORDER BY pair_hash LIMIT ?2
"""
# An outcome's '$[4]' is its chance of being asked. Below 1, and with no prompt key, a student gave the label.
_SPARED = """
SELECT id FROM (SELECT slot, id, outcome FROM records WHERE outcome IS NOT NULL ORDER BY slot DESC LIMIT ?2) latest
WHERE json_extract(outcome, '$[0][4]') < 1 AND json_extract(outcome, '$[0][2]') IS NULL
AND NOT EXISTS (SELECT 1 FROM rehearsals r WHERE r.id = latest.id AND r.prompt_key = ?1) ORDER BY slot
"""


class RehearsalStore:
    def __init__(self, db: Database) -> None:
        self._db = db
        db.script(_SCHEMA)

    def replace(self, key: str, update: Update | None) -> None:
        if update and (one := valid_rehearsal(update)):
            outcome = orjson.dumps(tuple(outcome_of(update, one))).decode()
            self._db.put("rehearsals", key, one.pair_hash, one.prompt_key, int(one.llm is not None), outcome)
        else:
            self._db.execute("DELETE FROM rehearsals WHERE id = ?", key)

    def outcomes(self, prompt_key: str | None, limit: int) -> list[Outcome]:
        """Those that this LLM and prompt answered, or with no key, all."""
        query = (
            "SELECT * FROM rehearsals WHERE ?1 IS NULL OR prompt_key = ?1 AND answered ORDER BY pair_hash, id LIMIT ?2"
        )
        return [Outcome(*orjson.loads(row[-1])) for row in self._db.verified(query, prompt_key, max(0, limit))]

    def outcomes_of_spared(self, prompt_key: str, limit: int) -> list[Outcome]:
        """The latest that this LLM and prompt answered, of pairs that a student had decided."""
        query = (
            "SELECT rehearsals.* FROM rehearsals JOIN records USING (id) WHERE prompt_key = ? AND answered "
            "AND json_extract(rehearsals.outcome, '$[4]') < 1 ORDER BY slot DESC LIMIT ?"
        )
        return [Outcome(*orjson.loads(row[-1])) for row in self._db.verified(query, prompt_key, max(0, limit))]

    def spared(self, prompt_key: str, window: int) -> list[str]:
        """Ids of the latest labelled decisions that a student made, and that have no rehearsal."""
        return [key for (key,) in self._db.execute(_SPARED, prompt_key, window)]

    def count(self, prompt_key: str | None) -> tuple[int, int]:
        """Those asked of this LLM and prompt, or with no key all; and how many of them were answered."""
        query = "SELECT count(*), total(answered) FROM rehearsals WHERE ?1 IS NULL OR prompt_key = ?1"
        [(asked, answered)] = self._db.execute(query, prompt_key)
        return asked, int(answered)

    def unrehearsed(self, prompt_key: str | None, limit: int) -> list[str]:
        """Hashes of pairs that have no outcome of this LLM and prompt, or with no key, no outcome at all."""
        return [pair_hash for (pair_hash,) in self._db.execute(_UNREHEARSED, prompt_key, max(0, limit))]
