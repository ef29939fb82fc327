"""The events that a labeler has read and not yet committed. No I/O.

Invariants:
- A partition's buffer holds its events in input order, and only its finished prefix is ever committed.
- It starts at the committed offset and only moves on. librdkafka can go back when pauses meet a rebalance, and a
  transaction would commit the repeats like anything else.
- A job leaves its buffer once its commit has succeeded, or its partition is gone.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

from streamer.engine.request import Request
from streamer.errors import Reject
from streamer.kafka.dead_letters import size_of
from streamer.kafka.errors import Reconnect
from streamer.kafka.reader import Incoming
from streamer.records.decisions import Decision

_BYTES_PER_UNIT = 8_192


class Tombstone:
    """The outcome of a record with no value, which says that its key is gone and is no event."""


@dataclass(eq=False)
class Job:
    """The pipeline's thread sets `outcome` last, and after that leaves the job alone."""

    record: Incoming
    request: Request | None = None  # None for a record that is no event, or that waits for its schema
    finished_at: float = 0.0
    outcome: Decision | Reject | Tombstone | None = None

    def finish(self, outcome: Decision | Reject | Tombstone) -> None:
        self.finished_at = time.monotonic()
        self.outcome = outcome

    @property
    def weight(self) -> int:
        """A large event counts as several, so that a bound on weight bounds memory."""
        return 1 + size_of(self.record) // _BYTES_PER_UNIT


@dataclass
class PartitionBuffer:
    next_offset: int = 0
    jobs: deque[Job] = field(default_factory=deque)
    weight: int = 0
    full: bool = False


class EventBuffer:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.by_partition: dict[int, PartitionBuffer] = {}

    def __len__(self) -> int:
        return sum(len(buffer.jobs) for buffer in list(self.by_partition.values()))

    def jobs(self) -> Iterator[Job]:
        return (job for buffer in self.by_partition.values() for job in buffer.jobs)

    def open(self, partition: int, offset: int) -> None:
        self.by_partition[partition] = PartitionBuffer(offset)

    def close(self, partitions: Iterable[int]) -> None:
        for partition in partitions:
            for job in self.by_partition.pop(partition, PartitionBuffer()).jobs:
                if job.request:
                    job.request.cancelled = True

    def add(self, job: Job) -> None:
        buffer = self.by_partition[job.record.partition]
        if job.record.offset < buffer.next_offset:
            raise Reconnect(
                f"partition {job.record.partition} went back from {buffer.next_offset} to {job.record.offset}"
            )
        buffer.next_offset = job.record.offset + 1
        buffer.jobs.append(job)
        buffer.weight += job.weight

    def finished(self, limit: int) -> list[Job]:
        """Up to `limit` from the front of each buffer."""
        prefixes = (takewhile(lambda job: job.outcome, buffer.jobs) for buffer in self.by_partition.values())
        return [job for prefix in prefixes for job in islice(prefix, limit)]

    def release(self, committed: Sequence[Job]) -> None:
        for job in committed:
            buffer = self.by_partition[job.record.partition]
            buffer.weight -= buffer.jobs.popleft().weight

    def pauses(self) -> dict[int, bool]:
        """The partitions to pause (True) or resume. Each has its share, so a stuck one starves no other."""
        share = self._capacity / max(1, len(self.by_partition))
        pauses = {}
        for partition, buffer in self.by_partition.items():
            if buffer.full != (buffer.weight >= (0.75 * share if buffer.full else share)):
                pauses[partition] = buffer.full = not buffer.full
        return pauses
