"""Embed, plan, ask, conclude. Every decision takes this path, whether it is for a topic, a file or a report.

Invariants:
- All state here belongs to the event loop. Embedding and planning run on a thread each, and hand back values.
- Embedding runs ahead, in the batches given. Planning happens just before the call, so it uses the newest model.
- A request gets one outcome, unless it is cancelled or the pipeline is draining.
"""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import structlog
from cachetools import TTLCache
from more_itertools import batched
from threadpoolctl import threadpool_limits

from streamer.embedding.embedder import Embedder
from streamer.embedding.vectors import Floats
from streamer.engine.conclusion import conclude
from streamer.engine.planner import Plan, Planner, Subject
from streamer.engine.review import Reviewer
from streamer.errors import Reject, SetAside
from streamer.llm.caller import Caller
from streamer.records.decisions import Answer, Decision
from streamer.records.events import Event
from streamer.settings import Settings
from streamer.student.router import Opinion, Serving

log = structlog.get_logger()

EMBED_BATCH = 128
_PLAN_BATCH = 8
_SET_ASIDE_SECONDS = 86_400
_SELECTIONS = 3  # for one event, before it is asked with no demonstrations


@dataclass(eq=False)
class Request:
    event: Event
    decision_id: str
    on_outcome: Callable[[Decision | Reject], None]
    rehearsal: bool = False  # always calls the LLM, and skips the recent answers and the review
    cancelled: bool = False  # any thread may set it
    asked_at: float | None = None  # while it waits for the LLM, and has not been failing
    opinion: Opinion | None = None


