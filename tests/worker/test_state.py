"""Failover, and state on disk that is missing, stale, broken or someone else's."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from confluent_kafka import TopicPartition

from streamer.kafka.broker_view import Topic
from streamer.kafka.errors import Reconnect
from streamer.kafka.writer import Outgoing, Writer
from tests.support.cluster import event, events
from tests.support.waiting import until


def judge(cluster, numbers, label="relevant"):
    cluster.send_labels({"event_id": f"e{n}", "label": label} for n in numbers)


def test_a_learner_takes_over_from_an_empty_disk_a_stale_one_and_a_corrupt_one(cluster):
    cluster.seed()
    first = cluster.start()
    cluster.send_events(events(30))
    judge(cluster, range(10))
    first.reaches("model_records", 10, state="rewarded")
    cluster.decisions(30)
    first.stop()
    stale = shutil.copytree(first.state, cluster.folder / "stale")

    empty = cluster.start()
    judge(cluster, range(10, 20))
    judge(cluster, [0], "irrelevant")
    cluster.send_labels([b"not a label"])
    empty.reaches("expert_labels_total", 11)
    empty.reaches("model_records", 20, state="rewarded")
    cluster.dead_letters(1)
    empty.stop()

    behind = cluster.start(state=stale)
    judge(cluster, range(20, 25))
    behind.reaches("model_records", 25, state="rewarded")
    behind.reaches("expert_labels_total", 5)
    digest = behind.metric("model_digest")
    behind.stop()

    for file in stale.rglob("*.sqlite*"):
        file.write_bytes(file.read_bytes()[:100] + b"\xff" * 5_000)
    broken = cluster.start(state=stale).ready()
    broken.reaches("model_digest", digest)
    judge(cluster, range(25, 30))
    broken.reaches("model_records", 30, state="rewarded")
    assert "truncated or corrupt" in broken.log
    assert "discarding the ledger" in broken.log
    assert cluster.model_log()["e0"]["judgment"]["label"] == "irrelevant"
    assert len(cluster.dead_letters()) == 1


def test_a_row_that_goes_bad_under_a_running_worker_costs_a_restart(cluster):
    cluster.seed()
    worker = cluster.start(state__checkpoint_seconds=0.1).ready()
    worker.reaches("pool_size", 20)
    with closing(sqlite3.connect(next(worker.state.rglob("checkpoint.sqlite")), timeout=60)) as db:
        db.create_function("checksum", -1, lambda *_: None, deterministic=True)
        db.executescript("UPDATE pool SET ad = 'damaged'")
    cluster.send_events(events(3))
    assert worker.exit_code() == 1
    assert "the checkpoint is corrupt" in worker.log
    assert cluster.decisions() == []
    cluster.start(state=worker.state)
    assert [len(decision["demonstrations"]) for decision in cluster.decisions(3)] == [6] * 3


def test_a_new_learner_fences_the_old_one(cluster):
    old = Writer(cluster.kafka, "learner")
    old.write([Outgoing(cluster.topics.log.name, b"k", b"1")])
    Writer(cluster.kafka, "learner").write([Outgoing(cluster.topics.log.name, b"k", b"2")])
    with pytest.raises(Reconnect):
        old.write([Outgoing(cluster.topics.log.name, b"k", b"3")])
    assert cluster.model_log() == {"k": 2}


def test_another_embedder_is_refused_and_a_recreated_log_is_rebuilt(cluster):
    cluster.seed()
    worker = cluster.start()
    cluster.send_events(events(5))
    judge(cluster, range(5))
    worker.reaches("model_records", 5, state="rewarded")
    digest = worker.metric("model_digest")

    other = cluster.start(TEST_EMBEDDER="other")
    assert other.exit_code() == 1
    assert "built with another embedder" in other.log

    cluster.kafka.admin.delete_topics([cluster.topics.log.name])[cluster.topics.log.name].result()
    assert worker.exit_code() == 1
    again = cluster.start(state=worker.state)
    again.reaches("model_records", 5, state="rewarded")
    assert "recreated" in again.log
    assert again.metric("model_digest") == digest


def test_a_full_disk_stops_the_worker_with_advice_and_loses_nothing(cluster):
    cluster.seed(2_000)
    worker = cluster.start(TEST_DISK_BYTES=400_000, state__checkpoint_seconds=0.1)
    assert worker.exit_code() == 1
    assert "If the disk is full" in worker.log
    assert "Traceback" not in worker.log
    cluster.start(state=worker.state).reaches("pool_size", 2_000)


def test_a_log_that_would_lose_the_model_is_refused_and_one_that_lost_records_is_counted(cluster):
    cluster.topics.ensure(Topic("expiring." + cluster.topics.log.name, 1, {"retention.ms": "1000"}))
    refused = cluster.start(kafka__prefix="expiring." + cluster.prefix)
    assert refused.exit_code() == 1
    assert "cleanup.policy to compact" in refused.log

    cut = Topic("cut." + cluster.topics.log.name, 1, {"retention.ms": "-1"})
    cluster.topics.ensure(cut)
    cluster.send(cut, [b"gone", b"gone", b'{"vectors": NaN}'], key="k")
    until(lambda: cluster.topics.ends(cut) == {0: 3})
    next(iter(cluster.kafka.admin.delete_records([TopicPartition(cut.name, 0, 2)]).values())).result()
    worker = cluster.start(kafka__prefix="cut." + cluster.prefix)
    worker.reaches("offsets_lost_total", 2)
    worker.reaches("model_records_refused_total", 1)


def test_a_learner_with_no_ledger_logs_labels_first_and_the_next_one_finds_their_rewards(cluster):
    cluster.seed()
    first = cluster.start()
    cluster.send_events(events(3))
    until(cluster.all_committed)
    first.stop()
    cluster.send(cluster.topics.decisions, ({"event_id": n} for n in range(40_000)))
    cluster.send_labels([{"event_id": "e0", "label": "relevant"}, event("e1", label="relevant")])
    second = cluster.start("learner")
    logged = [json.loads(record.value) for record in cluster.records(cluster.topics.log, 22)[20:22]]
    second.kill()
    assert {(one["event_id"], one["provisional"], one["trial"]) for one in logged} == {
        ("e0", True, None),
        ("e1", False, None),
    }
    cluster.start("learner", state=second.state).reaches("model_records", 2, state="rewarded")
