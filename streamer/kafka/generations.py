"""Each embedder has a log of its own. The first is `model-updates`; later ones are copies of it, re-embedded."""

from streamer.kafka.broker_view import Topic
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.topics import Topics


def labels_group(log_id: str) -> str:
    """Progress through `expert-labels` belongs to one log: a new log replays them all."""
    return f"labels-for-{log_id}"


def log_index(topics: Topics) -> KeyValueTopic:
    return KeyValueTopic(topics, topics.compacted("model-updates.index"))


def log_copy(topics: Topics, generation: str) -> Topic:
    return topics.compacted(f"model-updates.{generation}")


def log_of(topics: Topics, generation: str) -> Topic:
    return log_copy(topics, generation) if generation in log_index(topics).read() else topics.log


def newest_log(topics: Topics) -> Topic:
    return next((log_copy(topics, generation) for generation in reversed(log_index(topics).read())), topics.log)
