"""Consumes `query-ad-events`, and commits each result with its offset.

Invariants:
- It keeps polling whatever the LLM does. Back-pressure pauses partitions; it never blocks the loop.
- Offsets are committed under the membership of the last assignment. Fresher metadata could be that of a member
  that has just been expelled, which the broker does not check.
- A lane starts at the committed offset and only moves on. librdkafka can go back when pauses meet a rebalance, and
  a transaction would commit the repeats like anything else.
"""

import time
from collections.abc import Iterator
from contextlib import closing, suppress

import structlog
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from streamer.errors import Reject
from streamer.events import LABELS, Decision, ReviewRequest
from streamer.settings import Settings
from streamer.worker import metrics
from streamer.worker.follower import Follower
from streamer.worker.kafka import LABELERS
from streamer.worker.lanes import Fuse, Job, Lanes
from streamer.worker.pipeline import Pipeline
from streamer.worker.reader import Reader
from streamer.worker.role import Problem, Role
from streamer.worker.topics import Topics
from streamer.worker.writer import REDRIVEN, Outgoing, Progress, Redo, Writer, dead_letter

log = structlog.get_logger()

_POLL_SECONDS = 0.01
_COMMIT_SECONDS = 0.05
# Behind a backlog nobody gains from a quick commit, and each one costs the broker several writes.
_BACKLOG = 200
_BACKLOG_COMMIT_SECONDS = 0.25
_REDO_SECONDS = 0.5
_DRAIN_SHARE = 0.6  # of the shutdown deadline; the rest is for the commit and the checkpoint


