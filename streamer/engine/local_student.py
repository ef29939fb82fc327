"""The trainer's work in one process, for pairs that come in a fixed order.

Invariant: which student labels a pair depends on the pairs before it, and never on timing. The supervisor sees
decisions in that order, a fixed number late so that the LLM stays busy. Labelling waits while a student is trained.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from streamer.embedding.embedder import Embedder
from streamer.engine.request import Request
from streamer.errors import Reject
from streamer.learning.replica import Replica
from streamer.llm.budget import Budget
from streamer.records.decisions import Decision
from streamer.settings import Settings
from streamer.student.certificate import Certificate
from streamer.student.network import OnStep
from streamer.student.router import Serving
from streamer.student.savings import Tally
from streamer.student.store import StudentStore
from streamer.student.supervisor import Supervisor
from streamer.student.training import Product, Task, Training

_LAG = 384


class LocalStudent:
    def __init__(self, settings: Settings, replica: Replica, embedder: Embedder, store: StudentStore) -> None:
        store.fetch()
        self.tally = Tally()  # of every pair, where the supervisor's is of recent ones
        self.on_step: OnStep = lambda done, total: None
        self._store, self._price = store, Budget(settings.budget).price
        self._supervisor = Supervisor(settings, replica.keys)
        self._training = Training(settings, replica, embedder, store)
        self._pending: deque[asyncio.Future[Decision | Reject]] = deque()
        self._working = threading.Lock()  # an interrupted caller's thread may still be at work

    @property
    def certificate(self) -> Certificate:
        return self._supervisor.certificate(time.time())

    async def serving(self, batch: Sequence[Request]) -> Serving:
        while len(self._pending) > _LAG:
            self._observe(await asyncio.shield(self._pending[0]))
            self._pending.popleft()
        if task := self._supervisor.task():
            await self._perform(task)
        for request in batch:
            self._pending.append(future := asyncio.get_running_loop().create_future())
            request.on_outcome = partial(_tell_both, request.on_outcome, future)
        return Serving(self.certificate, self._supervisor.student)

    def settle(self) -> None:
        """Call it when the pipeline has stopped, for whatever reason."""
        while self._pending:
            if (future := self._pending.popleft()).done():
                self._observe(future.result())
        self._store.note(self.certificate)

    def _observe(self, outcome: Decision | Reject) -> None:
        if isinstance(outcome, Decision):
            self._supervisor.observe(outcome)
            if outcome.student:
                self.tally.add(outcome, self._price(outcome.llm.usage) if outcome.llm else 0)

    async def _perform(self, task: Task) -> None:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()

        def on_step(done: int, total: int) -> None:
            if abandoned.is_set():
                raise asyncio.CancelledError
            loop.call_soon_threadsafe(self.on_step, done, total)

        def perform() -> Product:
            with self._working:
                return self._training.perform(task, on_step)

        try:
            self._supervisor.finish(await asyncio.to_thread(perform), time.time())
        finally:
            abandoned.set()


def _tell_both(
    first: Callable[[Decision | Reject], None], future: asyncio.Future[Decision | Reject], outcome: Decision | Reject
) -> None:
    first(outcome)
    future.set_result(outcome)
