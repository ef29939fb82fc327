"""Topic settings that endanger the guarantees."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import structlog
from confluent_kafka import KafkaError, KafkaException

from streamer.errors import Stop
from streamer.kafka.broker_view import Topic
from streamer.kafka.topics import DAY_MS, Topics
from streamer.settings import Settings

MISSING = "does not exist, or is hidden by ACLs."
EXPIRES = "deletes records too soon."


def keep_for_ever(topics: Topics) -> None:
    """Stop our topics from expiring what they alone hold. A producer that creates one gives it the broker's seven days.

    Where that is not allowed, a first start stops. A deployment that has run goes on, since its owner would lose more
    by an outage, and `topic_warnings` keeps telling them.
    """
    for topic in expiring(topics):
        refusal = topics.reconfigure(topic)
        if not refusal:
            structlog.get_logger().info("set the topic to keep its records", topic=topic.name, **topic.config)
        elif not any(topics.ends(topics.summary, settled=False).values()):
            raise Stop(f"{_how_to_keep(topics, topic)} (This worker may not: {refusal.name()}.)")


def expiring(topics: Topics) -> Iterator[Topic]:
    """Yield those of our topics that must keep their records, and are known not to."""
    for topic in (topics.labels, topics.summary):
        with suppress(KafkaException):  # `topic_warnings` reports topics that are missing or cannot be read
            if _days_kept(topics.config(topic)) < float("inf"):
                yield topic


def _how_to_keep(topics: Topics, topic: Topic) -> str:
    server = topics.kafka.settings.bootstrap_servers
    config = ",".join(f"{name}={value}" for name, value in topic.config.items())
    return (
        f"{topic.name} {EXPIRES} Run `kafka-configs.sh --bootstrap-server {server} --alter "
        f"--entity-type topics --entity-name {topic.name} --add-config {config}`."
    )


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
    days_needed = {topic.name: float("inf") for topic in topics.their_labels}
    days_needed[topics.decisions.name] = settings.worker.join_window_days
    yield from (_how_to_keep(topics, topic) for topic in expiring(topics))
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
            wanted = "-1" if topic in topics.their_labels else f"over {needed * DAY_MS:.0f}"
            yield f"{topic.name} {EXPIRES} Set retention.ms to {wanted} and retention.bytes to -1."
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
