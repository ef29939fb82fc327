"""The pipeline that decides events: it embeds each pair, plans who answers, asks the LLM if need be, and concludes.

Every decision takes this path, whether it is for a topic, a file or a report.

Invariants:
- All state here belongs to the event loop. Embedding and planning run on a thread each, and hand back values.
- Embedding runs ahead, in the batches given. Planning happens just before the call, so it uses the newest model.
- A request gets one outcome, unless it is cancelled or the pipeline is draining.
"""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import numpy as np
import structlog
from cachetools import TTLCache
from more_itertools import batched
from threadpoolctl import threadpool_limits

from streamer.embedding.embedder import Embedder
from streamer.embedding.vectors import Floats
from streamer.engine.answerers.answerer import Context, PairAnswer, Question, Selection
from streamer.engine.answerers.llm import CallToMake, LlmAnswer, NamedPolicy
from streamer.engine.conclusion import conclude
from streamer.engine.planner import Plan, Planner
from streamer.engine.request import Request
from streamer.engine.review import Reviewer
from streamer.errors import Reject, SetAside
from streamer.llm.caller import Caller
from streamer.records.decisions import Decision
from streamer.records.events import Event

log = structlog.get_logger()

EMBED_BATCH = 128
_PLAN_BATCH = 8
_SET_ASIDE_SECONDS = 86_400
_MOST_SELECTIONS = 3  # If the LLM fails on this many sets of demonstrations, the pair is asked with none.


T = TypeVar("T")
Embedded = asyncio.Queue[tuple[Request, Floats] | None]  # None marks the end of the requests


