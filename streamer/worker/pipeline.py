"""Takes jobs through embedding, selection and the LLM, on an event loop of its own.

Invariants:
- Embedding runs ahead in large batches. Selection happens just before the call, so it uses the newest model.
- A dropped job is passed over at every stage, and its call is cancelled.
- `submit`, `cancel_dropped` and `drain` are for the labeler's thread; all else runs on the loop.
"""

import asyncio
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TypeVar

from threadpoolctl import threadpool_limits

from streamer.decider import Decider, Plan
from streamer.embedding.embedder import Embedder
from streamer.errors import AskAgain, Reject, Retry
from streamer.events import Answer, Decision, Event
from streamer.labeling.backend import Backend
from streamer.labeling.budget import LIMITS
from streamer.labeling.caller import Caller
from streamer.settings import Settings
from streamer.vectors import Floats
from streamer.worker import metrics
from streamer.worker.intake import read_event
from streamer.worker.lanes import Job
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
        self.caller = Caller(backend, settings, _observe_call)
        self._loop = asyncio.new_event_loop()
        self._read: asyncio.Queue[Job] = asyncio.Queue()
        self._embedded: asyncio.Queue[tuple[Job, Event, Floats]] = asyncio.Queue(_EMBED_BATCH)
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._asking: dict[str, asyncio.Task[None]] = {}  # by pair, for repeats to wait on
        # Half of these are calls in flight; the other half stand ready to take a slot the moment it frees.
        self._room = 2 * settings.llm.concurrency
        self._room_freed = asyncio.Event()
        self._draining = False
        throttle = self.caller.throttle
        metrics.llm_in_flight.set_function(lambda: throttle.active)
        metrics.llm_limit.set_function(lambda: int(throttle.limit))
        metrics.spent_today.set_function(lambda: self.caller.budget.spent(time.time()))
        metrics.mark(metrics.llm_paused, metrics.SERVER_FAILURES, lambda: throttle.outage)
        metrics.mark(metrics.budget_paused, LIMITS, lambda: self.caller.held_by)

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
        if outage := self.caller.throttle.outage:
            yield Problem(f"paused: the LLM is unavailable ({outage}); probing until it is back")
        if self.caller.held_by == "spend_per_day":
            yield Problem("paused: budget.spend_per_day is spent, until midnight UTC")

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as self._group:
            self._group.create_task(self._embed())
            self._group.create_task(self._select())

    async def _embed(self) -> None:
        while True:
            events = {}
            for job in await _take(self._read, _EMBED_BATCH):
                try:
                    if not job.dropped and not self._draining:
                        events[job] = read_event(job.record, self._settings.input.fields)
                except Reject as error:
                    _finish(job, error)
            started = time.monotonic()
            vectors = await asyncio.to_thread(self._embedder.embed, [event.pair for event in events.values()])
            _observe("embed", started, len(events))
            for item in zip(events, events.values(), vectors, strict=True):
                await self._embedded.put(item)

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
            self._room -= 1

        def tidy(_: object) -> None:
            del self._tasks[job]
            if not first:
                self._asking.pop(pair, None)
                self._room += 1
                self._room_freed.set()

        task.add_done_callback(tidy)

    async def _ask(self, job: Job, plan: Plan, first: asyncio.Task[None] | None) -> None:
        job.asked_at = time.monotonic()
        if first:
            await asyncio.wait([first])
            self._decider.reuse_answer(plan)
        try:
            if plan.prompt:
                plan.answer = await self.caller.ask(plan.prompt)
                _observe("llm", job.asked_at, 1)
        except Reject as error:
            _finish(job, error)
        else:
            _finish(job, self._decider.conclude(plan, datetime.now(UTC)))


def _finish(job: Job, outcome: Decision | Reject) -> None:
    job.finished_at = time.monotonic()
    job.outcome = outcome


def _observe(stage: str, started: float, events: int) -> None:
    histogram, seconds = metrics.stage_seconds.labels(stage), time.monotonic() - started
    for _ in range(events):
        histogram.observe(seconds)


def _observe_call(outcome: Answer | Reject | Retry, seconds: float, price: float) -> None:
    metrics.spend.inc(price)
    metrics.llm_calls.labels("ok" if isinstance(outcome, Answer) else outcome.reason).inc()
    metrics.llm_call_seconds.observe(seconds)
    if isinstance(outcome, Answer | AskAgain):
        metrics.llm_tokens.labels("prompt").inc(outcome.prompt_tokens)
        metrics.llm_tokens.labels("completion").inc(outcome.completion_tokens)
