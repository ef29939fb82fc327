"""Joins expert labels to decisions, and writes `model-updates`. One learner is active; the rest stand by.

Invariants:
- A term starts by fencing the last learner and reading the log to its end, and reads it again after each write.
  So every merge sees the key's latest record.
- A label waits until the ledger holds every decision that was there when the label was read. Otherwise an id used for
  two pairs could pass for one, or the label be logged without a decision that a later learner's ledger has passed.
- Kafka commits first, then the ledger. What a crash between them repeats, merging ignores.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

import structlog
from confluent_kafka import Consumer, TopicPartition

from streamer.checksums import is_corruption
from streamer.embedding.embedder import Embedder
from streamer.errors import Reject
from streamer.events import ExpertLabel, parse
from streamer.learning.join import Joiner, version_of
from streamer.learning.ledger import Ledger, Place, Sighting, discard
from streamer.learning.updates import Version
from streamer.settings import Settings
from streamer.worker import metrics
from streamer.worker.archive import Archive
from streamer.worker.dead_letters import DeadLetters
from streamer.worker.follower import Follower
from streamer.worker.generations import labels_group
from streamer.worker.kafka import LEARNERS, Reconnect
from streamer.worker.notebook import Notebook
from streamer.worker.reader import Incoming, Reader
from streamer.worker.role import Role
from streamer.worker.summary import summarise
from streamer.worker.topics import Topic, Topics
from streamer.worker.writer import Outgoing, Progress, Redo, TooLarge, Writer

log = structlog.get_logger()

_LABEL_BATCH = 128
_DECISION_BATCH = 2_000
_UPKEEP_SECONDS = 5
_RENEWAL_SECONDS = 3_600  # Kafka forgets an offset that has not been committed for a week


class Learner(Role):
    name = "learner"

    def __init__(
        self, settings: Settings, topics: Topics, follower: Follower, embedder: Embedder, ledger_path: Path
    ) -> None:
        super().__init__(settings, topics)
        self._follower = follower
        self._window = timedelta(days=self.settings.worker.join_window_days)
        self._joiner = Joiner(follower.replica, embedder, self._window)
        self._ledger_path = ledger_path
        self._dead_letters = DeadLetters(topics.dead_letters.name)
        self._inputs: dict[str, tuple[Topic, Reader]] = {}

    def serve(self) -> None:
        with closing(self.kafka.consumer(LEARNERS)) as election:
            # Whoever is given the log's first partition is the learner. Nothing is read from it here.
            election.subscribe([self.topics.log.name], on_assign=_hold)
            while self.running():
                if self._follower.caught_up and self._elected(election, 0.2):
                    self._serve_term(election)
                else:
                    self.stopping.wait(0.1)

    def _elected(self, election: Consumer, wait: float = 0) -> bool:
        reader = Reader(election, self.topics.log.name)
        for _ in reader.read(10, wait):
            pass
        return self.running() and any(place.partition == 0 for place in election.assignment())

    def _serve_term(self, election: Consumer) -> None:
        try:
            with ExitStack() as stack:
                stack.callback(self._step_down)
                self._learn(election, stack)
        except Redo as error:
            raise Reconnect(str(error)) from None
        except sqlite3.DatabaseError as error:
            if not is_corruption(error):
                raise
            discard(self._ledger_path, str(error))

    def _learn(self, election: Consumer, stack: ExitStack) -> None:
        topics = self.topics
        writer = Writer(self.kafka, "learner")
        self._read_log_to_end(election)
        identity = f"{self._follower.log_id} {topics.id(topics.decisions)}"
        ledger = stack.enter_context(closing(Ledger(self._ledger_path, identity, self._window)))
        archive = stack.enter_context(closing(Archive(self.kafka, topics.decisions.name, ledger)))
        group = labels_group(self._follower.log_id)
        # What has aged out since this ledger was last used is no loss: other learners have read it.
        starts = {p: max(oldest, ledger.offsets.get(p, 0)) for p, oldest in topics.starts(topics.decisions).items()}
        decisions = stack.enter_context(topics.reading(topics.decisions, "ledger", starts))
        committed = topics.committed(group, topics.labels, topics.partitions(topics.labels), stable=True)
        labels = stack.enter_context(topics.reading(topics.labels, group, committed))
        self._inputs = {"labels": (topics.labels, labels), "decisions": (topics.decisions, decisions)}
        metrics.learner_active.set(1)
        log.info("this worker is now the learner")

        next_upkeep, next_renewal = time.monotonic() + _UPKEEP_SECONDS, time.monotonic() + _RENEWAL_SECONDS
        told, held, backlog = None, list[Incoming](), dict[int, int]()
        while self._elected(election):
            if not held and (held := list(labels.read(_LABEL_BATCH, 0))):
                backlog = topics.ends(topics.decisions)
                decisions.start(list(backlog), {})
            seen = list(_sightings(decisions.read(_DECISION_BATCH, 0 if held and decisions.reached(backlog) else 0.05)))
            ledger.add(seen)
            records, held = (held, []) if decisions.reached(backlog) else ([], held)
            renewing = time.monotonic() > next_renewal
            if self._merge(
                records, seen, archive, writer, _progress(labels) if records or (renewing and not held) else None
            ):
                self._read_log_to_end(election)
            if renewing:
                next_renewal = time.monotonic() + _RENEWAL_SECONDS
            if time.monotonic() > next_upkeep:
                # A backlog of labels may still need decisions that stream time has passed.
                if not held and labels.reached(topics.ends(topics.labels)):
                    ledger.expire(now_ms=round(time.time() * 1000))
                ledger.commit()
                if (model := self._follower.replica.model) is not told:
                    told, summary = model, summarise(self._follower.replica)
                    writer.write([Notebook(topics, topics.summary).entry("model", **summary, written_at=time.time())])
                for topic, reader in self._inputs.values():
                    reader.start(topics.partitions(topic), {})
                next_upkeep = time.monotonic() + _UPKEEP_SECONDS
        ledger.commit()

    def _merge(
        self, records: list[Incoming], seen: list[Sighting], archive: Archive, writer: Writer, progress: Progress | None
    ) -> bool:
        """Logs what these labels and decisions change, and says whether it wrote anything."""
        labels, rejected = _parse_labels(records)
        labelled = self._follower.replica.records({sighting.event_id for sighting in seen})
        new = archive.at([sighting.place for sighting in seen if sighting.event_id in labelled])
        updates, ambiguous = self._joiner.merge([(label, v) for v, (label, _) in labels.items()], archive, new)
        rejected += [(labels[version][1], error) for version, error in ambiguous.items()]
        if not (updates or progress):
            return False
        output = [Outgoing(self._follower.log.name, u.event_id.encode(), u.to_json(), partition=0) for u in updates]
        try:
            writer.write([*output, *(self._dead_letters.letter(*rejection) for rejection in rejected)], progress)
        except TooLarge as error:
            self._dead_letters.shrink(error, [record for record, _ in rejected])
            raise
        metrics.expert_labels.inc(len(labels) - len(ambiguous))
        metrics.tombstones.labels("label").inc(sum(record.value is None for record in records))
        for record, rejection in rejected:
            metrics.dead_letters.labels("label", rejection.reason).inc()
            log.warning("dead letter", topic=record.topic, partition=record.partition, offset=record.offset)
        return True

    def _read_log_to_end(self, election: Consumer) -> None:
        end = self.topics.ends(self._follower.log, settled=False)[0]
        while not self._follower.wait_for(end, 1):
            if not self._elected(election):
                raise Reconnect("no longer the learner")

    def _step_down(self) -> None:
        self._inputs = {}
        metrics.learner_active.set(0)

    def measure(self) -> None:
        lags = dict.fromkeys(("labels", "decisions"), 0)
        for name, (topic, reader) in self._inputs.items():
            lags[name] = sum(max(0, end - reader.positions.get(p, 0)) for p, end in self.topics.ends(topic).items())
        for name, lag in lags.items():
            metrics.learner_lag.labels(name).set(lag)


def _hold(consumer: Consumer, places: list[TopicPartition]) -> None:
    consumer.incremental_assign(places)
    consumer.pause(places)


def _sightings(records: Iterator[Incoming]) -> Iterator[Sighting]:
    """Decisions are keyed by `event_id`, so none has to be parsed until a label asks for it."""
    for record in records:
        event_id = (record.key or b"").decode(errors="replace")
        yield Sighting(event_id, record.timestamp_ms, Place(record.partition, record.offset))


def _parse_labels(
    records: list[Incoming],
) -> tuple[dict[Version, tuple[ExpertLabel, Incoming]], list[tuple[Incoming, Reject]]]:
    accepted, rejected = {}, []
    for record in records:
        try:
            if record.value is not None:
                label = parse(ExpertLabel, record.value)
                accepted[version_of(label, record.timestamp_ms, record.partition, record.offset)] = label, record
        except Reject as error:
            rejected.append((record, error))
    return accepted, rejected


def _progress(reader: Reader) -> Progress:
    offsets = [TopicPartition(reader.topic, *position) for position in reader.positions.items()]
    return Progress(reader.consumer, reader.consumer.consumer_group_metadata(), offsets)
