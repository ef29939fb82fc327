"""Membership of a consumer group: to share a topic's partitions, or to elect one worker."""

from collections.abc import Callable, Mapping, Sequence

import structlog
from confluent_kafka import Consumer, TopicPartition

from streamer.kafka.clients import LABELERS, Kafka
from streamer.kafka.positions import labelers_positions
from streamer.kafka.reader import Reader
from streamer.kafka.topics import Topics
from streamer.kafka.writer import Outgoing, Progress

log = structlog.get_logger()


class GroupReader(Reader):
    """Reads the input partitions that the labelers' group assigns. The callbacks run inside `read`.

    Invariant: offsets are committed under the membership of the last assignment. Fresher metadata could be that of a
    member that has just been expelled, which the broker does not check.
    """

    def __init__(
        self,
        topics: Topics,
        on_assigned: Callable[[dict[int, int]], None],
        on_revoked: Callable[[list[int]], None],
    ) -> None:
        super().__init__(topics.kafka, topics.events.name, LABELERS)
        self._topics = topics
        self._on_assigned, self._on_revoked = on_assigned, on_revoked
        self._membership: object = None
        self._paused: set[int] = set()
        self._consumer.subscribe([self.topic], on_assign=self._assigned, on_revoke=self._revoked)

    def set_paused(self, partition: int, paused: bool) -> None:
        (self._consumer.pause if paused else self._consumer.resume)([TopicPartition(self.topic, partition)])
        (self._paused.add if paused else self._paused.discard)(partition)

    def progress(self, offsets: Mapping[int, int], bookmarks: Sequence[Outgoing] = ()) -> Progress:
        return super().progress(offsets, bookmarks)._replace(membership=self._membership)

    def _assigned(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        self._membership = consumer.consumer_group_metadata()
        if not (partitions := [place.partition for place in places]):
            return
        starts = self._starts(partitions)
        self._on_assigned(starts)
        self.positions.update(starts)
        consumer.incremental_assign([TopicPartition(self.topic, *start) for start in starts.items()])
        log.info("partitions assigned", partitions=partitions, offsets=starts)

    def _starts(self, partitions: list[int]) -> dict[int, int]:
        topics = self._topics
        known = labelers_positions(topics, partitions, stable=True) or {}
        oldest, ends = topics.starts(topics.events), topics.ends(topics.events, settled=False)
        if beyond := [partition for partition in partitions if known.get(partition, 0) > ends[partition]]:
            log.error("partitions are shorter than their committed offsets; reading them anew", partitions=beyond)
        return {p: known[p] if p in known and p not in beyond else oldest[p] for p in partitions}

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
