"""Membership of a consumer group: to share a topic's partitions, or to elect one worker."""

from collections.abc import Callable, Mapping

import structlog
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from streamer.kafka.clients import Kafka
from streamer.kafka.reader import Progress, Reader
from streamer.kafka.topics import Topic, Topics

log = structlog.get_logger()


class GroupReader(Reader):
    """Reads the partitions that the group assigns, each from its committed offset. The callbacks run inside `read`.

    Invariant: offsets are committed under the membership of the last assignment. Fresher metadata could be that of a
    member that has just been expelled, which the broker does not check.
    """

    def __init__(
        self,
        topics: Topics,
        topic: Topic,
        group: str,
        on_assigned: Callable[[dict[int, int]], None],
        on_revoked: Callable[[list[int]], None],
    ) -> None:
        super().__init__(topics.kafka, topic.name, group)
        self._topics, self._topic, self._group = topics, topic, group
        self._on_assigned, self._on_revoked = on_assigned, on_revoked
        self._membership: object = None
        self._paused: set[int] = set()
        self._consumer.subscribe([topic.name], on_assign=self._assigned, on_revoke=self._revoked)

    def set_paused(self, partition: int, paused: bool) -> None:
        (self._consumer.pause if paused else self._consumer.resume)([TopicPartition(self.topic, partition)])
        (self._paused.add if paused else self._paused.discard)(partition)

    def progress(self, offsets: Mapping[int, int]) -> Progress:
        return super().progress(offsets)._replace(membership=self._membership)

    def _assigned(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        self._membership = consumer.consumer_group_metadata()
        if not (partitions := [place.partition for place in places]):
            return
        committed = self._topics.committed(self._group, self._topic, partitions, stable=True)
        ends = self._topics.ends(self._topic, settled=False)
        if beyond := [partition for partition, offset in committed.items() if offset > ends[partition]]:
            log.error("partitions are shorter than their committed offsets; reading them anew", partitions=beyond)
        starts = {partition: offset for partition, offset in committed.items() if partition not in beyond}
        self._on_assigned({partition: starts.get(partition, 0) for partition in partitions})
        self.positions.update(starts)
        consumer.incremental_assign(
            [TopicPartition(self.topic, p, starts.get(p, OFFSET_BEGINNING)) for p in partitions]
        )
        log.info("partitions assigned", partitions=partitions)

    def _revoked(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        partitions = [place.partition for place in places]
        for partition in partitions:
            self.positions.pop(partition, None)
            if partition in self._paused:  # a pause would outlive the assignment
                self.set_paused(partition, False)
        self._on_revoked(partitions)
        log.info("partitions revoked", partitions=partitions)


class Election(Reader):
    """The member that is assigned the topic's first partition has won. Nothing is read from it."""

    def __init__(self, kafka: Kafka, topic: str, group: str) -> None:
        super().__init__(kafka, topic, group)
        self._consumer.subscribe([topic], on_assign=_assign_paused)

    def is_won(self, wait: float = 0) -> bool:
        """It must be asked every few seconds, or the group drops this member."""
        for _ in self.read(10, wait):
            pass
        return any(place.partition == 0 for place in self._consumer.assignment())


def _assign_paused(consumer: Consumer, places: list[TopicPartition]) -> None:
    consumer.incremental_assign(places)
    consumer.pause(places)
