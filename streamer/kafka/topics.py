"""The topics: their names, how they are created, and what the broker says about them."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import structlog
from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
    murmur2,
)
from confluent_kafka.admin import AdminClient, ClusterMetadata, ConfigResource, NewTopic, OffsetSpec, ResourceType

from streamer.errors import Stop
from streamer.kafka.clients import MAX_MESSAGE_BYTES, Kafka
from streamer.kafka.errors import stop_if_denied
from streamer.kafka.inputs import Inputs
from streamer.kafka.reader import Reader
from streamer.kafka.wire.codec import Codec
from streamer.settings import Settings

log = structlog.get_logger()

DAY_MS = 86_400_000
_TIMEOUT = 10.0
_OPEN_TRANSACTION_SECONDS = 45


@dataclass(frozen=True)
class Topic:
    name: str
    partitions: int
    config: dict[str, str]


class GroupMember(NamedTuple):
    id: str
    host: str
    partitions: list[int]


class Topics:
    def __init__(self, settings: Settings, client_id: str = "streamer") -> None:
        self.kafka = Kafka(settings.kafka, client_id)
        prefix, partitions = settings.kafka.prefix, settings.kafka.partitions
        twice_the_window = str(round(2 * settings.worker.join_window_days * DAY_MS))
        self.events = Topic(settings.input.topic or prefix + "query-ad-events", partitions, {})
        self.labels = Topic(prefix + "expert-labels", partitions, {"retention.ms": "-1"})
        theirs = settings.input.label_topic
        self.their_labels = [Topic(theirs, partitions, {})] if theirs and theirs != self.labels.name else []
        self.label_sources = [self.labels, *self.their_labels]
        self.decisions = Topic(prefix + "labeled-events", partitions, {"retention.ms": twice_the_window})
        self.dead_letters = Topic(
            prefix + "dead-letters", 1, {"retention.ms": "-1", "max.message.bytes": str(MAX_MESSAGE_BYTES)}
        )
        self.log = self.compacted("model-updates")
        self.reviews = Topic(prefix + "review-requests", 1, {})
        # Only closed segments are compacted, and `status` reads all of this topic.
        self.summary = Topic(self.log.name + ".summary", 1, {"cleanup.policy": "compact", "segment.ms": "3600000"})
        self.all = [self.events, self.labels, self.decisions, self.dead_letters, self.reviews, self.log, self.summary]
        # Short segments, since each student takes tens of megabytes until it is compacted away.
        self.students = Topic(prefix + "student-models", 1, self.summary.config | {"segment.bytes": str(128 << 20)})
        self.all += [self.students] * settings.trains_student
        self.codec = Codec(settings.registry, self.decisions.name)
        self.inputs = Inputs(settings, self.codec)

    def compacted(self, name: str) -> Topic:
        return Topic(self.kafka.settings.prefix + name, 1, {"cleanup.policy": "compact"})

    @contextmanager
    def reading(self, topic: Topic, group: str, offsets: Mapping[int, int] | None = None) -> Iterator[Reader]:
        """Every partition, from its offset or else its beginning. It joins no group."""
        with closing(Reader(self.kafka, topic.name, group)) as reader:
            reader.start(self.partitions(topic), offsets or {})
            yield reader

    def likely_partitions(self, topic: Topic, key: bytes) -> list[int]:
        """The key's own partition first. It may be in another, if partitions have been added since."""
        partitions = self.partitions(topic)
        return sorted(partitions, key=lambda partition: partition != murmur2(key, len(partitions)))

    def existing(self) -> set[str]:
        return set(self.metadata().topics)

    def metadata(self, topic: str | None = None) -> ClusterMetadata:
        try:
            return self.kafka.admin.list_topics(topic, timeout=_TIMEOUT)
        except KafkaException:
            self.kafka.renew_admin()
            raise

    def _request(self, send: Callable[[AdminClient], Mapping[Any, Future[Any]]]) -> Mapping[Any, Future[Any]]:
        """The futures, all done. A client that has timed out is replaced."""
        admin = self.kafka.admin  # held, since a client that is dropped never finishes its futures
        futures = send(admin)
        _, pending = wait(futures.values(), 2 * _TIMEOUT)
        failures = (future.exception() for future in futures.values())
        if pending or any(failure and failure.args[0].code() == KafkaError._TIMED_OUT for failure in failures):
            self.kafka.renew_admin()
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "the broker did not answer in time"))
        return futures

    def ensure(self, *topics: Topic) -> None:
        existing = self.existing()
        replicas = self.kafka.settings.replication_factor or -1
        missing = [NewTopic(t.name, t.partitions, replicas, config=t.config) for t in topics if t.name not in existing]
        failures = []
        for name, future in self._request(lambda admin: admin.create_topics(missing)).items() if missing else ():
            if not (error := future.exception()):
                log.info("created topic", topic=name)
            elif (code := error.args[0]).code() != KafkaError.TOPIC_ALREADY_EXISTS:
                failures.append(f"{name} ({code.str()})")
        if failures:
            raise Stop(
                f"these topics are missing or hidden, and cannot be created: {', '.join(failures)}. "
                "Create them, or grant access, as docs/operations.md describes."
            )
        deadline = time.monotonic() + _TIMEOUT
        while missing and not self.existing() >= {new.topic for new in missing} and time.monotonic() < deadline:
            time.sleep(0.1)

    def config(self, topic: Topic) -> dict[str, str]:
        wanted = [ConfigResource(ResourceType.TOPIC, topic.name)]
        (future,) = self._request(lambda admin: admin.describe_configs(wanted, request_timeout=_TIMEOUT)).values()
        return {name: entry.value for name, entry in future.result().items()}

    def id(self, topic: Topic) -> str:
        return self.ids(topic)[topic.name]

    def ids(self, *topics: Topic) -> dict[str, str]:
        """A topic that is deleted and made again has a new id."""
        wanted = TopicCollection([topic.name for topic in topics])
        futures = self._request(lambda admin: admin.describe_topics(wanted, request_timeout=_TIMEOUT / 2))
        for name, future in futures.items():
            if failure := future.exception():
                _raise_for(failure.args[0], name)
        return {name: str(future.result().topic_id) for name, future in futures.items()}

    def partitions(self, topic: Topic) -> list[int]:
        metadata = self.metadata(topic.name).topics[topic.name]
        if metadata.error:
            _raise_for(metadata.error, topic.name)
        return sorted(metadata.partitions)

    def ends(self, topic: Topic, *, settled: bool = True) -> dict[int, int]:
        """Where each partition ends: before any open transaction if `settled`, else at its last record."""
        level = IsolationLevel.READ_COMMITTED if settled else IsolationLevel.READ_UNCOMMITTED
        return self._offsets(topic, OffsetSpec.latest(), level)  # type: ignore[no-untyped-call]

    def starts(self, topic: Topic) -> dict[int, int]:
        return self._offsets(topic, OffsetSpec.earliest(), IsolationLevel.READ_COMMITTED)  # type: ignore[no-untyped-call]

    def first_since(self, topic: Topic, moment: datetime) -> dict[int, int]:
        """In each partition, the first record of that time or later; or its end."""
        spec = OffsetSpec.for_timestamp(int(1000 * moment.timestamp()))
        ends, found = self.ends(topic), self._offsets(topic, spec, IsolationLevel.READ_COMMITTED)
        return {partition: offset if offset >= 0 else ends[partition] for partition, offset in found.items()}

    def _offsets(self, topic: Topic, spec: OffsetSpec, level: IsolationLevel) -> dict[int, int]:
        wanted = {TopicPartition(topic.name, partition): spec for partition in self.partitions(topic)}
        deadline = time.monotonic() + _TIMEOUT
        while True:
            futures = self._request(
                lambda admin: admin.list_offsets(wanted, isolation_level=level, request_timeout=_TIMEOUT)
            )
            # A partition that is new, or changing leader, fails for a moment.
            if not any(future.exception() for future in futures.values()) or time.monotonic() > deadline:
                return {place.partition: future.result().offset for place, future in futures.items()}
            time.sleep(0.2)

    def members(self, group: str) -> list[GroupMember]:
        (future,) = self._request(lambda admin: admin.describe_consumer_groups([self.kafka.name(group)])).values()
        if (error := future.exception()) and error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
            return []
        return sorted(
            GroupMember(
                one.client_id, one.host.lstrip("/"), sorted(p.partition for p in one.assignment.topic_partitions)
            )
            for one in future.result().members
        )

    def committed(self, group: str, topic: Topic, partitions: Iterable[int], *, stable: bool = False) -> dict[int, int]:
        """With `stable`, it waits for the transaction that a killed worker may have left open."""
        places = [TopicPartition(topic.name, partition) for partition in partitions]
        request = ConsumerGroupTopicPartitions(self.kafka.name(group), places)
        deadline = time.monotonic() + _OPEN_TRANSACTION_SECONDS
        while True:
            (future,) = self._request(
                lambda admin: admin.list_consumer_group_offsets(
                    [request], require_stable=stable, request_timeout=_TIMEOUT
                )
            ).values()
            failure = future.exception()
            found = [] if failure else future.result().topic_partitions
            if not (error := failure.args[0] if failure else next((p.error for p in found if p.error), None)):
                return {place.partition: place.offset for place in found if place.offset >= 0}
            if error.code() != KafkaError.UNSTABLE_OFFSET_COMMIT or time.monotonic() > deadline:
                raise KafkaException(error)
            time.sleep(0.2)


def _raise_for(error: KafkaError, topic: str) -> NoReturn:
    stop_if_denied(error, f"to describe {topic}")
    if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
        raise Stop(f"the topic {topic} does not exist. Check kafka.prefix, or start a worker, which creates it.")
    raise KafkaException(error)
