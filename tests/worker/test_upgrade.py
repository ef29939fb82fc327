"""A deployment that bebeb3e ran goes on under this release, and pays for nothing again."""

import json
import time

from streamer.kafka.aliases import aliases_of
from streamer.kafka.student_topic import CERTIFICATE, student_records
from streamer.learning.updates import read_update
from tests.learning.test_formats import V2
from tests.support.cluster import events

AS_IT_RAN = {
    "calibration__min_labels": 20,
    "rehearsal__labels": 30,
    "skip__disagreement": 0.1,
    "student__min_answers": 150,
    "TEST_EMBEDDER": "words:4",
}


def test_its_outcomes_and_student_are_adopted_under_the_settings_at_the_upgrade_and_no_others(cluster, llm):
    topics = cluster.topics
    topics.ensure(topics.students)
    cluster.send(topics.log, map(json.loads, (V2 / "model-updates.jsonl").read_text().splitlines()))
    certificate = json.loads((V2 / "certificate.json").read_text()) | {"written_at": time.time()}
    for key, value in [*student_records((V2 / "student.safetensors").read_bytes(), ()), (CERTIFICATE, certificate)]:
        cluster.send(topics.students, [value], key=key)

    upgraded = cluster.start("labeler", **AS_IT_RAN)
    cluster.start("learner", **AS_IT_RAN).reaches("learner_active", 1)
    upgraded.reaches("student_certified", 1, query="new")
    cluster.send_events(events(5))
    assert {decision["calibrated"] for decision in cluster.decisions(5)} == {True}
    assert (upgraded.stop(), [ad for ad in llm.asked if not ad.startswith("ad e")]) == (0, [])

    moved = cluster.start(
        "labeler", upgraded.state, llm__base_url=llm.url.replace("127.0.0.1", "localhost"), **AS_IT_RAN
    )
    cluster.send_events(events(5, "elsewhere"))
    assert {decision["calibrated"] for decision in cluster.decisions(10)} == {True}
    assert (sum(not ad.startswith("ad e") for ad in llm.asked), moved.metric("student_certified")) == (30, 0)


def test_a_log_that_this_release_began_gets_no_aliases_even_if_the_summary_is_lost(cluster):
    topics, (line, *_) = cluster.topics, (V2 / "model-updates.jsonl").read_bytes().splitlines()
    cluster.send(topics.log, [read_update(line).to_json()])
    assert aliases_of(topics, topics.log, cluster.settings, "generation", adopt=False) == {}
