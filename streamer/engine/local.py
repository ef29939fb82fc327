"""The whole engine in one process: it learns from judged pairs, and then labels others."""

import asyncio
import sqlite3
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from streamer.embedding.embedder import Embedder
from streamer.engine.answerers.answerer import Context, Students
from streamer.engine.local_student import LocalStudent
from streamer.engine.memory_log import MemoryLog
from streamer.engine.pipeline import Pipeline
from streamer.engine.request import Request
from streamer.errors import Reject
from streamer.llm.cache import open_store
from streamer.llm.caller import Caller
from streamer.records.decisions import Decision
from streamer.records.events import Ad, Event, ExpertLabel
from streamer.records.pairs import Pair
from streamer.settings import Settings
from streamer.student import network
from streamer.student.store import StudentStore

OnProgress = Callable[[str, int, int], None]  # the stage, how much of it is done, and its size


class LocalEngine:
    def __init__(
        self, settings: Settings, embedder: Embedder, caller: Caller, db: sqlite3.Connection | None = None
    ) -> None:
        """Trained students are kept in `db`."""
        self.log = MemoryLog(settings, embedder)
        self._settings, self._embedder, self._caller = settings, embedder, caller
        self.student = None
        if settings.trains_student:
            store = StudentStore(db or open_store(None), settings, network.make_architecture(settings))
            self.student = LocalStudent(settings, self.log.replica, embedder, store)
        # No label will come for these decisions, so there is nothing to explore for or compare.
        plain = settings.changed(bandit={"explore_share": 0}, control={"share": 0})
        self._pipeline = self._pipeline_for(plain, self.student.serving if self.student else None)

    def _pipeline_for(self, settings: Settings, students: Students | None = None) -> Pipeline:
        return Pipeline(Context(settings, self.log.replica, students), self._embedder, self._caller)

    async def decide(self, events: Sequence[Event]) -> list[Decision | Reject]:
        with self._labelling():
            return await self._pipeline.decide(events)

    async def run(self, batches: AsyncIterable[Sequence[Request]]) -> None:
        with self._labelling():
            await self._pipeline.run(batches)

    @contextmanager
    def _labelling(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.student:
                self.student.settle()

    async def learn(self, labels: Iterable[ExpertLabel], on_progress: OnProgress = lambda *_: None) -> None:
        """Labels are named by their pairs, so a later one for the same pair meets the earlier ones."""
        named = (one.model_copy(update={"event_id": f"judged-{one.pair.hash}"}) for one in labels if one.pair)
        await asyncio.to_thread(self.log.learn, named)
        due, done = len(self.log.rehearser.due()), count(1)
        on_progress("rehearsing", 0, due)
        await self.log.rehearse(
            self._pipeline_for(self._settings), lambda: on_progress("rehearsing", min(next(done), due), due)
        )


def event_for(pair: Pair) -> Event:
    return Event(event_id=f"pair-{pair.hash}", query=pair.query, ad=Ad(title=pair.ad))
