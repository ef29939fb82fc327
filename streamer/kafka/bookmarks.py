"""Lasting copies of a consumer group's offsets, which Kafka itself forgets after a week with no consumer.

They are kept in the summary topic. An offset that the group does have always wins, so an operator's reset holds.
"""

import time
from collections.abc import Mapping
from typing import NamedTuple

from streamer.kafka.broker_view import Topic
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.topics import Topics
from streamer.kafka.writer import Outgoing


class Bookmark(NamedTuple):
    offset: int
    written_ms: int


class Bookmarks:
    """One group's bookmarks in one topic, by partition."""

    def __init__(self, topics: Topics, group: str, topic: Topic) -> None:
        self._summary = KeyValueTopic(topics, topics.summary)
        self._prefix = f"position/{group}/{topic.name}/"
        self._topic_id = topics.id(topic)

    def entries(self, offsets: Mapping[int, int]) -> list[Outgoing]:
        """Return the records that store these offsets."""
        facts = {"topic_id": self._topic_id, "written_ms": int(1000 * time.time())}
        return [
            self._summary.entry(f"{self._prefix}{partition}", offset=offset, **facts)
            for partition, offset in offsets.items()
        ]

    def read(self) -> dict[int, Bookmark] | None:
        """Return None if none was ever stored. Those of a topic that has since been recreated are left out."""
        stored = {key: facts for key, facts in self._summary.read().items() if key.startswith(self._prefix)}
        if not stored:
            return None
        return {
            int(key.removeprefix(self._prefix)): Bookmark(facts["offset"], facts["written_ms"])
            for key, facts in stored.items()
            if facts["topic_id"] == self._topic_id
        }
