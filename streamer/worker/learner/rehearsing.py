"""Rehearses in the background of a learner's term, with the LLM slots that traffic leaves idle."""

import queue
import time
from collections import deque
from collections.abc import Iterator
from functools import partial

import structlog

from streamer.engine.rehearsal import Rehearser
from streamer.engine.request import Request
from streamer.errors import Reject
from streamer.learning.replica import Model, Replica
from streamer.learning.updates import Update
from streamer.records.decisions import Decision
from streamer.records.events import Event
from streamer.records.pairs import LABELS
from streamer.settings import Settings
from streamer.worker.pipeline_thread import PipelineThread
from streamer.worker.role import Problem

log = structlog.get_logger()

_EVIDENCE_BATCH = 256
_SETTLING_SECONDS = 1.5
_SETTLED_GROWTH = 1.02


class BackgroundRehearsal:
    def __init__(self, settings: Settings, replica: Replica, pipeline: PipelineThread | str) -> None:
        """In place of a pipeline, it may be given the reason why there is none."""
        self._settings = settings
        self._replica = replica
        self._pipeline = pipeline
        self._rehearser = Rehearser(settings, replica)
        self._due: deque[Event] = deque()
        self._out: dict[str, Request] = {}
        self._finished: queue.SimpleQueue[tuple[Event, Decision | Reject]] = queue.SimpleQueue()
        self._pool_size, self._next_look = 0, 0.0
        self._looked_at: Model | None = None
        self._announced = False

    @property
    def remaining(self) -> int:
        return len(self._due) + len(self._out)

    def step(self) -> list[Update]:
        """The records to log. Call it once the replica has those of the last step, and no label is waiting."""
        finished = [self._finished.get() for _ in range(self._finished.qsize())]
        for event, _ in finished:
            self._out.pop(event.event_id, None)
        if finished:
            return self._rehearser.records(self._rehearser.rehearsals(finished))
        if self._ready_to_plan():
            if updates := self._rehearser.gather_evidence(_EVIDENCE_BATCH):
                self._next_look = 0
                return updates
            self._plan()
        self._submit()
        return []

    def stop(self) -> None:
        self._due.clear()
        for request in self._out.values():
            request.cancelled = True
        self._out, self._looked_at = {}, None
        if isinstance(self._pipeline, PipelineThread):
            self._pipeline.stop_cancelled()

    def notices(self) -> Iterator[Problem]:
        if not (remaining := self.remaining):
            return
        if isinstance(self._pipeline, str):
            yield Problem("notice", f"{remaining:,} labelled pairs cannot be rehearsed: {self._pipeline}")
        elif self._pipeline.draining:
            yield Problem("notice", f"{remaining:,} rehearsals wait for this worker's restart")
        else:
            outage = self._pipeline.caller.breaker.outage
            yield Problem("notice", f"rehearsing: {remaining:,} calls to go" + (f", but {outage}" if outage else ""))

    def _ready_to_plan(self) -> bool:
        """Only at a model that is current, and at a pool that has stopped filling: evidence is computed once."""
        model, now = self._replica.model, time.monotonic()
        if now < self._next_look or model is self._looked_at or model.version < self._replica.offset:
            return False
        size, before = model.pool_sizes.total(), self._pool_size
        self._pool_size, self._next_look = size, now + _SETTLING_SECONDS
        enough = all(model.pool_sizes[label] >= self._settings.selection.needed_per_label for label in LABELS)
        return enough and size <= _SETTLED_GROWTH * before

    def _plan(self) -> None:
        self._looked_at = self._replica.model
        self._due = deque(event for event in self._rehearser.due() if event.event_id not in self._out)
        if self._due and not self._announced:
            if isinstance(self._pipeline, str):
                log.warning(next(self.notices()).text)
            else:
                log.info(f"rehearsing labelled pairs: {self._rehearser.cost(list(self._due))}")
        self._announced = bool(self._due) or self._announced

    def _submit(self) -> None:
        """Up to half of the slots, less those that traffic is using or waiting for."""
        if isinstance(pipeline := self._pipeline, str):
            return
        spare = max(1, self._settings.llm.concurrency // 2) - max(pipeline.load, len(self._out))
        events = [self._due.popleft() for _ in range(min(spare, len(self._due)))]
        for event in events:
            self._out[event.event_id] = Request(event, "rehearsal", partial(self._finish, event), rehearsal=True)
        if events:
            pipeline.submit([self._out[event.event_id] for event in events])

    def _finish(self, event: Event, outcome: Decision | Reject) -> None:
        self._finished.put((event, outcome))
