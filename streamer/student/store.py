"""Keeps a labelling job's trained weights beside its answers, so that a rerun trains nothing and labels the same."""

import hashlib
import sqlite3
from collections.abc import Sequence

import orjson

from streamer.keys import Keys
from streamer.settings import Settings
from streamer.student.certificate import Certificate
from streamer.student.network import Architecture, Example, Network, OnStep

_SCHEMA = """
CREATE TABLE IF NOT EXISTS student_weights_v1 (examples_hash BLOB PRIMARY KEY, weights BLOB);
CREATE TABLE IF NOT EXISTS last_student_v1 (one INTEGER PRIMARY KEY, examples_hash BLOB, certificate BLOB);
"""


class StudentStore:
    """An architecture that stores the weights it trains, and gives them back for the same examples and settings."""

    def __init__(self, db: sqlite3.Connection, settings: Settings, architecture: Architecture) -> None:
        self._db = db
        self._architecture = architecture
        self._recipe = Keys(settings).weights
        self._latest: bytes | None = None
        db.executescript(_SCHEMA)

    def fetch(self) -> None:
        self._architecture.fetch()

    def load(self, weights: bytes) -> Network:
        return self._architecture.load(weights)

    def train(self, examples: Sequence[Example], on_step: OnStep) -> bytes:
        rows = [(one.pair.query, one.pair.ad, round(one.target, 4), one.weight, *one.grades) for one in examples]
        key = hashlib.sha256(orjson.dumps([self._recipe, rows])).digest()
        kept = self._db.execute("SELECT weights FROM student_weights_v1 WHERE examples_hash = ?", [key]).fetchone()
        weights: bytes = kept[0] if kept else self._architecture.train(examples, on_step)
        if not kept:
            self._db.execute("REPLACE INTO student_weights_v1 VALUES (?, ?)", [key, weights])
        self._latest = key
        return weights

    def note(self, certificate: Certificate) -> None:
        """Record the latest student and its certificate, for `export student`."""
        if self._latest and certificate.student:
            self._db.execute("REPLACE INTO last_student_v1 VALUES (1, ?, ?)", [self._latest, certificate.to_json()])


def last_student(db: sqlite3.Connection) -> tuple[bytes, Certificate] | None:
    """Return the weights and the certificate that were last noted."""
    db.executescript(_SCHEMA)
    query = "SELECT weights, certificate FROM last_student_v1 JOIN student_weights_v1 USING (examples_hash)"
    row = db.execute(query).fetchone()
    return (row[0], Certificate.model_validate_json(row[1])) if row else None
