"""Stands for election as the trainer. One is active at a time, and the rest stand by.

Invariants:
- A term starts by fencing the last trainer, and goes on from its last certificate.
- Training runs on a thread of its own. This one keeps reading the checks meanwhile, so an alarm never waits for it.
- A certificate is dated by the decisions that have been read, so it lapses if this trainer falls behind.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing

import structlog
from more_itertools import batched

from streamer.errors import Stop
from streamer.kafka.clients import TRAINERS
from streamer.kafka.decisions import read_decision
from streamer.kafka.errors import Reconnect, Redo
from streamer.kafka.groups import Election
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.reader import Reader
from streamer.kafka.student_topic import CERTIFICATE, student_records
from streamer.kafka.writer import Outgoing, Writer
from streamer.student.certificate import Certificate
from streamer.student.supervisor import Supervisor
from streamer.student.training import Product, Training
from streamer.worker.follower import Follower
from streamer.worker.monitor import metrics
from streamer.worker.role import Problem, Role
from streamer.worker.trainer.follower import StudentFollower

log = structlog.get_logger()

SUMMARY_KEY = "student"
_DECISIONS_PER_ANSWER = 5  # how far back a new term reads, to fill its window
_RENEWAL_SECONDS = 10
_RETRY_SECONDS = 600
_CHUNKS_PER_WRITE = 8  # a whole student could outlast a transaction's time-out


class Trainer(Role):
    name = "trainer"

    def __init__(self, follower: Follower, students: StudentFollower, training: Training) -> None:
        super().__init__(follower.settings, follower.topics)
        self._follower, self._students, self._training = follower, students, training
        self._thread = ThreadPoolExecutor(1, "training")
        self._failure: str | None = None

    def serve(self) -> None:
        with closing(Election(self.kafka, self.topics.students.name, TRAINERS)) as self._election:
            while self.running():
                if self._follower.caught_up and self._election.is_won(0.2):
                    self._serve_term()
                else:
                    self.stopping.wait(0.1)

    def _serve_term(self) -> None:
        self._term_over = threading.Event()
        try:
            self._open()
            ends, starts = self.topics.ends(self.topics.decisions), self.topics.starts(self.topics.decisions)
            back = _DECISIONS_PER_ANSWER * self.settings.student.window // len(ends)
            offsets = {partition: max(starts[partition], end - back) for partition, end in ends.items()}
            with self.topics.reading(self.topics.decisions, "trainer", offsets) as reader:
                metrics.trainer_active.set(1)
                log.info("this worker is now the trainer")
                while self.running() and self._election.is_won():
                    self._turn(reader, ends)
        except Redo as error:
            raise Reconnect(str(error)) from None
        finally:
            self._term_over.set()
            metrics.trainer_active.set(0)

    def _open(self) -> None:
        self._writer = Writer(self.kafka, "trainer")
        self._await_topic()
        _, last, student, self._packed, *_ = self._students.published
        self._supervisor = Supervisor(self.settings, self._follower.replica.keys, last, student)
        self._work: Future[Product] | None = None
        self._written: Certificate | None = None
        self._next_renewal = self._next_training = 0.0

    def _await_topic(self) -> None:
        end = self.topics.ends(self.topics.students, settled=False)[0]
        while self._students.published.offset < end:
            if not (self.running() and self._election.is_won(0.05)):
                raise Reconnect("no longer the trainer")

    def _turn(self, reader: Reader, history: dict[int, int]) -> None:
        """`history` is where the partitions ended when the term began."""
        records = list(reader.read(500, 0.1))
        for record in records:
            if decision := read_decision(record, self.topics.codec):
                is_old = record.offset < history.get(record.partition, 0)
                (self._supervisor.remember if is_old else self._supervisor.observe)(decision)
        if reader.reached(history):
            self._advance_work()
            read_up_to = min([time.time(), *(record.timestamp_ms / 1000 for record in records)])
            self._certify(self._supervisor.certificate(read_up_to), reader)

    def _advance_work(self) -> None:
        if self._work and self._work.done():
            work, self._work = self._work, None
            self._finish(work)
        may_train = time.monotonic() >= self._next_training  # meanwhile, the last student is still assessed
        if not self._work and (task := self._supervisor.task(time.time(), may_train=may_train)):
            term_over = self._term_over

            def on_step(done: int, total: int) -> None:
                if term_over.is_set():
                    raise CancelledError
                if not done:
                    log.info("training a student", answers=len(task.rows), steps=total)

            self._work = self._thread.submit(self._training.perform, task, on_step)

    def _finish(self, work: Future[Product]) -> None:
        if error := work.exception():  # such as a GPU out of memory, which must not end a worker that also labels
            cause = str(error) if isinstance(error, Stop) else type(error).__name__
            self._failure, self._next_training = f"training failed: {cause}", time.monotonic() + _RETRY_SECONDS
            log.error(self._failure)
            return
        self._supervisor.finish(work.result(), time.time())
        if packed := work.result().packed:
            self._failure, self._packed = None, packed

    def _certify(self, certificate: Certificate, reader: Reader) -> None:
        if certificate.student and self._packed and self._students.published.intact != certificate.student:
            self._publish(self._packed)
        last = self._written
        if last and certificate.routes_as(last) and time.monotonic() < self._next_renewal:
            return
        if last and certificate.alarms > last.alarms:
            log.warning("the checks show drift: the LLM is asked until a student is certified on later answers")
        summary = KeyValueTopic(self.topics, self.topics.summary).entry(SUMMARY_KEY, **certificate.figures())
        self._writer.write([self._record(CERTIFICATE, certificate.to_json()), summary])
        self._written, self._next_renewal = certificate, time.monotonic() + _RENEWAL_SECONDS
        reader.start(self.topics.partitions(self.topics.decisions), {})

    def _publish(self, packed: bytes) -> None:
        for batch in batched(student_records(packed, self._students.published.chunk_keys), _CHUNKS_PER_WRITE):
            if not (self.running() and self._election.is_won()):
                raise Reconnect("no longer the trainer")
            self._writer.write([self._record(key, value) for key, value in batch])
        self._await_topic()
        log.info("student published", version=self._students.published.intact, bytes=len(packed))

    def _record(self, key: bytes, value: bytes | None) -> Outgoing:
        return Outgoing(self.topics.students.name, key, value, partition=0)

    def measure(self) -> None:
        """Its figures travel in the certificate, so every worker has them."""

    def notices(self) -> Iterator[Problem]:
        if self._failure:
            yield Problem("notice", f"{self._failure}. It is tried again every {_RETRY_SECONDS // 60} minutes")
