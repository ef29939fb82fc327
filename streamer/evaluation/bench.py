"""The worker's loop with the log in memory: decide, take the expert's label, learn."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple

from streamer.decider import Decider, Plan
from streamer.embedding.embedder import Embedder
from streamer.errors import Pause, Reject, Retry, Stop
from streamer.events import Answer, Decision, Event, ExpertLabel, Label
from streamer.labeling.backend import Backend
from streamer.labeling.caller import Caller
from streamer.labeling.prompt import Prompt
from streamer.learning.join import Joiner
from streamer.learning.replica import Entry, Replica
from streamer.learning.updates import Version, generation_of
from streamer.settings import Settings

_FAILURES_IN_A_ROW = 8


class Case(NamedTuple):
    event: Event
    truth: Label
    source: str | None = None


class Asker:
    def __init__(self, backend: Backend, settings: Settings, on_answer: Callable[[], None] = lambda: None) -> None:
        self._caller = Caller(backend, settings, self._give_up_on_outage)
        self._on_answer = on_answer
        self._failures = 0

    async def ask(self, prompts: Sequence[Prompt | None]) -> list[Answer | None]:
        async def one(prompt: Prompt | None) -> Answer | None:
            try:
                return await self._caller.ask(prompt) if prompt else None
            except Reject:
                return None
            finally:
                self._on_answer()

        return await asyncio.gather(*map(one, prompts))

    def _give_up_on_outage(self, outcome: Answer | Reject | Retry, seconds: float, price: float) -> None:
        """A worker waits an outage out; a person at a terminal would rather be told."""
        self._failures = self._failures + 1 if isinstance(outcome, Retry) else 0
        down = self._caller.throttle.outage and self._failures > _FAILURES_IN_A_ROW
        if isinstance(outcome, Retry) and (isinstance(outcome, Pause) or (down and not outcome.wait_seconds)):
            raise Stop(f"the LLM is unavailable ({outcome.reason}). Fix that and run again: answers so far are kept.")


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
            (ExpertLabel(**dict(event), label=truth, source=source), Version(next(self._clock), 0, 0, 0))
            for event, truth, source in cases
        ]
        for start in range(0, len(labels), 1_000):
            updates = self._joiner.merge(
                labels[start : start + 1_000], (), lambda ids: [d for d in decisions if d and d.event_id in ids]
            )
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
        plans = self.plan(cases)
        for plan, answer in zip(plans, await asker.ask([plan.prompt for plan in plans]), strict=True):
            plan.answer = plan.answer or answer
        now = datetime.now(UTC)
        return [self.decider.conclude(plan, now) if plan.answer or not plan.prompt else None for plan in plans]
