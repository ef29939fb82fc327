"""Follows `student-models`, and gives the pipeline the student that may answer.

Invariant: without a recent certificate for this worker's own settings, and the very student that it names, every event
is asked. So whatever becomes of the trainer or its topic costs calls, and never labels.
"""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import structlog

from streamer.engine.request import Request
from streamer.kafka.student_topic import StudentTopic
from streamer.kafka.topics import Topics
from streamer.keys import Keys
from streamer.settings import Settings
from streamer.student.certificate import CERTIFICATE_SECONDS, Certificate
from streamer.student.model import Student
from streamer.student.network import Architecture
from streamer.student.router import Serving
from streamer.worker.monitor import metrics
from streamer.worker.monitor.student import publish_student
from streamer.worker.role import Problem, Role

log = structlog.get_logger()


class Published(NamedTuple):
    """The topic as of an offset."""

    offset: int = -1
    certificate: Certificate | None = None
    student: Student | None = None
    packed: bytes | None = None
    intact: str | None = None
    chunk_keys: frozenset[bytes] = frozenset()


class StudentFollower(Role):
    name = "students"

    def __init__(self, settings: Settings, topics: Topics, keys: Keys, architecture: Architecture) -> None:
        super().__init__(settings, topics)
        self.published = Published()
        self._architecture = architecture
        self._blank = Certificate(reference=keys.certificate, written_at=time.time())
        self._topic_id = topics.id(topics.students)

    def serve(self) -> None:
        topic, start_line = StudentTopic(), self.topics.ends(self.topics.students)[0]
        with self.topics.reading(self.topics.students, "students") as reader:
            while self.running():
                for record in reader.read(16, 0.2):
                    metrics.students_refused.inc(not topic.apply(record.key or b"", record.value))
                if (offset := reader.positions.get(0, 0)) >= start_line:  # older students are not worth loading
                    keys = frozenset(topic.chunk_keys)
                    self.published = Published(
                        offset, topic.certificate, self._student(topic), topic.packed, topic.intact, keys
                    )

    def _student(self, topic: StudentTopic) -> Student | None:
        if not topic.packed or topic.packed is self.published.packed:
            return self.published.student
        try:
            student = Student(topic.packed, self._architecture)
        except Exception as error:  # model loaders have no error type of their own
            metrics.students_refused.inc()
            log.error("cannot load the student, so the LLM is asked", error=type(error).__name__)
            return None
        log.info("student loaded", version=student.version)
        return student

    async def serving(self, batch: Sequence[Request]) -> Serving:
        return self._serving()

    def _serving(self) -> Serving:
        _, certificate, student, *_ = self.published
        if not certificate or certificate.reference != self._blank.reference:
            return Serving(self._blank)
        is_recent = time.time() - certificate.written_at < CERTIFICATE_SECONDS
        is_ours = certificate.promise == self.settings.skip.disagreement
        if is_recent and is_ours and student and student.version == certificate.student:
            return Serving(certificate, student)
        return Serving(certificate.model_copy(update={"check_chance": 1.0}))

    def measure(self) -> None:
        self.topics.ensure(self.topics.students)
        if (topic_id := self.topics.id(self.topics.students)) != self._topic_id:
            self._topic_id, self.published = topic_id, Published()
            self.reconnect(f"{self.topics.students.name} was recreated")
        publish_student(self._serving(), self.settings.skip.disagreement)

    def notices(self) -> Iterator[Problem]:
        certificate = self.published.certificate or self._blank
        if time.time() - certificate.written_at > CERTIFICATE_SECONDS:
            yield Problem(
                "notice", "no trainer is certifying students, so the LLM is asked. Run one with --role trainer"
            )
        elif certificate is not self._blank and (certificate.reference, certificate.promise) != (
            self._blank.reference,
            self.settings.skip.disagreement,
        ):
            yield Problem("notice", "the trainer has other settings, so the LLM is asked. Give it this worker's")
