"""Consumes `query-ad-events`, and commits each result with its offset.

Invariants:
- It keeps polling whatever the LLM does. Back-pressure pauses partitions; it never blocks the loop.
- Halted, it commits nothing and keeps its partitions, so that lag stays true and no peer inherits the trouble.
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
from streamer.worker.dead_letters import REDRIVEN, DeadLetters
from streamer.worker.follower import Follower
from streamer.worker.halting import KNOWN_GOOD_PREFIX, HaltRule
from streamer.worker.kafka import LABELERS
from streamer.worker.lanes import Job, Lanes, Tombstone
from streamer.worker.notebook import Notebook
from streamer.worker.pipeline import Pipeline
from streamer.worker.reader import Reader
from streamer.worker.role import Problem, Role
from streamer.worker.topics import Topics
from streamer.worker.writer import Outgoing, Progress, Redo, TooLarge, Writer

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
        self._dead_letters = DeadLetters(topics.dead_letters.name)
        self._summary = Notebook(topics, topics.summary)
        self._rule = HaltRule(settings, topics.events.name)
        self._stored_keys: frozenset[str] = frozenset()  # those of the rule's that Kafka holds
        self._failed_commits = 0
        self._waiting: str | None = "starting"
        self._halted: str | None = None
        self._positions: dict[int, int] = {}
        self._unread_since: dict[int, tuple[int, float]] = {}
        self._membership: object = None
        self._next_commit = 0.0
        metrics.buffered.set_function(lambda: len(self._lanes))
        metrics.halted.set_function(lambda: any(problem.state == "halted" for problem in self.problems()))
        metrics.partitions.set_function(lambda: len(self._lanes.by_partition))

    def serve(self) -> None:
        while self.running() and self._must_wait():
            self.stopping.wait(0.2)
        if not self.running():
            return
        self._waiting = "the labeler is starting transactions. If that lasts, its log has Kafka's reason"
        self._read_known_good()
        self._renew_writer()
        with closing(self.kafka.consumer(LABELERS)) as consumer:
            reader = Reader(consumer, self.topics.events.name)
            self._positions, self._waiting, self._failed_commits = reader.positions, None, 0
            consumer.subscribe([reader.topic], on_assign=self._assigned, on_revoke=self._revoked)
            try:
                while self.running():
                    self._turn(reader)
                self._drain(reader)
            finally:
                self._waiting = "the labeler is leaving its group"
                self._lanes.close(list(self._lanes.by_partition))
                self._pipeline.cancel_dropped()

    def _renew_writer(self) -> None:
        self._writer = Writer(self.kafka, f"labeler-{self._worker_id}")

    def _read_known_good(self) -> None:
        self._stored_keys = frozenset(key for key in self._summary.read() if key.startswith(KNOWN_GOOD_PREFIX))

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
        self._waiting = reason or self._waiting
        return reason is not None

    def _turn(self, reader: Reader) -> None:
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
            self._commit(reader.consumer)
            self._throttle(reader.consumer)

    def _throttle(self, consumer: Consumer) -> bool:
        flips = self._lanes.flips()
        for partition, full in flips.items():
            (consumer.pause if full else consumer.resume)([TopicPartition(self.topics.events.name, partition)])
        return bool(flips)

    def _drain(self, reader: Reader) -> None:
        deadline = time.monotonic() + _DRAIN_SHARE * self.settings.worker.shutdown_seconds
        while not self._halted and (self._pipeline.drain() or self._lanes.finished(1)):
            if time.monotonic() > deadline:
                self._commit(reader.consumer)
                return
            self._turn(reader)

    def _commit(self, consumer: Consumer) -> None:
        jobs = self._lanes.finished(1_000)
        # Redriven events come all at once, and many are bound to fail again.
        counted = (job.outcome for job in jobs if REDRIVEN not in job.record.headers)
        failures = [one if isinstance(one, Reject) else None for one in counted if not isinstance(one, Tombstone)]
        if self._must_halt(failures) or not jobs:
            return
        started, known_good = time.monotonic(), self._rule.known_good
        ends = {job.record.partition: job.record.offset + 1 for job in jobs}
        offsets = [TopicPartition(self.topics.events.name, *end) for end in ends.items()]
        try:
            records = [record for job in jobs for record in self._output(job)]
            records += map(self._summary.entry, known_good - self._stored_keys)
            self._writer.write(records, Progress(consumer, self._membership, offsets))
        except TooLarge as error:
            self._dead_letters.shrink(error, [job.record for job in jobs if isinstance(job.outcome, Reject)])
            return
        except Redo as error:
            self._redo_later(error)
            return
        self._next_commit = started + (_BACKLOG_COMMIT_SECONDS if len(self._lanes) > _BACKLOG else _COMMIT_SECONDS)
        self._stored_keys |= known_good
        self._failed_commits = 0
        self._lanes.release(jobs)
        self._rule.record(failures)
        _count(jobs, started)

    def _redo_later(self, error: Redo) -> None:
        metrics.kafka_retries.labels("redo").inc()
        log.warning("a commit failed, and will be redone", cause=str(error))
        self._next_commit = time.monotonic() + _REDO_SECONDS
        self._failed_commits += 1
        if self._failed_commits % 2 == 0:  # an abort does not mend everything: not an expired transactional id
            self._renew_writer()

    def _output(self, job: Job) -> Iterator[Outgoing]:
        if isinstance(decision := job.outcome, Decision):
            yield Outgoing(self.topics.decisions.name, decision.event_id.encode(), decision.to_json())
            if decision.review:
                request = ReviewRequest(**dict(decision), reason=decision.review)
                yield Outgoing(self.topics.reviews.name, decision.event_id.encode(), request.to_json())
        elif isinstance(job.outcome, Reject):
            yield self._dead_letters.letter(job.record, job.outcome)

    def _must_halt(self, failures: list[Reject | None]) -> bool:
        """It stays up, because a crash loop would send another window of events to `dead-letters` each time."""
        if self._halted and self._rule.share is not None:
            return True
        self._rule.learn(self._stored_keys)
        self._rule.learn_from(job.outcome for job in self._lanes.jobs() if isinstance(job.outcome, Decision))
        if not (objection := self._rule.objection(failures)):
            if self._halted:
                log.info("no longer halted")
            self._halted = None
            return False
        self._next_commit = time.monotonic() + _REDO_SECONDS
        if self._rule.share is not None:
            self._pipeline.drain()
        elif not all(job.outcome for job in self._lanes.jobs()):
            return True  # an event that is still out may yet give a label
        if not self._halted:
            self._halted = f"halted: {objection}"
            log.error(self._halted)
        return True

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
        self._failed_commits = 0  # a rebalance is reason enough for them
        for partition in partitions:
            self._positions.pop(partition, None)
        log.info("partitions revoked", partitions=partitions)

    def measure(self) -> None:
        if self._halted:
            self._read_known_good()  # a peer may have labelled an event since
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
        if self._waiting:
            yield Problem("waiting", self._waiting)
        if self._failed_commits > 2:
            yield Problem("kafka_outage", "Kafka refuses the labeler's commits. Its log has the reason")
        if self._halted:
            yield Problem("halted", self._halted)
            return
        for partition, (offset, since) in self._standstills().items():
            if (seconds := time.monotonic() - since) > self.settings.worker.stuck_seconds:
                place = f"{self.topics.events.name}[{partition}] has been stuck at offset {offset}"
                yield Problem("stuck", f"{place} for {seconds:.0f} s. Restart the worker")

    def notices(self) -> Iterator[Problem]:
        return self._pipeline.notices()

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
        elif isinstance(job.outcome, Tombstone):
            metrics.tombstones.labels("event").inc()
        elif job.outcome:
            metrics.dead_letters.labels("event", job.outcome.reason).inc()
            log.warning(
                "dead letter", reason=job.outcome.reason, partition=job.record.partition, offset=job.record.offset
            )
