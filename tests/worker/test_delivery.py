"""Every event gives exactly one label or one dead letter, in order."""

import os
import random
import signal
import sys
import time

import psutil
import pytest
from confluent_kafka import TopicPartition

from tests.support.checks import CLEAN, audit
from tests.support.cluster import event, events
from tests.support.stub_llm import StubLlm
from tests.support.waiting import until


def test_workers_join_and_leave_with_calls_in_flight_and_a_full_producer_queue(cluster, llm):
    cluster.seed()
    rng = random.Random(0)
    llm.delay = lambda ad: rng.uniform(0, 0.4)
    tight = {"llm__concurrency": 8, "kafka__properties__queue_buffering_max_messages": 2}
    first = cluster.start(**tight)
    cluster.send_events(events(2_000))
    cluster.decisions(10)
    second = cluster.start(**tight)
    until(lambda: second.metric("decisions_total"))
    assert first.stop() == 0
    assert not cluster.all_committed()
    llm.delay = lambda ad: 0
    until(cluster.all_committed)
    assert audit(cluster) == CLEAN


def test_a_call_longer_than_the_poll_interval_evicts_nobody_and_holds_back_only_its_partition(cluster, llm):
    cluster.seed()
    llm.holds = lambda ad: ad == "ad slow"
    worker = cluster.start(kafka__properties__max_poll_interval_ms=6_000, worker__stuck_seconds=7).ready()
    cluster.send_events([event("slow"), *events(5, "behind")], partition=1)
    cluster.send_events(events(5, "beside"), partition=2)
    until(lambda: "ad slow" in llm.asked and worker.get("/healthz")[0] == 503)

    assert "query-ad-events[1] has been stuck at offset 0" in worker.get("/healthz")[1]
    assert {decision["event_id"] for decision in cluster.decisions(5)} == {f"beside{n}" for n in range(5)}
    llm.holds = lambda ad: False
    until(cluster.all_committed)
    assert audit(cluster) == CLEAN
    assert llm.asked.count("ad slow") == 1
    assert "partitions revoked" not in worker.log
    assert worker.get("/healthz")[0] == 200


def test_a_stalled_llm_and_a_rebalance_keep_buffers_bounded_and_partitions_resume(cluster, llm):
    cluster.seed()
    llm.holds = lambda ad: True
    small = {"worker__max_buffered": 30, "llm__concurrency": 4}
    first = cluster.start(**small)
    cluster.send_events(events(400))
    first.reaches("buffered_events", 30)
    first.reaches("lag_events", 400)
    second = cluster.start(worker__shutdown_seconds=3, llm__timeout_seconds=3_600, **small)
    until(lambda: second.metric("buffered_events"))
    assert max(first.metric("buffered_events"), second.metric("buffered_events")) <= 30
    assert llm.in_flight <= 8

    assert second.stop() == 0  # within its deadline, though its calls never end
    first.reaches("assigned_partitions", 3)  # among them one that it had paused, then lost
    llm.holds = lambda ad: False
    until(cluster.all_committed)
    assert audit(cluster) == CLEAN


def test_sigterm_commits_the_calls_in_flight(cluster, llm):
    cluster.seed()
    llm.holds = lambda ad: True
    worker = cluster.start()
    cluster.send_events(events(10))
    until(lambda: llm.in_flight == 10)
    worker.process.terminate()
    until(lambda: "stopping" in worker.log)
    time.sleep(0.5)
    llm.holds = lambda ad: False

    assert worker.exit_code() == 0
    assert cluster.all_committed()
    assert audit(cluster) == CLEAN
    assert "checkpoint written" in worker.log


def test_a_frozen_worker_that_wakes_after_its_successor_has_written_adds_nothing(cluster, llm):
    cluster.seed()
    llm.holds = lambda ad: True
    old = cluster.start()
    cluster.send_events(events(20))
    until(lambda: llm.in_flight == 20)
    cluster.send_labels([{"event_id": "e0", "label": "relevant"}])
    old.reaches("model_records", 1, state="waiting")
    old.process.send_signal(signal.SIGSTOP)
    llm.holds = lambda ad: False
    cluster.send_labels([{"event_id": "e0", "label": "irrelevant"}, {"event_id": "e1", "label": "relevant"}, b"bad"])
    new = cluster.start()
    new.reaches("model_records", 2, state="rewarded")
    until(cluster.all_committed)
    written = len(cluster.records(cluster.topics.log))

    old.process.send_signal(signal.SIGCONT)
    old.reaches("model_records", 2, state="rewarded")
    until(lambda: old.metric("learner_active") + new.metric("learner_active") == 1)
    until(lambda: old.metric("assigned_partitions") + new.metric("assigned_partitions") == 3)
    assert audit(cluster) == CLEAN
    assert len(cluster.records(cluster.topics.log)) == written
    assert len(cluster.dead_letters()) == 1
    assert cluster.model_log()["e0"]["judgment"]["label"] == "irrelevant"
    assert old.metric("model_digest") == new.metric("model_digest")


def test_offsets_that_aged_out_are_a_counted_gap(cluster):
    cluster.seed()
    worker = cluster.start()
    cluster.send_events(events(5), partition=0)
    until(cluster.all_committed)
    worker.stop()
    cluster.send_events(events(10, "later"), partition=0)
    for topic, cut in ((cluster.topics.events, {0: 12}), (cluster.topics.decisions, None)):
        places = [TopicPartition(topic.name, *end) for end in (cut or cluster.topics.ends(topic)).items()]
        for future in cluster.kafka.admin.delete_records(places).values():
            future.result()

    worker = cluster.start(state=worker.state)
    until(cluster.all_committed)
    assert [decision["event_id"] for decision in sorted(cluster.decisions(3), key=lambda d: d["event_id"])] == [
        "later7",
        "later8",
        "later9",
    ]
    assert '"partition": 0, "lost": 7' in worker.log
    cluster.send_labels({"event_id": key, "label": "relevant"} for key in ("e0", "later9"))
    worker.reaches("model_records", 1, state="rewarded")
    worker.reaches("model_records", 1, state="waiting")
    assert worker.metric("offsets_lost_total") > 7


@pytest.mark.parametrize("lost", [True, False], ids=["lost", "revoked"])
def test_a_paused_partition_that_comes_back_resumes_where_its_other_owner_stopped(cluster, llm, lost):
    cluster.seed()
    llm.holds = lambda ad: True
    first = cluster.start(worker__max_buffered=30)
    cluster.send_events(events(300))
    first.reaches("buffered_events", 30)
    if lost:
        first.process.send_signal(signal.SIGSTOP)
    with StubLlm() as healthy:
        second = cluster.start(llm__base_url=healthy.url)
        cluster.decisions(300 if lost else 80)
        second.stop()
    first.process.send_signal(signal.SIGCONT)
    llm.holds = lambda ad: False
    cluster.send_events(events(30, "later"))
    until(cluster.all_committed)
    assert audit(cluster) == CLEAN


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes a thread's id for a process's")
def test_sigterm_stops_the_worker_whichever_thread_the_kernel_gives_it_to(cluster):
    cluster.seed()
    worker = cluster.start().ready()
    other_threads = sorted(
        {thread.id for thread in psutil.Process(worker.process.pid).threads()} - {worker.process.pid}
    )
    os.kill(other_threads[0], signal.SIGTERM)
    assert worker.exit_code() == 0
