"""A deployment's state, in its Kafka topics. `Store` says what each method does."""

import time
from collections.abc import Iterator

from streamer.errors import Stop
from streamer.kafka.backlog import unlabelled
from streamer.kafka.decisions import decisions_in, latest_decision
from streamer.kafka.generations import log_of, newest_log
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.positions import labelers_positions
from streamer.kafka.student_topic import StudentTopic
from streamer.kafka.topic_checks import topic_warnings
from streamer.kafka.topics import Topics
from streamer.learning.replica import Entry
from streamer.records.decisions import Decision
from streamer.records.period import Period
from streamer.settings import Settings
from streamer.stores.interface import Log, Summary
from streamer.student.certificate import Certificate
from streamer.worker.follower import as_entry
from streamer.worker.monitor.watchdog import REPORT_SECONDS, WORKER_PREFIX
from streamer.worker.trainer.role import SUMMARY_KEY


class KafkaStore:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._topics = Topics(settings)

    def decisions(self, period: Period) -> Iterator[Decision]:
        return decisions_in(self._topics, period)

    def latest_decision(self, event_id: str) -> Decision | None:
        return latest_decision(self._topics, event_id)

    def log(self, generation: str) -> Log:
        topics = self._topics
        topic = log_of(topics, generation)
        ends = topics.ends(topic)

        def read_from(offset: int) -> Iterator[Entry]:
            with topics.reading(topic, "explain", {0: offset}) as reader:
                yield from map(as_entry, reader.read_to(ends))

        return Log(topics.id(topic), ends[0], read_from)

    def summary(self) -> Summary:
        stored = KeyValueTopic(self._topics, self._topics.summary).read()
        reports = (facts for key, facts in stored.items() if key.startswith(WORKER_PREFIX))
        running = [facts for facts in reports if time.time() - facts["written_at"] < 3 * REPORT_SECONDS]
        return Summary(stored.get("model"), stored.get(SUMMARY_KEY), running)

    def student(self) -> tuple[bytes, Certificate]:
        topics = self._topics
        found = StudentTopic()
        if topics.students.name in topics.existing():
            with topics.reading(topics.students, "export") as reader:
                for record in reader.read_to(topics.ends(topics.students)):
                    found.apply(record.key or b"", record.value)
        if not (found.packed and found.certificate):
            raise Stop(f"{topics.students.name} holds no student yet. Set student.enabled, and see `streamer status`.")
        if found.intact != found.certificate.student:
            raise Stop("a student is being published. Try again in a minute.")
        return found.packed, found.certificate

    def backlog(self) -> dict[int, int]:
        topics = self._topics
        return unlabelled(topics, labelers_positions(topics, topics.partitions(topics.events)) or {})

    def warnings(self) -> list[str]:
        return list(topic_warnings(self._topics, self._settings, newest_log(self._topics)))