class Labeler(Role):
    name = "labeler"

    def __init__(
        self, settings: Settings, topics: Topics, follower: Follower, pipeline: Pipeline, worker_id: str
    ) -> None:
        super().__init__(settings, topics)
        self._follower = follower
        self._pipeline = pipeline
        self._worker_id = worker_id
        self._lanes = Lanes(self.settings.worker.max_buffered)
        self._fuse = Fuse(self.settings.worker.max_failure_share)
        self._waiting: str | None = "starting"
        self._halted: str | None = None
        self._positions: dict[int, int] = {}
        self._unread_since: dict[int, tuple[int, float]] = {}
        self._membership: object = None
        self._next_commit = 0.0
        metrics.buffered.set_function(lambda: len(self._lanes))
        metrics.partitions.set_function(lambda: len(self._lanes.by_partition))

    def serve(self) -> None:
        while self.running() and (self._halted or self._must_wait()):
            self.stopping.wait(0.2)
        if not self.running():
            return
        writer = Writer(self.kafka, f"labeler-{self._worker_id}")
        with closing(self.kafka.consumer(LABELERS)) as consumer:
            reader = Reader(consumer, self.topics.events.name)
            self._positions = reader.positions
            consumer.subscribe([reader.topic], on_assign=self._assigned, on_revoke=self._revoked)
            try:
                while self.running() and not self._halted:
                    self._turn(reader, writer)
                self._drain(reader, writer)
            finally:
                self._lanes.close(list(self._lanes.by_partition))
                self._pipeline.cancel_dropped()

    def _must_wait(self) -> bool:
        sizes, needed = self._follower.replica.pool.sizes, self.settings.selection.needed_per_label
        reason = None
        if not self._follower.caught_up:
            reason = "waiting for the replica to catch up"
        elif any(sizes[label] < needed for label in LABELS):
            reason = (
                f"waiting for a pool of {needed} relevant and {needed} irrelevant pairs (it has {sizes['relevant']} "
                f"and {sizes['irrelevant']}); seed it with `streamer send labels FILE`"
            )
        if reason != self._waiting:
            log.info(reason or "ready to label")
        self._waiting = reason
        return reason is not None

    def _turn(self, reader: Reader, writer: Writer) -> None:
        jobs = []
        for record in reader.read(256, _POLL_SECONDS):
            if record.partition in self._lanes.by_partition:
                jobs.append(Job(record))
                self._lanes.add(jobs[-1])
                if self._throttle(reader.consumer):
                    break
        if jobs:
            self._pipeline.submit(jobs)
        if time.monotonic() >= self._next_commit:
            self._commit(reader.consumer, writer)
            self._throttle(reader.consumer)

    def _throttle(self, consumer: Consumer) -> bool:
        flips = self._lanes.flips()
        for partition, full in flips.items():
            (consumer.pause if full else consumer.resume)([TopicPartition(self.topics.events.name, partition)])
        return bool(flips)

    def _drain(self, reader: Reader, writer: Writer) -> None:
        deadline = time.monotonic() + _DRAIN_SHARE * self.settings.worker.shutdown_seconds
        while not self._halted and (self._pipeline.drain() or self._lanes.finished(1)):
            if time.monotonic() > deadline:
                self._commit(reader.consumer, writer)
                return
            self._turn(reader, writer)

    def _commit(self, consumer: Consumer, writer: Writer) -> None:
        if not (jobs := self._lanes.finished(1_000)):
            return
        # Redriven events come all at once, and many are bound to fail again.
        failures = [isinstance(job.outcome, Reject) for job in jobs if REDRIVEN not in job.record.headers]
        if self._fuse.would_blow(failures):
            self._halt(next(job.outcome for job in reversed(jobs) if isinstance(job.outcome, Reject)))
            return
        started = time.monotonic()
        ends = {job.record.partition: job.record.offset + 1 for job in jobs}
        offsets = [TopicPartition(self.topics.events.name, *end) for end in ends.items()]
        try:
            records = [record for job in jobs for record in self._output(job)]
            writer.write(records, Progress(consumer, self._membership, offsets))
        except Redo as error:
            metrics.kafka_retries.labels("redo").inc()
            log.warning("a commit failed, and will be redone", cause=str(error))
            self._next_commit = time.monotonic() + _REDO_SECONDS
            return
        self._next_commit = started + (_BACKLOG_COMMIT_SECONDS if len(self._lanes) > _BACKLOG else _COMMIT_SECONDS)
        self._lanes.release(jobs)
        self._fuse.record(failures)
        _count(jobs, started)

    def _output(self, job: Job) -> Iterator[Outgoing]:
        if isinstance(decision := job.outcome, Decision):
            yield Outgoing(self.topics.decisions.name, decision.event_id.encode(), decision.to_json())
            if decision.review:
                request = ReviewRequest(**dict(decision), reason=decision.review)
                yield Outgoing(self.topics.reviews.name, decision.event_id.encode(), request.to_json())
        elif isinstance(job.outcome, Reject):
            yield dead_letter(self.topics.dead_letters.name, job.record, job.outcome)

    def _halt(self, example: Reject) -> None:
        """It stays up, because a crash loop would send another window of events to `dead-letters` each time."""
        self._halted = (
            f"halted: most recent events fail ({example.reason}: {example}). Fix the cause and restart, "
            "or set worker.max_failure_share=1 to send them all to dead-letters"
        )
        metrics.halted.set(1)
        log.error(self._halted)

    def _assigned(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        self._membership = consumer.consumer_group_metadata()
        if not (partitions := [place.partition for place in places]):
            return
        topic = self.topics.events
        committed = self.topics.committed(LABELERS, topic, partitions, stable=True)
        ends = self.topics.ends(topic, settled=False)
        if beyond := [partition for partition, offset in committed.items() if offset > ends[partition]]:
            log.error("partitions are shorter than their committed offsets; reading them anew", partitions=beyond)
        starts = {partition: offset for partition, offset in committed.items() if partition not in beyond}
        for partition in partitions:
            self._lanes.open(partition, starts.get(partition, 0))
        self._positions.update(starts)
        consumer.incremental_assign(
            [TopicPartition(topic.name, p, starts.get(p, OFFSET_BEGINNING)) for p in partitions]
        )
        log.info("partitions assigned", partitions=partitions)

    def _revoked(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        partitions, lanes = [place.partition for place in places], self._lanes.by_partition
        # A pause would outlive the assignment.
        consumer.resume([place for place in places if place.partition in lanes and lanes[place.partition].full])
        self._lanes.close(partitions)
        self._pipeline.cancel_dropped()
        for partition in partitions:
            self._positions.pop(partition, None)
        log.info("partitions revoked", partitions=partitions)

    def measure(self) -> None:
        ends, lanes = self.topics.ends(self.topics.events), dict(self._lanes.by_partition)
        positions = {partition: self._positions.get(partition, 0) for partition in lanes}
        unread = {partition: max(0, ends.get(partition, 0) - at) for partition, at in positions.items()}
        metrics.lag.set(sum(unread.values()) + len(self._lanes))
        idle = {
            partition: positions[partition] for partition in lanes if unread[partition] and not lanes[partition].jobs
        }
        now, before = time.monotonic(), self._unread_since
        self._unread_since = {
            p: before[p] if p in before and before[p][0] == at else (at, now) for p, at in idle.items()
        }

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        yield from self._pipeline.problems()
        if reason := self._halted or self._waiting:
            yield Problem(reason)
        for partition, (offset, since) in self._standstills().items():
            if (seconds := time.monotonic() - since) > self.settings.worker.stuck_seconds:
                name = f"{self.topics.events.name}[{partition}]"
                yield Problem(f"{name} has been stuck at offset {offset} for {seconds:.0f} s", restart_may_help=True)

    def _standstills(self) -> dict[int, tuple[int, float]]:
        """Since when each partition has waited on one offset, where no pause or backlog explains it."""
        caller, standstills = self._pipeline.caller, dict(self._unread_since)
        for partition, lane in list(self._lanes.by_partition.items()):
            with suppress(IndexError):
                head = lane.jobs[0]
                if (since := head.finished_at or head.asked_at) and not caller.paused:
                    standstills[partition] = head.record.offset, max(since, caller.resumed_at)
        return standstills


def _count(jobs: list[Job], commit_started: float) -> None:
    order, commit, total = (metrics.stage_seconds.labels(stage) for stage in ("order", "commit", "total"))
    commit_seconds, now = time.monotonic() - commit_started, time.time()
    for job in jobs:
        order.observe(commit_started - job.finished_at)
        commit.observe(commit_seconds)
        total.observe(max(0, now - job.record.timestamp_ms / 1000))
        if isinstance(job.outcome, Decision):
            metrics.decisions.labels(job.outcome.label, job.outcome.decided_by).inc()
            if job.outcome.review:
                metrics.review_requests.labels(job.outcome.review).inc()
        elif job.outcome:
            metrics.dead_letters.labels("event", job.outcome.reason).inc()
            log.warning(
                "dead letter", reason=job.outcome.reason, partition=job.record.partition, offset=job.record.offset
            )
