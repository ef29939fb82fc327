"""The worker's loop with the log in memory: decide, take the expert's label, learn."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple, TypeVar

from streamer.decider import Decider, Plan
from streamer.embedding.embedder import Embedder
from streamer.errors import Reject, SetAside
from streamer.events import Answer, Decision, Event, ExpertLabel, Label
from streamer.labeling.backend import Backend
from streamer.labeling.caller import Caller
from streamer.labeling.prompt import Prompt
from streamer.learning.join import DecisionsInMemory, Joiner
from streamer.learning.replica import Entry, Replica
from streamer.learning.updates import Version, generation_of
from streamer.settings import Settings

_PATIENCE_SECONDS = 60  # a worker waits an outage out; a person at a terminal would rather be told

T = TypeVar("T")


class Case(NamedTuple):
    event: Event
    truth: Label
    source: str | None = None


class Asker:
    def __init__(self, backend: Backend, settings: Settings, on_answer: Callable[[], None] = lambda: None) -> None:
        self._caller = Caller(backend, settings, patience=_PATIENCE_SECONDS)
        self._on_answer = on_answer

    async def ask(self, prompts: Sequence[Prompt]) -> list[Answer | None]:
        return await asyncio.gather(*(self._or_none(self._caller.ask(prompt)) for prompt in prompts))

    async def answer(self, plans: Sequence[Plan], decider: Decider) -> list[Plan | None]:
        return await asyncio.gather(*(self._or_none(decider.ask(plan, self._caller)) for plan in plans))

    async def _or_none(self, asking: Awaitable[T]) -> T | None:
        try:
            return await asking
        except (Reject, SetAside):
            return None
        finally:
            self._on_answer()


class Bench:
    def __init__(self, settings: Settings, embedder: Embedder) -> None:
        self.settings = settings
        self.embedder = embedder
        self.replica = Replica(settings, embedder.dimension, generation_of(embedder.fingerprint))
        self.decider = Decider(settings, self.replica)
        self._joiner = Joiner(self.replica, embedder, timedelta.max)
        self._clock = count()

    def teach(self, cases: Sequence[Case], decisions: Sequence[Decision | None] = ()) -> None:
        labels = [
            (ExpertLabel(**dict(event), label=truth, source=source), Version(0, 0, 0, next(self._clock)))
            for event, truth, source in cases
        ]
        for start in range(0, len(labels), 1_000):
            updates, _ = self._joiner.merge(labels[start : start + 1_000], DecisionsInMemory(filter(None, decisions)))
            first = self.replica.offset
            self.replica.apply(Entry(first + n, u.event_id, u.to_json()) for n, u in enumerate(updates))
        self.replica.upkeep.rebuild_due()
        self.replica.refit()

    def plan(self, cases: Sequence[Case]) -> list[Plan]:
        events = [case.event for case in cases]
        vectors = self.embedder.embed([event.pair for event in events])
        return self.decider.plan(events, [event.event_id for event in events], vectors)

    async def decide(self, cases: Sequence[Case], asker: Asker) -> list[Decision | None]:
        """None stands for an event that would have gone to `dead-letters`."""
        plans, now = await asker.answer(self.plan(cases), self.decider), datetime.now(UTC)
        return [self.decider.conclude(plan, now) if plan else None for plan in plans]
