"""What Kafka knows about a deployment."""

import time
from typing import Any

from streamer.kafka.backlog import unlabelled
from streamer.kafka.generations import newest_log
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.positions import labelers_positions
from streamer.kafka.topic_checks import topic_warnings
from streamer.kafka.topics import Topics
from streamer.settings import Settings
from streamer.worker.monitor.watchdog import REPORT_SECONDS, WORKER_PREFIX
from streamer.worker.trainer.role import SUMMARY_KEY

Facts = dict[str, Any]


def status(settings: Settings) -> Facts:
    topics = Topics(settings)
    lags = unlabelled(topics, labelers_positions(topics, topics.partitions(topics.events)) or {})
    summary = KeyValueTopic(topics, topics.summary).read()
    reports = (facts for key, facts in summary.items() if key.startswith(WORKER_PREFIX))
    workers = [facts for facts in reports if time.time() - facts["written_at"] < 3 * REPORT_SECONDS]
    return {
        "schema_version": 1,
        "lag": {"total": sum(lags.values()), "by_partition": {str(partition): lag for partition, lag in lags.items()}},
        "labelers": _members(workers, "labeler"),
        "learners": _members(workers, "learner"),
        "workers": workers,
        "model": _model(summary.get("model", {}), workers),
        "student": summary.get(SUMMARY_KEY),
        "warnings": list(topic_warnings(topics, settings, newest_log(topics))),
    }


def _members(workers: list[Facts], role: str) -> list[Facts]:
    """Return the workers in a role, by their own reports. A killed one is listed until its report is too old."""
    members = [{"id": worker["id"], "host": worker["host"], **worker[role]} for worker in workers if role in worker]
    return sorted(members, key=lambda member: member["id"])


def _model(figures: Facts, workers: list[Facts]) -> Facts | None:
    if "prompt_key" not in figures:  # none are stored, or they do not say which LLM and prompt they are of
        return None
    # The learner's figures are of its own LLM and prompt, which labelers may have left behind.
    in_use = {worker["prompt_key"] for worker in workers if worker["roles"] in ("both", "labeler")}
    return figures | {"current": not in_use or figures["prompt_key"] in in_use}
