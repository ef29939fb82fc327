"""The events that a labeler has read and not yet committed. No I/O.

Invariants:
- A lane holds one partition's events in input order, and only its finished prefix is ever committed.
- A job leaves its lane once its commit has succeeded, or its partition is gone.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

from streamer.errors import Reject
from streamer.events import Decision
from streamer.worker.dead_letters import size_of
from streamer.worker.kafka import Reconnect
from streamer.worker.reader import Incoming

_BYTES_PER_PLACE = 8_192


class Tombstone:
    """The outcome of a record with no value, which says that its key is gone and is no event."""


@dataclass(eq=False)
class Job:
    """The pipeline's thread sets `outcome` last, and after that leaves the job alone."""

    record: Incoming
    asked_at: float | None = None
    finished_at: float = 0.0
    outcome: Decision | Reject | Tombstone | None = None
    dropped: bool = False

    @property
    def places(self) -> int:
        """A large event counts as several, so that a bound on places bounds memory."""
        return 1 + size_of(self.record) // _BYTES_PER_PLACE


@dataclass
class Lane:
    next_offset: int = 0
    jobs: deque[Job] = field(default_factory=deque)
    places: int = 0
    full: bool = False


class Lanes:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.by_partition: dict[int, Lane] = {}

    def __len__(self) -> int:
        return sum(len(lane.jobs) for lane in list(self.by_partition.values()))

    def jobs(self) -> Iterator[Job]:
        return (job for lane in self.by_partition.values() for job in lane.jobs)

    def open(self, partition: int, offset: int) -> None:
        self.by_partition[partition] = Lane(offset)

    def close(self, partitions: Iterable[int]) -> None:
        for partition in partitions:
            for job in self.by_partition.pop(partition, Lane()).jobs:
                job.dropped = True

    def add(self, job: Job) -> None:
        lane = self.by_partition[job.record.partition]
        if job.record.offset < lane.next_offset:
            raise Reconnect(
                f"partition {job.record.partition} went back from {lane.next_offset} to {job.record.offset}"
            )
        lane.next_offset = job.record.offset + 1
        lane.jobs.append(job)
        lane.places += job.places

    def finished(self, limit: int) -> list[Job]:
        """Up to `limit` from the front of each lane."""
        prefixes = (takewhile(lambda job: job.outcome, lane.jobs) for lane in self.by_partition.values())
        return [job for prefix in prefixes for job in islice(prefix, limit)]

    def release(self, committed: Sequence[Job]) -> None:
        for job in committed:
            lane = self.by_partition[job.record.partition]
            lane.places -= lane.jobs.popleft().places

    def flips(self) -> dict[int, bool]:
        """The partitions to pause (True) or resume. Each has its share, so a stuck one starves no other."""
        share = self._capacity / max(1, len(self.by_partition))
        flips = {}
        for partition, lane in self.by_partition.items():
            if lane.full != (lane.places >= (0.75 * share if lane.full else share)):
                flips[partition] = lane.full = not lane.full
        return flips
