"""Takes jobs through embedding, selection and the LLM, on an event loop of its own.

Invariants:
- Embedding runs ahead in large batches. Selection happens just before the call, so it uses the newest model.
- A dropped job is passed over at every stage, and its call is cancelled.
- `submit`, `cancel_dropped` and `drain` are for the labeler's thread; all else runs on the loop.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TypeVar

from threadpoolctl import threadpool_limits

from streamer.decider import Decider, Plan
from streamer.embedding.embedder import Embedder
from streamer.errors import AskAgain, Reject
from streamer.events import Answer, Decision, Event
from streamer.labeling.backend import Backend, warn_of_shutdown
from streamer.labeling.budget import LIMITS
from streamer.labeling.caller import NO_PROBABILITIES, Caller
from streamer.labeling.gate import Call
from streamer.settings import Settings
from streamer.vectors import Floats
from streamer.worker import metrics
from streamer.worker.intake import read_event
from streamer.worker.lanes import Job, Tombstone
from streamer.worker.role import Problem

_EMBED_BATCH = 128
_SELECT_BATCH = 8  # selection blocks the loop

T = TypeVar("T")


async def _take(queue: asyncio.Queue[T], most: int) -> list[T]:
    batch = [await queue.get()]
    return batch + [queue.get_nowait() for _ in range(min(most - 1, queue.qsize()))]


class Pipeline:
    def __init__(self, settings: Settings, embedder: Embedder, decider: Decider, backend: Backend) -> None:
        self._settings = settings
        self._embedder = embedder
        self._decider = decider
        self._backend = backend
        self._shutdown_warning: str | None = None
        self.caller = Caller(backend, settings, _observe_call)
        self._loop = asyncio.new_event_loop()
        self._read: asyncio.Queue[Job] = asyncio.Queue()
        self._embedded: asyncio.Queue[tuple[Job, Event, Floats]] = asyncio.Queue(_EMBED_BATCH)
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._asking: dict[str, asyncio.Task[None]] = {}  # by pair, for repeats to wait on
        # Half of these are calls in flight; the other half stand ready to take a slot the moment it frees.
        self._capacity = 2 * settings.llm.concurrency
        self._occupants: set[Job] = set()
        self._room_freed = asyncio.Event()
        self._draining = False
        caller, gate = self.caller, self.caller.gate
        metrics.llm_in_flight.set_function(lambda: gate.throttle.active)
        metrics.llm_limit.set_function(lambda: int(gate.throttle.limit))
        metrics.spent_today.set_function(lambda: gate.budget.spent(time.time()))
        metrics.set_aside.set_function(lambda: len(decider.set_aside))
        metrics.llm_probabilities.set_function(lambda: math.nan if (has := caller.has_probabilities) is None else has)
        metrics.mark(metrics.llm_paused, metrics.SERVER_FAILURES, lambda: (o := caller.breaker.outage) and o.reason)
        metrics.mark(metrics.budget_paused, LIMITS, lambda: gate.held_by)

    def run(self) -> None:
        threadpool_limits(1, user_api="openmp")  # for this thread: a search must not wait for a second core
        try:
            self._loop.run_until_complete(self._run())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def submit(self, jobs: list[Job]) -> None:
        self._loop.call_soon_threadsafe(lambda: list(map(self._read.put_nowait, jobs)))

    def cancel_dropped(self) -> None:
        self._loop.call_soon_threadsafe(lambda: [task.cancel() for job, task in self._tasks.items() if job.dropped])

    def drain(self) -> bool:
        """Start nothing new, and say whether any call that can finish is still out."""
        self._draining = True
        return bool(self._tasks) and not self.caller.paused

    def problems(self) -> Iterator[Problem]:
        if (outage := self.caller.breaker.outage) and outage.is_refusal:
            yield Problem("halted", f"halted: {outage}. The worker probes, and resumes once it is answered")
        elif outage:
            yield Problem("llm_outage", f"paused: {outage}. The worker probes, and resumes once it is answered")
        if self.caller.gate.held_by == "spend_per_day":
            yield Problem(
                "budget", "paused: budget.spend_per_day is spent, until midnight UTC. Or raise it, and restart"
            )

    def notices(self) -> Iterator[Problem]:
        if (limit := self.caller.gate.held_by) and limit != "spend_per_day":
            yield Problem("budget", f"slowed: calls wait for budget.{limit}. Raise it if the lag grows")
        if self.caller.has_probabilities is False:
            yield Problem("notice", NO_PROBABILITIES)
        if self._shutdown_warning:
            yield Problem("notice", self._shutdown_warning)
        if ids := sorted(self._decider.set_aside.values()):
            listed = f"the LLM fails on {len(ids):,} demonstrations, which are set aside: {', '.join(ids[:10])}"
            yield Problem("notice", f"{listed}. Withdraw them with `streamer retract --id`")

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as self._group:
            self._group.create_task(self._check_model())
            self._group.create_task(self._embed())
            self._group.create_task(self._select())

    async def _check_model(self) -> None:
        self._shutdown_warning = await warn_of_shutdown(self._backend)

    async def _embed(self) -> None:
        while True:
            events = {}
            for job in await _take(self._read, _EMBED_BATCH):
                try:
                    if job.record.value is None:
                        _finish(job, Tombstone())
                    elif not job.dropped and not self._draining:
                        events[job] = read_event(job.record, self._settings.input.fields)
                except Reject as error:
                    _finish(job, error)
            started = time.monotonic()
            vectors = await asyncio.to_thread(self._embedder.embed, [event.pair for event in events.values()])
            _observe("embed", started, len(events))
            for item in zip(events, events.values(), vectors, strict=True):
                await self._embedded.put(item)

    @property
    def _room(self) -> int:
        return self._capacity - len(self._occupants)

    async def _select(self) -> None:
        while True:
            while self._room < min(_SELECT_BATCH, self._settings.llm.concurrency / 2):
                self._room_freed.clear()
                await self._room_freed.wait()
            batch = await _take(self._embedded, min(_SELECT_BATCH, self._room))
            if (batch := [item for item in batch if not item[0].dropped]) and not self._draining:
                jobs, events, vectors = zip(*batch, strict=True)
                ids = [f"{job.record.topic}:{job.record.partition}:{job.record.offset}" for job in jobs]
                started = time.monotonic()
                plans = self._decider.plan(events, ids, vectors)
                _observe("select", started, len(plans))
                for job, plan in zip(jobs, plans, strict=True):
                    self._start(job, plan)
            await asyncio.sleep(0)

    def _start(self, job: Job, plan: Plan) -> None:
        if not plan.prompt:
            _finish(job, self._decider.conclude(plan, datetime.now(UTC)))
            return
        pair = plan.event.pair.hash
        first = self._asking.get(pair) if self._settings.skip.cache_seconds else None
        task = self._tasks[job] = self._group.create_task(self._ask(job, plan, first))
        if not first:
            self._asking[pair] = task
            self._occupants.add(job)

        def tidy(_: object) -> None:
            del self._tasks[job]
            if not first:
                self._asking.pop(pair, None)
                self._vacate(job)

        task.add_done_callback(tidy)

    def _vacate(self, job: Job) -> None:
        self._occupants.discard(job)
        self._room_freed.set()

    def _stand_aside(self, job: Job) -> None:
        """A prompt that keeps failing takes up no room, and its tries are no standstill: their number is bounded."""
        job.asked_at = None
        self._vacate(job)

    async def _ask(self, job: Job, plan: Plan, first: asyncio.Task[None] | None) -> None:
        started = time.monotonic()
        if first:
            await asyncio.wait([first])
            self._decider.reuse_answer(plan)
        job.asked_at = time.monotonic()
        try:
            if plan.prompt:
                plan = await self._decider.ask(plan, self.caller, lambda: self._stand_aside(job))
                _observe("llm", started, 1)
        except Reject as error:
            _finish(job, error)
        else:
            _finish(job, self._decider.conclude(plan, datetime.now(UTC)))


def _finish(job: Job, outcome: Decision | Reject | Tombstone) -> None:
    job.finished_at = time.monotonic()
    job.outcome = outcome


def _observe(stage: str, started: float, events: int) -> None:
    histogram, seconds = metrics.stage_seconds.labels(stage), time.monotonic() - started
    for _ in range(events):
        histogram.observe(seconds)


def _observe_call(call: Call) -> None:
    metrics.spend.inc(call.price)
    metrics.llm_calls.labels("ok" if isinstance(call.outcome, Answer) else call.outcome.reason).inc()
    metrics.llm_call_seconds.observe(call.ended - call.started)
    if isinstance(call.outcome, Answer | AskAgain):
        usage = call.outcome.usage
        metrics.llm_tokens.labels("prompt").inc(usage.prompt_tokens)
        metrics.llm_tokens.labels("completion").inc(usage.completion_tokens)
        metrics.llm_cached_tokens.inc(usage.cached_tokens)
