"""Joins expert labels to decisions, and writes `model-updates`. One learner is active; the rest stand by.

Invariants:
- A term starts by fencing the last learner and reading the log to its end, and reads it again after each write.
  So every merge sees the key's latest record.
- A label waits until the ledger holds every decision that existed when the label was read. Otherwise an id that was
  used for two pairs could look unambiguous, or the label could be logged without its decision.
- Kafka commits first, then the ledger. What a crash between them repeats, merging ignores.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

import structlog

from streamer.embedding.embedder import Embedder
from streamer.errors import Reject
from streamer.evidence.database import is_corruption
from streamer.kafka.clients import LEARNERS
from streamer.kafka.dead_letters import DeadLetters
from streamer.kafka.errors import Reconnect, Redo, TooLarge
from streamer.kafka.groups import Election
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.reader import Incoming, Progress, Reader
from streamer.kafka.topics import Topic, Topics
from streamer.kafka.writer import Outgoing, Writer
from streamer.learning.join import Joiner, version_of
from streamer.learning.ledger import Ledger, LedgerRow, Place, discard
from streamer.learning.updates import Update, Version
from streamer.records.events import ExpertLabel
from streamer.records.parsing import parse
from streamer.settings import Settings
from streamer.worker.follower import Follower
from streamer.worker.generations import labels_group
from streamer.worker.learner.decisions import LoggedDecisions
from streamer.worker.learner.rehearsing import BackgroundRehearsal
from streamer.worker.monitor import metrics
from streamer.worker.monitor.summary import summarise
from streamer.worker.pipeline_thread import PipelineThread
from streamer.worker.role import Problem, Role

log = structlog.get_logger()

_LABEL_BATCH = 128
_DECISION_BATCH = 2_000
_SAVE_SECONDS = 5
_RENEWAL_SECONDS = 3_600  # Kafka forgets an offset that has not been committed for a week


class Learner(Role):
    name = "learner"

    def __init__(
        self,
        settings: Settings,
        topics: Topics,
        follower: Follower,
        embedder: Embedder,
        ledger_path: Path,
        pipeline: PipelineThread | str,
    ) -> None:
        super().__init__(settings, topics)
        self._follower = follower
        self._window = timedelta(days=self.settings.worker.join_window_days)
        self._joiner = Joiner(follower.replica, embedder, self._window)
        self._rehearsal = BackgroundRehearsal(settings, follower.replica, pipeline)
        metrics.rehearsals_due.set_function(lambda: self._rehearsal.remaining)
        self._ledger_path = ledger_path
        self._dead_letters = DeadLetters(topics.dead_letters.name)
        self._inputs: dict[str, tuple[Topic, Reader]] = {}

    def serve(self) -> None:
        with closing(Election(self.kafka, self.topics.log.name, LEARNERS)) as election:
            while self.running():
                if self._follower.caught_up and self._elected(election, 0.2):
                    self._serve_term(election)
                else:
                    self.stopping.wait(0.1)

    def _elected(self, election: Election, wait: float = 0) -> bool:
        return election.is_won(wait) and self.running()

    def _serve_term(self, election: Election) -> None:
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

    def _learn(self, election: Election, stack: ExitStack) -> None:
        topics = self.topics
        writer = Writer(self.kafka, "learner")
        self._read_log_to_end(election)
        identity = f"{self._follower.log_id} {topics.id(topics.decisions)}"
        ledger = stack.enter_context(closing(Ledger(self._ledger_path, identity, self._window)))
        logged = stack.enter_context(closing(LoggedDecisions(self.kafka, topics.decisions.name, ledger)))
        group = labels_group(self._follower.log_id)
        # What has aged out since this ledger was last used is no loss: other learners have read it.
        starts = {p: max(oldest, ledger.offsets.get(p, 0)) for p, oldest in topics.starts(topics.decisions).items()}
        decisions = stack.enter_context(topics.reading(topics.decisions, "ledger", starts))
        committed = topics.committed(group, topics.labels, topics.partitions(topics.labels), stable=True)
        labels = stack.enter_context(topics.reading(topics.labels, group, committed))
        self._inputs = {"labels": (topics.labels, labels), "decisions": (topics.decisions, decisions)}
        metrics.learner_active.set(1)
        log.info("this worker is now the learner")

        next_save, next_renewal = time.monotonic() + _SAVE_SECONDS, time.monotonic() + _RENEWAL_SECONDS
        published, held, backlog = None, list[Incoming](), dict[int, int]()
        while self._elected(election):
            if not held and (held := list(labels.read(_LABEL_BATCH, 0))):
                backlog = topics.ends(topics.decisions)
                decisions.start(list(backlog), {})
            seen = list(
                _ledger_rows(decisions.read(_DECISION_BATCH, 0 if held and decisions.reached(backlog) else 0.05))
            )
            ledger.add(seen)
            records, held = (held, []) if decisions.reached(backlog) else ([], held)
            renewing = time.monotonic() > next_renewal
            if self._merge(
                records,
                seen,
                logged,
                writer,
                labels.progress(labels.positions) if records or (renewing and not held) else None,
            ):
                self._read_log_to_end(election)
            if not held and len(records) < _LABEL_BATCH and (rehearsed := self._rehearsal.step()):
                writer.write(self._as_log_records(rehearsed))
                self._read_log_to_end(election)
            if renewing:
                next_renewal = time.monotonic() + _RENEWAL_SECONDS
            if time.monotonic() > next_save:
                # A backlog of labels may still need decisions that stream time has passed.
                if not held and labels.reached(topics.ends(topics.labels)):
                    ledger.expire(now_ms=round(time.time() * 1000))
                ledger.commit()
                if (model := self._follower.replica.model) is not published:
                    published, summary = model, summarise(self._follower.replica)
                    writer.write(
                        [KeyValueTopic(topics, topics.summary).entry("model", **summary, written_at=time.time())]
                    )
                for topic, reader in self._inputs.values():
                    reader.start(topics.partitions(topic), {})
                next_save = time.monotonic() + _SAVE_SECONDS
        ledger.commit()

    def _merge(
        self,
        records: list[Incoming],
        seen: list[LedgerRow],
        logged: LoggedDecisions,
        writer: Writer,
        progress: Progress | None,
    ) -> bool:
        """Logs what these labels and decisions change, and says whether it wrote anything."""
        labels, rejected = _parse_labels(records)
        labelled = self._follower.replica.records.get({row.event_id for row in seen})
        new = logged.at([row.place for row in seen if row.event_id in labelled])
        updates, ambiguous = self._joiner.merge([(label, v) for v, (label, _) in labels.items()], logged, new)
        rejected += [(labels[version][1], error) for version, error in ambiguous.items()]
        if not (updates or progress):
            return False
        output = self._as_log_records(updates)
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

    def _as_log_records(self, updates: Iterable[Update]) -> list[Outgoing]:
        return [Outgoing(self._follower.log.name, u.event_id.encode(), u.to_json(), partition=0) for u in updates]

    def _read_log_to_end(self, election: Election) -> None:
        end = self.topics.ends(self._follower.log, settled=False)[0]
        while not self._follower.wait_for(end, 1):
            if not self._elected(election):
                raise Reconnect("no longer the learner")

    def _step_down(self) -> None:
        self._inputs = {}
        self._rehearsal.stop()
        metrics.learner_active.set(0)

    def notices(self) -> Iterator[Problem]:
        return self._rehearsal.notices()

    def measure(self) -> None:
        lags = dict.fromkeys(("labels", "decisions"), 0)
        for name, (topic, reader) in self._inputs.items():
            lags[name] = sum(max(0, end - reader.positions.get(p, 0)) for p, end in self.topics.ends(topic).items())
        for name, lag in lags.items():
            metrics.learner_lag.labels(name).set(lag)


def _ledger_rows(records: Iterator[Incoming]) -> Iterator[LedgerRow]:
    """Decisions are keyed by `event_id`, so none has to be parsed until a label asks for it."""
    for record in records:
        event_id = (record.key or b"").decode(errors="replace")
        yield LedgerRow(event_id, record.timestamp_ms, Place(record.partition, record.offset))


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
