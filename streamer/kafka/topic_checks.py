"""Topic settings that endanger the guarantees."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException

from streamer.errors import Stop
from streamer.kafka.topics import DAY_MS, Topic, Topics
from streamer.settings import Settings

MISSING = "does not exist, or is hidden by ACLs."


def check_log(topics: Topics, log: Topic) -> None:
    check_partitions(topics, log)
    with suppress(KafkaException):  # `topic_warnings` reports settings that cannot be read
        if problem := _ages(log, topics.config(log)):
            raise Stop(problem)


def check_partitions(topics: Topics, log: Topic) -> None:
    """Workers use only the first. Others do no harm unless something has written to them."""
    if strays := [partition for partition, end in topics.ends(log, settled=False).items() if partition and end]:
        raise Stop(
            f"{log.name} must have exactly one partition, and partition {strays[0]} has records that go unread. "
            "Stop the workers and delete the topic: they rebuild it from expert-labels."
        )


def topic_warnings(topics: Topics, settings: Settings, log: Topic) -> Iterator[str]:
    cluster = topics.metadata()
    days_needed = {topic.name: float("inf") for topic in topics.label_sources}
    days_needed[topics.decisions.name] = settings.worker.join_window_days
    unread = defaultdict(list)
    for topic in (topics.events, *topics.label_sources, topics.decisions, topics.dead_letters, log):
        if topic.name not in cluster.topics:
            yield f"{topic.name} {MISSING}"
            continue
        partitions, config = cluster.topics[topic.name].partitions.values(), {}
        try:
            config = topics.config(topic)
        except KafkaException as failure:
            denied = failure.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
            unread["grant DescribeConfigs" if denied else failure.args[0].str()].append(topic.name)
        if topic is log:
            yield from filter(None, [_ages(log, config)])
            if len(partitions) > 1:
                yield f"{log.name} should have exactly one partition. Workers use only the first."
        elif "compact" in config.get("cleanup.policy", ""):
            yield f"{topic.name} is compacted, so records can vanish unread. Set cleanup.policy=delete."
        if (needed := days_needed.get(topic.name)) and _days_kept(config) < needed:
            wanted = "-1" if topic in topics.label_sources else f"over {needed * DAY_MS:.0f}"
            yield f"{topic.name} deletes records too soon. Set retention.ms to {wanted} and retention.bytes to -1."
        if config.get("unclean.leader.election.enable") == "true":
            yield f"{topic.name} allows unclean leader election, which loses committed records. Turn it off."
        replicas = (len(partition.replicas) for partition in partitions)
        if len(cluster.brokers) > 2 and min(*replicas, int(config.get("min.insync.replicas", 2))) < 2:
            yield f"{topic.name} can lose records with one broker. Give it 3 replicas and min.insync.replicas=2."
    for cause, names in unread.items():
        yield f"the settings of {', '.join(names)} cannot be read, so they are unchecked: {cause}."


def _ages(log: Topic, config: dict[str, str]) -> str | None:
    if _days_kept(config) < float("inf"):
        return f"{log.name} would lose the model as it ages. Set its cleanup.policy to compact."
    return None


def _days_kept(config: dict[str, str]) -> float:
    """A limit in bytes promises no time at all."""
    if "delete" not in config.get("cleanup.policy", ""):
        return float("inf")
    if int(config["retention.bytes"]) >= 0:
        return 0
    return int(config["retention.ms"]) / DAY_MS if int(config["retention.ms"]) >= 0 else float("inf")
