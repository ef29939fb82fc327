"""Keeps every answer on disk, so that an evaluation resumes, and no prompt is paid for twice."""

import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

import orjson

from streamer.llm.backend import Backend, warn_of_shutdown
from streamer.llm.prompt import Prompt, wording_for
from streamer.records.decisions import Answer
from streamer.settings import Settings


class CachedBackend:
    def __init__(self, path: Path, settings: Settings, connect: Callable[[], Backend]) -> None:
        """`connect` is called at the first miss: a finished evaluation needs no model and no key."""
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None)
        self._db.execute("CREATE TABLE IF NOT EXISTS answers_v1 (prompt_hash BLOB PRIMARY KEY, answer BLOB)")
        self._identity = [settings.llm.backend, settings.llm.model_name, wording_for(settings).version]
        self._identity += [str(settings.llm.base_url)] if settings.llm.backend == "openai" else []
        self._connect = connect
        self._backend: Backend | None = None

    async def ask(self, prompt: Prompt, *, insist: bool = False) -> Answer:
        key = hashlib.sha256(orjson.dumps([*self._identity, prompt.text])).digest()
        if row := self._db.execute("SELECT answer FROM answers_v1 WHERE prompt_hash = ?", [key]).fetchone():
            return Answer.model_validate_json(row[0])
        if not self._backend:
            self._backend = self._connect()
            await warn_of_shutdown(self._backend)
        answer = await self._backend.ask(prompt, insist=insist)
        self._db.execute("REPLACE INTO answers_v1 VALUES (?, ?)", [key, answer.to_json()])
        return answer

    async def shutdown_date(self) -> None:
        return None

    async def aclose(self) -> None:
        self._db.close()
        if self._backend:
            await self._backend.aclose()
