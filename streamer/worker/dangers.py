"""Topic settings that endanger the guarantees."""

from collections.abc import Iterator

from streamer.errors import Stop
from streamer.settings import Settings
from streamer.worker.topics import DAY_MS, Topic, Topics


def check_log(topics: Topics, log: Topic) -> None:
    if problem := next(_of_log(topics, log), None):
        raise Stop(problem)


def dangers(topics: Topics, settings: Settings, log: Topic) -> Iterator[str]:
    cluster = topics.kafka.admin.list_topics(timeout=10)
    days_needed = {topics.labels.name: float("inf"), topics.decisions.name: settings.worker.join_window_days}
    for topic in (topics.events, topics.labels, topics.decisions, topics.dead_letters, log):
        if topic.name not in cluster.topics:
            yield f"{topic.name} does not exist, or is hidden by ACLs."
            continue
        config = topics.config(topic)
        if topic is log:
            yield from _of_log(topics, log)
        elif "compact" in config.get("cleanup.policy", ""):
            yield f"{topic.name} is compacted, so records can vanish unread. Set cleanup.policy=delete."
        if (needed := days_needed.get(topic.name)) and _days_kept(config) < needed:
            wanted = "-1" if topic is topics.labels else f"over {needed * DAY_MS:.0f}"
            yield f"{topic.name} deletes records too soon. Set retention.ms to {wanted} and retention.bytes to -1."
        if config.get("unclean.leader.election.enable") == "true":
            yield f"{topic.name} allows unclean leader election, which loses committed records. Turn it off."
        replicas = (len(partition.replicas) for partition in cluster.topics[topic.name].partitions.values())
        if len(cluster.brokers) > 2 and min(*replicas, int(config.get("min.insync.replicas", 2))) < 2:
            yield f"{topic.name} can lose records with one broker. Give it 3 replicas and min.insync.replicas=2."


def _of_log(topics: Topics, log: Topic) -> Iterator[str]:
    if len(topics.partitions(log)) != 1:
        yield f"{log.name} must have exactly one partition. Delete it, and the worker creates it."
    if _days_kept(topics.config(log)) < float("inf"):
        yield f"{log.name} would lose the model as it ages. Set its cleanup.policy to compact."


def _days_kept(config: dict[str, str]) -> float:
    """A limit in bytes promises no time at all."""
    if "delete" not in config.get("cleanup.policy", ""):
        return float("inf")
    if int(config["retention.bytes"]) >= 0:
        return 0
    return int(config["retention.ms"]) / DAY_MS if int(config["retention.ms"]) >= 0 else float("inf")
