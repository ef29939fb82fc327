"""A deployment's state, in its Kafka topics. `Store` says what each method does."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from streamer.errors import Stop
from streamer.kafka.aliases import aliases_of
from streamer.kafka.backlog import unlabelled
from streamer.kafka.broker_view import Topic
from streamer.kafka.decisions import decisions_in, latest_decision
from streamer.kafka.generations import labels_group, log_in_use, log_of
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.labels import LabelReader, refused_labels, sent_labels
from streamer.kafka.positions import labelers_positions
from streamer.kafka.sender import Sender
from streamer.kafka.student_topic import StudentTopic
from streamer.kafka.topic_checks import topic_warnings
from streamer.kafka.topics import Topics
from streamer.learning.judging import Versioned
from streamer.learning.standing import LabelNews
from streamer.learning.updates import Entry
from streamer.records.decisions import Decision, ReviewRequest
from streamer.records.events import ExpertLabel
from streamer.records.parsing import encode
from streamer.records.period import Period
from streamer.settings import Settings
from streamer.stores.interface import Log, Requested, Summary
from streamer.student.certificate import Certificate
from streamer.worker.follower import as_entry
from streamer.worker.monitor.watchdog import running_workers
from streamer.worker.trainer.publisher import SUMMARY_KEY


class KafkaStore:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._topics = Topics(settings)
        self._sender: Sender | None = None  # kept between calls, since a new one takes a while to connect

    def add_labels(self, labels: Iterable[ExpertLabel]) -> None:
        topics = self._topics
        if not self._sender:
            topics.ensure(topics.labels)
        sender = self._sender or Sender(topics.kafka, topics.labels.name)
        self._sender = None  # A sender that fails must not be used again.
        for label in labels:
            sender.send(label.event_id, encode(label))
        sender.flush()
        self._sender = sender

    @contextmanager
    def follow_labels(self) -> Iterator[Callable[[], LabelNews]]:
        """The learner's place is taken before the log's end, so that no label falls between the log and the tail."""
        topics = self._topics
        log = log_in_use(topics)
        with ExitStack() as stack:
            if log.name in topics.existing():
                tail = LabelReader(topics, labels_group(topics.id(log)), stack)
                # The learner's offsets can show as committed a moment before the records of that transaction do.
                logged = self._entries(log, topics.ends(log, settled=False)[0], 0)
            else:
                tail = LabelReader(topics, "labels", stack, resume=False)
                logged = iter(())
            yield lambda: LabelNews(logged, tail.read_to_end())

    def sent_labels(self, event_ids: Container[str]) -> Iterator[Versioned]:
        return ((label, version) for label, version in sent_labels(self._topics) if label.event_id in event_ids)

    def refused_labels(self) -> Iterator[Versioned]:
        with suppress(Stop):  # A worker's ACLs do not let it read dead letters.
            yield from refused_labels(self._topics, self._settings)

    @contextmanager
    def follow_requests(self) -> Iterator[Callable[[], Iterator[Requested]]]:
        topics = self._topics

        def new_requests() -> Iterator[Requested]:
            for record in reader.read_past(topics.ends(topics.reviews)):
                with suppress(ValueError):
                    yield Requested(record.timestamp_ms, ReviewRequest.model_validate_json(record.value or b""))

        with topics.reading(topics.reviews, "review") as reader:
            yield new_requests

    def decisions(self, period: Period) -> Iterator[Decision]:
        return decisions_in(self._topics, period)

    def latest_decision(self, event_id: str) -> Decision | None:
        return latest_decision(self._topics, event_id)

    def log(self, generation: str) -> Log:
        topic = log_of(self._topics, generation)
        end = self._topics.ends(topic)[0]
        aliases = aliases_of(self._topics, topic, self._settings, generation, adopt=False)
        return Log(self._topics.id(topic), end, aliases, partial(self._entries, topic, end))

    def _entries(self, log: Topic, end: int, start: int) -> Iterator[Entry]:
        with self._topics.reading(log, "log", {0: start}) as reader:
            yield from map(as_entry, reader.read_to({0: end}))

    def summary(self) -> Summary:
        stored = KeyValueTopic(self._topics, self._topics.summary).read()
        return Summary(stored.get("model"), stored.get(SUMMARY_KEY), running_workers(stored))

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
        return list(topic_warnings(self._topics, self._settings, log_in_use(self._topics)))
