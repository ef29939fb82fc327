"""The whole loop, through the `openai` back end."""

import json

import numpy as np
import pytest
from confluent_kafka import murmur2

from tests.support.checks import CLEAN, audit, conforms, direct_theta, headers
from tests.support.cluster import as_label, event, events
from tests.support.fakes import shop
from tests.support.stub_llm import chance_for
from tests.support.waiting import until


def test_seed_label_learn_and_restart_with_the_real_commands_and_embedder(cluster, tmp_path):
    pool, train = shop(30, "pool"), shop(60, "train")
    for name, cases in (("pool", pool), ("train", train)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(as_label(case)) + "\n" for case in cases))
    worker = cluster.start(real=True)
    until(lambda: "waiting for a pool of 3 relevant and 3 irrelevant" in worker.get("/readyz")[1])
    assert (worker.get("/readyz")[0], worker.get("/healthz")[0]) == (503, 200)

    assert cluster.command("send", "labels", tmp_path / "pool.jsonl").returncode == 0
    assert cluster.command("send", "events", tmp_path / "train.jsonl").returncode == 0
    decisions = cluster.decisions(60)
    assert cluster.command("send", "labels", "--id-only", tmp_path / "train.jsonl").returncode == 0
    worker.reaches("model_records", 60, state="rewarded")

    assert worker.metric("pool_size") == 90
    assert audit(cluster) == CLEAN
    for decision in decisions:
        assert conforms(decision, "labeled-events")
        assert decision["llm"]["probability"] == pytest.approx(chance_for(decision["ad"]["title"]))
        assert sorted(shown["label"] for shown in decision["demonstrations"]) == ["irrelevant"] * 3 + ["relevant"] * 3
    assert all(conforms(json.loads(r.value), "query-ad-events") for r in cluster.records(cluster.topics.events))
    assert all(conforms(json.loads(r.value), "expert-labels") for r in cluster.records(cluster.topics.labels))
    assert all(conforms(record, "model-updates") for record in cluster.model_log().values())
    assert all(r.partition == murmur2(r.key, 3) for r in cluster.records(cluster.topics.decisions))
    tailed = cluster.command("tail", "--no-follow").stdout.splitlines()
    assert sorted(json.loads(line)["event_id"] for line in tailed) == sorted(case.event.event_id for case in train)

    theta = direct_theta(cluster.model_log().values(), 384, cluster.settings.bandit)
    assert worker.metric("model_theta_norm") == pytest.approx(np.linalg.norm(theta), rel=1e-9)
    before = worker.metric("model_digest"), worker.metric("model_theta_norm"), worker.metric("model_version")
    assert worker.stop() == 0
    again = cluster.start(state=worker.state, real=True).ready()
    assert (again.metric("model_digest"), again.metric("model_theta_norm")) == before[:2]
    opened = next(line for line in map(json.loads, again.log.splitlines()) if line["event"] == "replica opened")
    assert opened["offset"] >= before[2] > 0


def test_roles_apart_join_labels_that_come_early_late_unkeyed_or_on_another_partition(cluster):
    cluster.seed()
    cluster.send_labels([{"event_id": "early", "label": "relevant"}], keyed=False)
    state = cluster.folder / "shared"
    labeler, learner = cluster.start("labeler", state), cluster.start("learner", state)
    learner.reaches("model_records", 1, state="waiting")
    cluster.send_events([event("early"), event("late"), event("twice"), event("gone")], partition=0)
    cluster.decisions(4)
    cluster.send_labels([{"event_id": "late", "label": "irrelevant"}], partition=1)
    cluster.send_labels([{"event_id": "twice", "label": "relevant", "labeled_at": "2025-02-02T00:00:00Z"}], partition=2)
    cluster.send_labels(
        [{"event_id": "twice", "label": "irrelevant", "labeled_at": "2025-01-01T00:00:00Z"}], partition=1
    )
    cluster.send_labels([{"event_id": "gone", "label": "relevant"}, {"event_id": "gone", "label": None}])
    cluster.send_labels([{"event_id": "late"}, {"event_id": "late", "label": "relevant", "labeled_at": "2999-01-01"}])

    details = [dict(letter.headers)["streamer.detail"] for letter in cluster.dead_letters(2)]
    assert [detail.split(b":")[0] for detail in details] == [b"label", b"labeled_at"]
    learner.reaches("expert_labels_total", 26)
    labeler.reaches("model_records", 1, state="retracted")
    labeler.reaches("model_records", 3, state="rewarded")
    labels = {key: record["judgment"]["label"] for key, record in cluster.model_log().items() if "seed" not in key}
    assert labels == {"early": "relevant", "late": "irrelevant", "twice": "relevant", "gone": None}
    assert (labeler.metric("learner_active"), learner.metric("learner_active")) == (0, 1)
    assert learner.metric("decisions_total") == 0


def test_known_and_repeated_pairs_cost_no_call_and_earn_no_reward(cluster, llm):
    cluster.seed()
    known = shop(20, "seed")[0]
    worker = cluster.start().ready()
    worker.reaches("pool_size", 20)
    llm.delay = lambda ad: 0.3
    repeats = [event("first") | {"event_id": f"r{n}"} for n in range(3)]
    cluster.send_events(
        [*repeats, {**as_label(known), "event_id": "known", "query": known.event.query.upper()}], partition=0
    )
    decisions = {decision["event_id"]: decision for decision in cluster.decisions(4)}

    assert llm.asked == ["ad first"]
    assert [decisions[f"r{n}"]["decided_by"] for n in range(3)] == ["llm", "cache", "cache"]
    assert decisions["r2"]["llm"] == decisions["r0"]["llm"]
    assert [decisions["known"][key] for key in ("decided_by", "label", "llm")] == ["expert", known.truth, None]
    assert all(conforms(decision, "labeled-events") for decision in decisions.values())
    cluster.send_labels({"event_id": key, "label": "relevant"} for key in decisions)
    worker.reaches("model_records", 3, state="not_decided_by_llm")
    worker.reaches("model_records", 1, state="rewarded")


def test_labels_for_scattered_decisions_are_all_joined(cluster):
    cluster.seed()
    worker = cluster.start(llm__concurrency=64)
    cluster.send_events(events(1_500))
    cluster.decisions(1_500)
    cluster.send_labels({"event_id": f"e{n}", "label": "relevant"} for n in (1_499, 0, 1, 800))
    worker.reaches("model_records", 4, state="rewarded")
    assert worker.metric("offsets_lost_total") == 0


def test_an_id_used_for_two_pairs_needs_a_label_that_says_which(cluster):
    cluster.seed()
    worker = cluster.start()
    cluster.send_events([event("reused")])
    cluster.decisions(1)
    cluster.send_labels([{"event_id": "reused", "label": "relevant", "labeled_at": "0001-01-01T00:00:00+05:00"}])
    cluster.send_events([event("reused", query="another")])
    cluster.decisions(2)
    cluster.send_labels([{"event_id": "reused", "label": "irrelevant"}])

    assert headers(cluster.dead_letters(1)[0])["streamer.reason"] == "ambiguous_id"
    assert cluster.model_log()["reused"]["judgment"]["label"] == "relevant"
    assert "Retracted 1" in cluster.command("retract", "--until", "2000-01-01").stdout
    worker.reaches("model_records", 1, state="retracted")
