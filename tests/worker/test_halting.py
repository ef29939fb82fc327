"""A burst of bad records passes, and a bad deployment stops."""

import pytest

from streamer.errors import Reject
from streamer.keys import Keys
from streamer.settings import Settings
from streamer.worker.labeler.halting import HaltRule
from tests.support.checks import CLEAN, audit
from tests.support.cluster import event, events
from tests.support.fakes import SimulatedLlm, ToyEngine, shop
from tests.support.stub_llm import completion, error
from tests.support.waiting import until


def test_bursts_pass_a_worker_that_has_labelled_even_after_a_restart_and_wrong_fields_do_not(cluster, llm):
    cluster.seed()
    llm.respond = lambda ad, body: error(400, "content_filter") if ad == "vile" else None
    first = cluster.start()
    cluster.send_events([event("first")])
    until(cluster.all_committed)
    first.stop()

    cluster.send_events([b"{"] * 400 + [None] * 3 + [event(f"r{n}", ad="vile") for n in range(200)], partition=0)
    cluster.send_labels([None])
    second = cluster.start()
    until(cluster.all_committed)
    second.reaches("tombstones_total", 4)
    assert (len(cluster.dead_letters(600)), "halted" in second.log) == (600, False)
    second.stop()

    cluster.send_events(events(500))
    wrong = cluster.start(input__fields__query="no.such.path")
    wrong.reaches("halted", 1)
    assert "Check input.topic, input.fields" in wrong.get("/readyz")[1]
    assert len(cluster.dead_letters()) < 700


def test_a_halted_worker_keeps_its_partitions_and_its_lag_until_the_topic_has_a_good_event(cluster):
    cluster.seed()
    workers = [cluster.start(worker__max_buffered=300, worker__stuck_seconds=5) for _ in range(2)]
    until(lambda: sorted(worker.metric("assigned_partitions") for worker in workers) == [1, 2])
    cluster.send_events([b"{"] * 600, partition=0)
    halted = until(lambda: next((worker for worker in workers if worker.metric("halted")), None))
    (peer,) = set(workers) - {halted}

    lag = 600 - len(cluster.dead_letters())
    halted.reaches("lag_events", lag)
    until(lambda: f"lag {lag} events" in (said := cluster.status()) and "100 events have failed" in said)
    assert (lag > 500, peer.metric("halted"), halted.get("/healthz")[0]) == (True, 0, 200)
    assert halted.metric("assigned_partitions")

    cluster.send_events(events(1), partition=0)  # behind more bad records than the worker can hold
    until(cluster.all_committed)
    assert (audit(cluster), len(cluster.decisions(1))) == (CLEAN, 1)


def test_an_llm_that_refuses_everything_halts_the_worker_until_it_answers(cluster, llm):
    cluster.seed()
    llm.respond = lambda ad, body: completion("I am a teapot.")
    worker = cluster.start()
    cluster.send_events(events(400))
    worker.reaches("halted", 1)
    assert worker.get("/readyz")[0] == 503
    assert "refuses even a prompt known to be good (unreadable_answer)" in worker.get("/readyz")[1]
    worker.reaches("lag_events", 400)

    llm.respond = lambda ad, body: None
    until(cluster.all_committed)
    assert (audit(cluster), cluster.dead_letters(), worker.metric("halted")) == (CLEAN, [], 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"selection": {"per_label": 8}}, "too_long"),
        ({"llm": {"base_url": "http://127.0.0.1:9/small"}}, "too_long"),
        ({"registry": {}}, "invalid"),
    ],
)
def test_larger_prompts_another_server_or_no_registry_are_not_known_to_be_good(change, reason):
    usual = {"registry": {"url": "http://127.0.0.1:9"}}
    before, restarted, changed = (HaltRule(Keys(Settings(**sections))) for sections in (usual, usual, usual | change))
    before.learn_from(ToyEngine([]).decide(shop(1, "e"), SimulatedLlm(lambda *_: 0.7)))
    summary = {part: {"settings": before.settings_keys[part]} for part in before.known_good}
    for rule, halts in ((restarted, False), (changed, True)):
        rule.learn(rule.vouched_for(summary))
        assert bool(rule.halt_reason([Reject(reason, "")] * 100)) == halts
