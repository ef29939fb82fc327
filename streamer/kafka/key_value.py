"""A small map from keys to JSON objects, kept on a compacted topic."""

from typing import Any

import orjson

from streamer.errors import Stop
from streamer.kafka.broker_view import Topic
from streamer.kafka.topics import Topics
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
        parsed = {key.decode(errors="replace"): _facts(value) for key, value in latest.items() if key and value}
        entries = {key: facts for key, facts in parsed.items() if facts}
        if any(facts["schema_version"] > SCHEMA_VERSION for facts in entries.values()):
            raise Stop(f"{self.topic.name} was written by a later release; upgrade this one.")
        return entries


def _facts(value: bytes) -> dict[str, Any] | None:
    """Return None for a record that some other program wrote."""
    try:
        facts = orjson.loads(value)
    except ValueError:
        return None
    return facts if isinstance(facts, dict) and isinstance(facts.get("schema_version"), int) else None
