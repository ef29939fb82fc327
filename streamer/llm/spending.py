"""Keeps the day's spend on disk, so that a restart does not renew the budget."""

import time
from pathlib import Path

import structlog
from pydantic import BaseModel

from streamer.llm.budget import Budget

log = structlog.get_logger()


class _Saved(BaseModel):
    format_version: int = 1
    day: int = 0
    spent: float = 0


class Spending:
    def __init__(self, budget: Budget, path: Path) -> None:
        self._budget, self._path, self._saved = budget, path, _Saved()
        try:
            self._saved = _Saved.model_validate_json(path.read_bytes()) if path.exists() else self._saved
        except ValueError:
            log.warning("the record of today's spend is corrupt; counting from zero", path=str(path))
        budget.resume(self._saved.day, self._saved.spent)

    def save(self) -> None:
        current = _Saved(day=self._budget.day, spent=self._budget.spent(time.time()))
        if current.spent == self._saved.spent:
            return
        try:
            partial = self._path.with_suffix(".partial")
            partial.write_text(current.model_dump_json())
            partial.replace(self._path)
            self._saved = current
        except OSError as error:
            log.warning("cannot record today's spend", cause=error.strerror)
