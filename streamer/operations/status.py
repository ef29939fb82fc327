"""What Kafka knows about a deployment."""

import time
from typing import Any

from streamer.kafka.clients import LABELERS, LEARNERS
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.topic_checks import topic_warnings
from streamer.kafka.topics import Topics
from streamer.settings import Settings
from streamer.worker.generations import newest_log
from streamer.worker.monitor.watchdog import REPORT_SECONDS, WORKER_PREFIX
from streamer.worker.trainer.role import SUMMARY_KEY


def status(settings: Settings) -> dict[str, Any]:
    topics = Topics(settings)
    starts, ends = topics.starts(topics.events), topics.ends(topics.events)
    done = topics.committed(LABELERS, topics.events, ends)
    lags = {partition: end - max(done.get(partition, 0), starts[partition]) for partition, end in sorted(ends.items())}
    learners = topics.members(LEARNERS)
    summary = KeyValueTopic(topics, topics.summary).read()
    reports = (facts for key, facts in summary.items() if key.startswith(WORKER_PREFIX))
    workers = [facts for facts in reports if time.time() - facts["written_at"] < 3 * REPORT_SECONDS]
    if model := summary.get("model"):
        # The learner's figures are of its own LLM and prompt, which labelers may have left behind.
        in_use = {worker["prompt_key"] for worker in workers if worker["roles"] in ("both", "labeler")}
        model["current"] = not in_use or model.get("prompt_key") in in_use
    return {
        "schema_version": 1,
        "lag": {"total": sum(lags.values()), "by_partition": {str(partition): lag for partition, lag in lags.items()}},
        "labelers": [member._asdict() for member in topics.members(LABELERS)],
        "learners": [{"id": one.id, "host": one.host, "active": 0 in one.partitions} for one in learners],
        "workers": workers,
        "model": model,
        "student": summary.get(SUMMARY_KEY),
        "warnings": list(topic_warnings(topics, settings, newest_log(topics))),
    }