# Gives the student for a batch, just before that is embedded. It may hold the batch back until one is ready.
Students = Callable[[Sequence[Request]], Awaitable[Serving]]


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        embedder: Embedder,
        planner: Planner,
        caller: Caller,
        observe: Callable[[str, float, int], None] = lambda stage, seconds, events: None,
        students: Students | None = None,
    ) -> None:
        self.caller = caller
        self.draining = False  # once set, by any thread, no call is started
        self.set_aside: Mapping[str, str] = {}  # ids by pair hash. Replaced and never changed, so threads may read it
        self._settings = settings
        self._embedder = embedder
        self._planner = planner
        self._observe = observe
        self._students = students
        self._reviewer = Reviewer(settings.review)
        skip = settings.skip
        self._answers: TTLCache[str, tuple[str, Answer]] = TTLCache(skip.cache_size, skip.cache_seconds)
        self._set_aside: TTLCache[str, str] = TTLCache(10_000, _SET_ASIDE_SECONDS)
        self._calls: dict[Request, asyncio.Task[None]] = {}
        self._calls_by_pair: dict[str, asyncio.Task[None]] = {}  # for repeats to wait on
        self._admitted: set[Request] = set()
        self._room_freed = asyncio.Event()

    @property
    def has_calls_out(self) -> bool:
        return bool(self._calls)

    @property
    def load(self) -> int:
        """Requests that are being asked, or stand ready to be."""
        return len(self._admitted)

    async def decide(
        self, events: Sequence[Event], on_each: Callable[[], None] = lambda: None, *, rehearsal: bool = False
    ) -> list[Decision | Reject]:
        """The outcomes in order. Each decision takes its event's id."""
        outcomes: dict[int, Decision | Reject] = {}

        def keep(number: int, outcome: Decision | Reject) -> None:
            outcomes[number] = outcome
            on_each()

        async def batches() -> AsyncIterator[list[Request]]:
            for batch in batched(enumerate(events), EMBED_BATCH):
                yield [Request(event, event.event_id, partial(keep, number), rehearsal) for number, event in batch]

        await self.run(batches())
        return [outcomes[number] for number in range(len(events))]

    async def run(self, batches: AsyncIterable[Sequence[Request]]) -> None:
        """Until the batches end, and every request has its outcome."""
        embedded: asyncio.Queue[tuple[Request, Floats] | None] = asyncio.Queue(EMBED_BATCH)
        # A search that OpenMP spreads would wait for a second core, which the embedder is using.
        with ThreadPoolExecutor(1, "plan", lambda: threadpool_limits(1, user_api="openmp")) as self._planning:
            try:
                async with asyncio.TaskGroup() as self._group:
                    self._group.create_task(self._embed(batches, embedded))
                    await self._admit(embedded)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    def stop_cancelled(self) -> None:
        for request, call in self._calls.items():
            if request.cancelled:
                call.cancel()

    async def _embed(
        self, batches: AsyncIterable[Sequence[Request]], embedded: asyncio.Queue[tuple[Request, Floats] | None]
    ) -> None:
        async for batch in batches:
            serving = await self._students(batch) if self._students else None
            started = time.monotonic()
            vectors = await asyncio.to_thread(self._embedder.embed, [request.event.pair for request in batch])
            self._observe("embed", time.monotonic() - started, len(batch))
            if serving:
                await self._consult(serving, batch, vectors)
            for item in zip(batch, vectors, strict=True):
                await embedded.put(item)
        await embedded.put(None)

    async def _consult(self, serving: Serving, batch: Sequence[Request], vectors: Floats) -> None:
        rows = [n for n, request in enumerate(batch) if not (request.rehearsal or self._recent_answer(request))]
        started = time.monotonic()
        opinions = await asyncio.to_thread(serving.opinions, [batch[n].event.pair for n in rows], vectors[rows])
        self._observe("student", time.monotonic() - started, len(rows))
        for number, opinion in zip(rows, opinions, strict=True):
            batch[number].opinion = opinion

    async def _admit(self, embedded: asyncio.Queue[tuple[Request, Floats] | None]) -> None:
        """Twice as many as the LLM has slots, so that a prompt stands ready whenever one frees."""
        slots, ended = self._settings.llm.concurrency, False
        while not ended:
            while (room := 2 * slots - len(self._admitted)) < min(_PLAN_BATCH, slots / 2):
                self._room_freed.clear()
                await self._room_freed.wait()
            items = await take(embedded, min(4 * _PLAN_BATCH, room))
            ended = items[-1] is None
            if batch := dict(item for item in items if item and self._is_wanted(item[0])):
                started = time.monotonic()
                plans = await self._plan(batch)
                self._observe("select", time.monotonic() - started, len(plans))
                for request, plan in zip(batch, plans, strict=True):
                    if self._is_wanted(request):
                        self._start(request, plan)

    def _is_wanted(self, request: Request) -> bool:
        return not request.cancelled and not self.draining

    async def _plan(self, vectors: Mapping[Request, Floats]) -> list[Plan]:
        if len(self._set_aside) != len(self.set_aside):  # one has expired
            self.set_aside = dict(self._set_aside)
        subjects = [
            Subject(one.event, one.decision_id, row, self._recent_answer(one), one.rehearsal, one.opinion)
            for one, row in vectors.items()
        ]
        for request in vectors:
            request.opinion = None  # it is routed once, however often it is planned
        planning = partial(self._planner.plan, subjects, self.set_aside)
        return await asyncio.get_running_loop().run_in_executor(self._planning, planning)

    def _recent_answer(self, request: Request) -> Answer | None:
        first_id, answer = self._answers.get(request.event.pair.hash, (request.decision_id, None))
        # The same decision again means that the first was never committed. It is asked anew, and can earn a reward.
        return None if first_id == request.decision_id or request.rehearsal else answer

    def _start(self, request: Request, plan: Plan) -> None:
        if not plan.prompt:
            self._conclude(request, plan)
            return
        pair = request.event.pair.hash
        first = self._calls_by_pair.get(pair) if self._settings.skip.cache_seconds else None
        call = self._calls[request] = self._group.create_task(self._call(request, plan, first))
        if not first:
            self._calls_by_pair[pair] = call
            self._admitted.add(request)

        def forget(_: object) -> None:
            del self._calls[request]
            if not first:
                self._calls_by_pair.pop(pair, None)
                self._make_room(request)

        call.add_done_callback(forget)

    def _conclude(self, request: Request, plan: Plan) -> None:
        if plan.answer and plan.decided_by == "llm" and not request.rehearsal:
            self._answers[plan.event.pair.hash] = plan.decision_id, plan.answer
        reviewer = None if request.rehearsal else self._reviewer
        request.on_outcome(conclude(plan, self._settings.calibration.threshold, reviewer, datetime.now(UTC)))

    def _make_room(self, request: Request) -> None:
        request.asked_at = None
        self._admitted.discard(request)
        self._room_freed.set()

    async def _call(self, request: Request, plan: Plan, first: asyncio.Task[None] | None) -> None:
        started = time.monotonic()
        if first:
            await asyncio.wait([first])
        try:
            if answer := self._recent_answer(request):
                plan = self._planner.as_repeat(plan, answer)
            else:
                plan = await self._ask(request, plan)
                self._observe("llm", time.monotonic() - started, 1)
        except Reject as error:
            request.on_outcome(error)
        else:
            self._conclude(request, plan)

    async def _ask(self, request: Request, plan: Plan) -> Plan:
        """The plan with its answer: another plan, if the LLM fails on this one's demonstrations."""
        request.asked_at, selections = time.monotonic(), 1
        while plan.prompt and not plan.answer:
            try:
                # A prompt that keeps failing gives up its room, so that it holds back no other.
                return replace(plan, answer=await self.caller.ask(plan.prompt, partial(self._make_room, request)))
            except SetAside as error:
                self._put_aside(plan, error)
                if (selections := selections + 1) > _SELECTIONS:
                    plan = self._planner.without_demonstrations(plan)
                else:
                    (again,) = await self._plan({request: plan.vectors})
                    plan = replace(again, student=plan.student if again.prompt else None)
        return plan

    def _put_aside(self, plan: Plan, error: SetAside) -> None:
        for member, *_ in plan.picks:
            if member.pair_hash in error.pair_hashes and member.pair_hash not in self._set_aside:
                self._set_aside[member.pair_hash] = member.id
                log.warning("setting aside a demonstration that the LLM fails on", id=member.id, reason=error.reason)
        self.set_aside = dict(self._set_aside)


T = TypeVar("T")


async def take(queue: asyncio.Queue[T], most: int) -> list[T]:
    """What is there, after waiting for the first."""
    batch = [await queue.get()]
    return batch + [queue.get_nowait() for _ in range(min(most - 1, queue.qsize()))]
