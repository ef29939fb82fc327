"""The whole engine in one process: it learns from judged pairs, and then labels others."""

import asyncio
from collections.abc import Callable, Iterable
from itertools import count

from streamer.embedding.embedder import Embedder
from streamer.engine.memory_log import MemoryLog
from streamer.engine.pipeline import Pipeline
from streamer.engine.planner import Planner
from streamer.llm.caller import Caller
from streamer.records.events import Ad, Event, ExpertLabel
from streamer.records.pairs import Pair
from streamer.settings import Settings

OnProgress = Callable[[str, int, int], None]  # the stage, how much of it is done, and its size


class LocalEngine:
    def __init__(self, settings: Settings, embedder: Embedder, caller: Caller) -> None:
        self.log = MemoryLog(settings, embedder)
        self._settings, self._embedder, self._caller = settings, embedder, caller
        # No label will come for these decisions, so there is nothing to explore for or compare.
        self.pipeline = self._pipeline_for(settings.changed(bandit={"explore_share": 0}, control={"share": 0}))

    def _pipeline_for(self, settings: Settings) -> Pipeline:
        return Pipeline(settings, self._embedder, Planner(settings, self.log.replica), self._caller)

    async def learn(self, labels: Iterable[ExpertLabel], on_progress: OnProgress = lambda *_: None) -> None:
        """Labels are named by their pairs, so a later one for the same pair replaces an earlier one."""
        named = (one.model_copy(update={"event_id": f"judged-{one.pair.hash}"}) for one in labels if one.pair)
        await asyncio.to_thread(self.log.learn, named)
        due, done = len(self.log.rehearser.due()), count(1)
        on_progress("rehearsing", 0, due)
        await self.log.rehearse(
            self._pipeline_for(self._settings), lambda: on_progress("rehearsing", min(next(done), due), due)
        )


def event_for(pair: Pair) -> Event:
    return Event(event_id=f"pair-{pair.hash}", query=pair.query, ad=Ad(title=pair.ad))
