"""Turns input records into requests for the pipeline. Those whose schema cannot be had for now wait their turn."""

import time
from collections.abc import Collection, Iterable

from streamer.engine.request import Request
from streamer.errors import Reject
from streamer.kafka.errors import RegistryDown
from streamer.kafka.inputs import Inputs
from streamer.worker.labeler.buffer import Job, Tombstone

_RETRY_SECONDS = 1


class Intake:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._waiting: list[Job] = []
        self._next_try = 0.0

    def requests(self, jobs: Iterable[Job]) -> list[Request]:
        """A job whose record is no event is finished here."""
        if self._waiting and time.monotonic() >= self._next_try:
            jobs, self._waiting = [*self._waiting, *jobs], []
            self._next_try = time.monotonic() + _RETRY_SECONDS
        return [request for job in jobs if (request := self._open(job))]

    def drop(self, partitions: Collection[int]) -> None:
        self._waiting = [job for job in self._waiting if job.record.partition not in partitions]

    def _open(self, job: Job) -> Request | None:
        record = job.record
        try:
            if event := self._inputs.event(record):
                job.request = Request(event, f"{record.topic}:{record.partition}:{record.offset}", job.finish)
            else:
                job.finish(Tombstone())
        except Reject as error:
            job.finish(error)
        except RegistryDown:
            self._waiting.append(job)
        return job.request
