"""Keeps every answer on disk, so that a job resumes, and no prompt is paid for twice."""

import hashlib
import sqlite3
from pathlib import Path

import orjson

from streamer.errors import Reject, Stop
from streamer.files.permissions import private_database
from streamer.llm.prompt import Prompt, wording_for
from streamer.records.decisions import Answer
from streamer.settings import Settings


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
    except (OSError, sqlite3.Error) as error:
        raise Stop(f"cannot keep answers in {path} ({error}). Choose another --cache.") from None
    return db


class AnswerCache:
    def __init__(self, db: sqlite3.Connection, settings: Settings) -> None:
        self._db = db
        self._identity = [settings.llm.backend, settings.llm.model_name, wording_for(settings).version]
        self._identity += [str(settings.llm.base_url)] if settings.llm.backend == "openai" else []
        self._limits = [settings.llm.max_tokens, settings.llm.answer_attempts]  # with others, a refusal may not recur

    def get(self, prompt: Prompt) -> Answer | Reject | None:
        row = self._db.execute("SELECT answer FROM answers_v1 WHERE prompt_hash = ?", [self._key(prompt)]).fetchone()
        if row:
            return Answer.model_validate_json(row[0])
        query = "SELECT reason, detail FROM refusals_v1 WHERE prompt_hash = ?"
        row = self._db.execute(query, [self._key(prompt, *self._limits)]).fetchone()
        return Reject(*row) if row else None

    def put(self, prompt: Prompt, outcome: Answer | Reject) -> None:
        if isinstance(outcome, Answer):
            self._db.execute("REPLACE INTO answers_v1 VALUES (?, ?)", [self._key(prompt), outcome.to_json()])
        elif is_final(outcome):
            row = self._key(prompt, *self._limits), outcome.reason, str(outcome)
            self._db.execute("REPLACE INTO refusals_v1 VALUES (?, ?, ?)", row)

    def _key(self, prompt: Prompt, *more: int) -> bytes:
        return hashlib.sha256(orjson.dumps([*self._identity, prompt.text, *more])).digest()


def is_final(error: Reject) -> bool:
    """A refusal would only be repeated, and billed. A server's failure is worth another try on the next run."""
    return error.reason != "no_answer"
