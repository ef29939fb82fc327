"""Keeps every answer on disk, so that a job resumes, and no prompt is paid for twice."""

import hashlib
import shlex
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import orjson

from streamer.errors import Reject, Stop
from streamer.files.permissions import private_database
from streamer.llm.prompt import Prompt
from streamer.records.decisions import Answer

_ANSWERS_LOOKED_AT = 5_000


def open_store(path: Path | None) -> sqlite3.Connection:
    """Each statement commits. With no path, it lives in memory."""
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            private_database(path)
        db = sqlite3.connect(path or ":memory:", timeout=60, isolation_level=None, check_same_thread=False)
        db.executescript("""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = FILE;
            CREATE TABLE IF NOT EXISTS answers_v1 (prompt_hash BLOB PRIMARY KEY, answer BLOB);
            CREATE TABLE IF NOT EXISTS refusals_v1 (prompt_hash BLOB PRIMARY KEY, reason TEXT, detail TEXT);
        """)
    except OSError as error:
        raise Stop(f"cannot keep answers in {path} ({error.strerror}). Choose another --cache.") from None
    except sqlite3.Error as error:
        raise store_fault(path, error) from None
    return db


def store_fault(path: Path | None, error: sqlite3.Error) -> Stop:
    """Return the cause of a failure of the file that keeps the answers, and its fix."""
    code = getattr(error, "sqlite_errorname", "")
    advice = "Choose another --cache"
    if code.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        advice = "Free some space there and in the temporary folder, and run this again: the answers so far are kept"
    elif code.startswith("SQLITE_CORRUPT"):
        advice = (
            f"It is damaged. Run `sqlite3 {shlex.quote(str(path))} .recover | sqlite3 saved.sqlite`, "
            "and give that as --cache. Or delete it, and pay for its answers again"
        )
    return Stop(f"cannot keep answers in {path or 'memory'} ({error}). {advice}.")


def reply_tokens(db: sqlite3.Connection, prompt_key: str) -> float | None:
    """Return the mean length of the latest cached replies of this model to this wording, or None if there are none."""
    rows = db.execute("SELECT answer FROM answers_v1 ORDER BY rowid DESC LIMIT ?", [_ANSWERS_LOOKED_AT])
    answers = filter(None, (_answer_in(stored) for (stored,) in rows))
    lengths = [answer.completion_tokens for answer in answers if answer.prompt_key == prompt_key]
    return fmean(lengths) if lengths else None


def _answer_in(stored: bytes) -> Answer | None:
    """Return None for an answer whose bytes are damaged, so that it is asked for again."""
    try:
        return Answer.model_validate_json(stored)
    except ValueError:
        return None


class CacheKeys(NamedTuple):
    """What is hashed with a prompt's text, to find its answer and to find its refusal."""

    answer: str
    refusal: str
    earlier: Sequence[str] | None  # what an earlier release hashed instead. With None, its rows are not adopted
    earlier_limits: Sequence[int]  # the limits on tokens and attempts, which it added for a refusal


class AnswerCache:
    def __init__(self, db: sqlite3.Connection, keys: CacheKeys) -> None:
        self._db = db
        self._keys = keys

    def get(self, prompt: Prompt) -> Answer | Reject | None:
        """Return what is kept for the prompt. One that an earlier release kept is adopted under today's keys."""
        keys = self._keys
        row = self._row("answers_v1", prompt, keys.answer, ())
        if row:
            return _answer_in(row[1])
        row = self._row("refusals_v1", prompt, keys.refusal, keys.earlier_limits)
        return Reject(*row[1:]) if row else None

    def put(self, prompt: Prompt, outcome: Answer | Reject) -> None:
        if isinstance(outcome, Answer):
            row = _hash(self._keys.answer, prompt.text), outcome.to_json()
            self._db.execute("REPLACE INTO answers_v1 VALUES (?, ?)", row)
        elif is_final(outcome):
            refusal = _hash(self._keys.refusal, prompt.text), outcome.reason, str(outcome)
            self._db.execute("REPLACE INTO refusals_v1 VALUES (?, ?, ?)", refusal)

    def _row(self, table: str, prompt: Prompt, key: str, earlier_limits: Sequence[int]) -> tuple[Any, ...] | None:
        query, own = f"SELECT * FROM {table} WHERE prompt_hash = ?", _hash(key, prompt.text)
        row: tuple[Any, ...] | None = self._db.execute(query, [own]).fetchone()
        if row or not self._keys.earlier:
            return row
        earlier = _hash(*self._keys.earlier, prompt.text, *earlier_limits)
        earlier_row: tuple[Any, ...] | None = self._db.execute(query, [earlier]).fetchone()
        if earlier_row:
            self._db.execute(f"UPDATE OR REPLACE {table} SET prompt_hash = ? WHERE prompt_hash = ?", [own, earlier])
        return earlier_row


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(orjson.dumps(parts)).digest()


def is_final(error: Reject) -> bool:
    """A refusal would only be repeated, and billed. A server's failure is worth another try on the next run."""
    return error.reason != "no_answer"
