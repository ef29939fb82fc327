"""A small map from keys to JSON objects, kept on a compacted topic."""

from typing import Any

import orjson

from streamer.errors import Stop
from streamer.kafka.topics import Topic, Topics
from streamer.kafka.writer import Outgoing

SCHEMA_VERSION = 1


class KeyValueTopic:
    def __init__(self, topics: Topics, topic: Topic) -> None:
        self._topics = topics
        self.topic = topic

    def entry(self, key: str, **facts: Any) -> Outgoing:
        return Outgoing(self.topic.name, key.encode(), orjson.dumps({"schema_version": SCHEMA_VERSION, **facts}))

    def read(self) -> dict[str, dict[str, Any]]:
        """The latest facts under each key, in the order that the keys were first written."""
        if self.topic.name not in self._topics.existing():
            return {}
        with self._topics.reading(self.topic, "notebook") as reader:
            latest = {r.key: r.value for r in reader.read_to(self._topics.ends(self.topic, settled=False))}
        entries = {key.decode(): orjson.loads(value) for key, value in latest.items() if key and value}
        if any(facts["schema_version"] > SCHEMA_VERSION for facts in entries.values()):
            raise Stop(f"{self.topic.name} was written by a later release; upgrade this one.")
        return entries
