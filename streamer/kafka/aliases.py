"""Notes, once for a deployment, under which settings its outcomes and certificate from an earlier release count."""

from streamer.kafka.broker_view import Topic
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.sender import Sender
from streamer.kafka.topics import Topics
from streamer.keys.earlier import aliases_for
from streamer.settings import Settings

_KEY = "aliases"


def aliases_of(topics: Topics, log: Topic, settings: Settings, generation: str, *, adopt: bool) -> dict[str, str]:
    """Return the deployment's aliases for `Keys`. With `adopt`, the first worker to find none stores its own."""
    # The log is looked at first. If it has records and there is no note after that, an earlier release wrote them.
    has_records = any(topics.ends(log, settled=False).values())
    summary = KeyValueTopic(topics, topics.summary)
    stored = summary.read()
    if _KEY in stored:
        return dict(stored[_KEY]["names"])
    names = aliases_for(settings, generation) if has_records or "student" in stored else {}
    if adopt:
        sender = Sender(topics.kafka, topics.summary.name)
        sender.send(_KEY, summary.entry(_KEY, names=names).value or b"")
        sender.flush()
    return names