class Pipeline:
    def __init__(self, context: Context, embedder: Embedder, caller: Caller, rival: NamedPolicy | None = None) -> None:
        self.caller = caller
        self.draining = False  # Any thread may set it. From then on, no request is started.
        # The ids of demonstrations that the LLM fails on, by pair hash. It is a copy of `_set_aside` that is replaced
        # and never changed, so other threads may read it.
        self.set_aside: Mapping[str, str] = {}
        self._settings = context.settings
        self._observe = context.observe
        self._embedder = embedder
        self._planner = Planner(context, rival)
        # Planning gets one OpenMP thread. A search on several would wait for cores that the embedder is using.
        self._planning = ThreadPoolExecutor(1, "plan", partial(threadpool_limits, 1, user_api="openmp"))
        self._reviewer = Reviewer(context.settings.review)
        self._set_aside: TTLCache[str, str] = TTLCache(10_000, _SET_ASIDE_SECONDS)
        self._calls: dict[Request, asyncio.Task[None]] = {}
        self._calls_by_pair: dict[str, asyncio.Task[None]] = {}  # A repeat of a pair waits for the call that is out.
        self._admitted: set[Request] = set()
        self._room_freed = asyncio.Event()

    @property
    def has_calls_out(self) -> bool:
        return bool(self._calls)

    @property
    def load(self) -> int:
        """The number of requests that have an LLM slot, or have a prompt and are waiting for a slot."""
        return len(self._admitted)

    async def decide(
        self, events: Sequence[Event], on_each: Callable[[], None] = lambda: None, *, rehearsal: bool = False
    ) -> list[Decision | Reject]:
        """Decide these events, and return their outcomes in order. Each `decision_id` is its event's id."""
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
        """Run until the batches end, and every request has its outcome."""
        embedded: Embedded = asyncio.Queue(EMBED_BATCH)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._embed(batches, embedded))
                await self._admit(embedded, tasks)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def forget_answers(self) -> None:
        """Drop the answers that were kept for reuse. Call it between runs."""
        await self._on_planning_thread(self._planner.forget_answers)

    def stop_cancelled(self) -> None:
        for request, call in self._calls.items():
            if request.cancelled:
                call.cancel()

    async def _embed(self, batches: AsyncIterable[Sequence[Request]], embedded: Embedded) -> None:
        async for batch in batches:
            started = time.monotonic()
            vectors = await asyncio.to_thread(self._embedder.embed, [request.event.pair for request in batch])
            self._observe("embed", time.monotonic() - started, len(batch))
            await self._planner.prepare(batch, vectors)
            for item in zip(batch, vectors, strict=True):
                await embedded.put(item)
        await embedded.put(None)

    async def _admit(self, embedded: Embedded, tasks: asyncio.TaskGroup) -> None:
        """Plan twice as many requests as the LLM has slots, so that a prompt stands ready whenever one frees."""
        slots = self._settings.llm.concurrency
        most_admitted = 2 * slots
        least_room = min(_PLAN_BATCH, slots / 2)  # Planning costs less in batches, so it waits for this much room.
        has_ended = False
        while not has_ended:
            while most_admitted - self.load < least_room:
                self._room_freed.clear()
                await self._room_freed.wait()
            items = await take(embedded, min(4 * _PLAN_BATCH, most_admitted - self.load))
            has_ended = items[-1] is None
            batch = dict(item for item in items if item and self._is_wanted(item[0]))
            for plan in await self._plan(batch) if batch else ():
                if self._is_wanted(plan.question.request):
                    self._start(plan, tasks)

    def _is_wanted(self, request: Request) -> bool:
        return not request.cancelled and not self.draining

    async def _plan(self, batch: Mapping[Request, Floats]) -> list[Plan]:
        has_one_expired = len(self._set_aside) != len(self.set_aside)
        if has_one_expired:
            self.set_aside = dict(self._set_aside)
        started = time.monotonic()
        vectors = np.array(list(batch.values()))
        plans = await self._on_planning_thread(partial(self._planner.plan, list(batch), vectors, self.set_aside))
        self._observe("select", time.monotonic() - started, len(plans))
        return plans

    async def _on_planning_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._planning, work)

    def _start(self, plan: Plan, tasks: asyncio.TaskGroup) -> None:
        """Conclude a plan that has its answer, or else start its call. A waiting repeat does not count as load."""
        if not isinstance(plan.step, CallToMake):
            self._conclude(plan.question, plan.step)
            return
        request = plan.question.request
        pair_hash = request.event.pair.hash
        earlier_call = self._calls_by_pair.get(pair_hash) if self._settings.skip.cache_seconds else None
        call = tasks.create_task(self._call(plan, earlier_call))
        self._calls[request] = call
        if not earlier_call:
            self._calls_by_pair[pair_hash] = call
            self._admitted.add(request)

        def forget(_: object) -> None:
            del self._calls[request]
            if not earlier_call:
                self._calls_by_pair.pop(pair_hash, None)
                self._make_room(request)

        call.add_done_callback(forget)

    def _conclude(self, question: Question, answer: PairAnswer) -> None:
        verdict = answer.verdict(question, self._settings.calibration.threshold)
        decision = conclude(question, verdict, self._planner.prompter.policy_name, self._reviewer, datetime.now(UTC))
        if not question.request.rehearsal:
            self._planner.remember(decision)
        question.request.on_outcome(decision)

    def _make_room(self, request: Request) -> None:
        request.asked_at = None
        self._admitted.discard(request)
        self._room_freed.set()

    async def _call(self, plan: Plan, earlier_call: asyncio.Task[None] | None) -> None:
        """Ask the LLM, unless an earlier call about the same pair turns out to answer this one too."""
        started = time.monotonic()
        if earlier_call:
            await asyncio.wait([earlier_call])
            plan = await self._on_planning_thread(partial(self._planner.reconsider, plan))
        question, step = plan
        if isinstance(step, CallToMake):
            try:
                question, step = await self._ask(question, step)
            except Reject as error:
                question.request.on_outcome(error)
                return
            self._observe("llm", time.monotonic() - started, 1)
        self._conclude(question, step)

    async def _ask(self, question: Question, call: CallToMake) -> tuple[Question, LlmAnswer]:
        """Ask the LLM, and return the question and its answer.

        If the LLM fails on a demonstration, others are selected, and the question returned is the one made for them.
        """
        request = question.request
        request.asked_at = time.monotonic()
        selections = 1
        while True:
            try:
                # A prompt that keeps failing stops counting as load, so that it does not hold back other requests.
                answer = await self.caller.ask(call.prompt, partial(self._make_room, request))
                return question, LlmAnswer(answer, call.selection)
            except SetAside as error:
                self._put_aside(call.selection, error)
            selections += 1
            if selections > _MOST_SELECTIONS:
                call = self._planner.prompter.without_demonstrations(question)
            else:
                select_again = partial(self._planner.select_again, question, self.set_aside)
                question, call = await self._on_planning_thread(select_again)

    def _put_aside(self, selection: Selection, error: SetAside) -> None:
        for member, *_ in selection.picks:
            if member.pair_hash in error.pair_hashes and member.pair_hash not in self._set_aside:
                self._set_aside[member.pair_hash] = member.id
                log.warning("setting aside a demonstration that the LLM fails on", id=member.id, reason=error.reason)
        self.set_aside = dict(self._set_aside)


async def take(queue: asyncio.Queue[T], most: int) -> list[T]:
    """Wait for one item, and return it with any others that are already there."""
    batch = [await queue.get()]
    return batch + [queue.get_nowait() for _ in range(min(most - 1, queue.qsize()))]
