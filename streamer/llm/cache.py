"""Keeps every answer on disk, so that a job resumes, and no prompt is paid for twice."""

import hashlib
import sqlite3
from pathlib import Path

import orjson

from streamer.errors import Stop
from streamer.llm.prompt import Prompt, wording_for
from streamer.records.decisions import Answer
from streamer.settings import Settings


def open_store(path: Path | None) -> sqlite3.Connection:
    """Each statement commits. With no path, it lives in memory."""
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(path or ":memory:", timeout=60, isolation_level=None, check_same_thread=False)
        db.executescript("""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = FILE;
            CREATE TABLE IF NOT EXISTS answers_v1 (prompt_hash BLOB PRIMARY KEY, answer BLOB);
        """)
    except (OSError, sqlite3.Error) as error:
        raise Stop(f"cannot keep answers in {path} ({error}). Choose another --cache.") from None
    return db


class AnswerCache:
    def __init__(self, db: sqlite3.Connection, settings: Settings) -> None:
        self._db = db
        self._identity = [settings.llm.backend, settings.llm.model_name, wording_for(settings).version]
        self._identity += [str(settings.llm.base_url)] if settings.llm.backend == "openai" else []

    def get(self, prompt: Prompt) -> Answer | None:
        row = self._db.execute("SELECT answer FROM answers_v1 WHERE prompt_hash = ?", [self._key(prompt)]).fetchone()
        return Answer.model_validate_json(row[0]) if row else None

    def put(self, prompt: Prompt, answer: Answer) -> None:
        self._db.execute("REPLACE INTO answers_v1 VALUES (?, ?)", [self._key(prompt), answer.to_json()])

    def _key(self, prompt: Prompt) -> bytes:
        return hashlib.sha256(orjson.dumps([*self._identity, prompt.text])).digest()
