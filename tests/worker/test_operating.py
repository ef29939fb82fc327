"""Reviews, budgets, and the commands that an operator runs beside a worker."""

import json

import numpy as np
import pytest

from streamer.kafka.broker_view import Topic
from tests.support.checks import CLEAN, audit, conforms, direct_theta
from tests.support.cluster import events
from tests.support.waiting import until


def test_review_requests_are_marked_decisions_and_audited_labels_give_the_headline(cluster):
    cluster.seed()
    worker = cluster.start(review__audit_share=0.5, review__uncertain_per_hour=3)
    cluster.send_events(events(160))
    marked = {d["event_id"]: d for d in cluster.decisions(160) if d["review"]}
    requests = [json.loads(record.value) for record in cluster.records(cluster.topics.reviews, len(marked))]
    assert all(conforms(request, "review-requests") for request in requests)
    assert {r["event_id"]: r for r in requests} == {key: d | {"reason": d["review"]} for key, d in marked.items()}
    audited = [request["label"] == "relevant" for request in requests if request["reason"] == "audit"]
    assert 1 <= len(requests) - len(audited) <= 3

    cluster.send_labels({"event_id": f"e{n}", "label": "relevant"} for n in range(160))
    worker.reaches("accuracy_labels", len(audited), sample="audit")
    worker.reaches("control_labels", 160 - len(requests) + len(audited))
    assert worker.metric("accuracy_ratio", answer="final") == pytest.approx(np.mean(audited))


def test_a_spent_budget_pauses_says_so_and_outlasts_a_restart(cluster, llm):
    cluster.seed()
    prices = {"budget__prompt_price": 1_000, "budget__completion_price": 5_000, "llm__concurrency": 1}
    worker = cluster.start(budget__spend_per_day=1, worker__stuck_seconds=5, **prices)
    cluster.send_events(events(20))
    until(lambda: len(llm.asked) == 8 and "spend_per_day is spent" in worker.get("/readyz")[1])
    until(lambda: worker.metric("llm_spend_total") == pytest.approx(8 * 0.13))
    assert worker.stop() == 0

    again = cluster.start(state=worker.state, budget__spend_per_day=1, **prices)
    again.reaches("budget_paused", 1, limit="spend_per_day")
    assert (len(llm.asked), again.get("/healthz")[0]) == (8, 200)
    until(lambda: "spend_per_day is spent, until midnight UTC" in cluster.status())
    again.stop()
    slowed = cluster.start(state=worker.state, budget__requests_per_minute=2)
    slowed.reaches("budget_paused", 1, limit="requests_per_minute")
    assert "pausing at a limit of the budget" in slowed.log
    slowed.stop()
    assert len(llm.asked) == 10
    cluster.start()
    until(cluster.all_committed)
    assert audit(cluster) == CLEAN


def run(cluster, *arguments, **settings):
    result = cluster.command(*arguments, toy_embedder=True, **settings)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_status_before_and_with_a_worker(cluster):
    cluster.send_events(events(7))
    idle = run(cluster, "status", "--json")
    assert (idle["lag"]["total"], idle["labelers"], idle["model"], idle["warnings"]) == (7, [], None, [])
    cluster.seed()
    cluster.send_labels([{"event_id": "e0", "label": "relevant"}])
    cluster.start().reaches("model_records", 1, state="rewarded")
    until(cluster.all_committed)
    until(lambda: any(b'"rewarded":1' in record.value for record in cluster.records(cluster.topics.summary)))

    until(lambda: "partitions [0, 1, 2]" in (said := cluster.status()) and ", active" in said)
    busy = run(cluster, "status", "--json")
    assert (busy["lag"]["total"], busy["labelers"][0]["partitions"], busy["learners"][0]["active"]) == (
        0,
        [0, 1, 2],
        True,
    )
    assert (sum(busy["model"]["pool"].values()), busy["model"]["quality"]["labels"]) == (21, 1)
    assert "20 seeded, 1 rewarded" in run(cluster, "status")

    risky = {"query-ad-events": {"cleanup.policy": "compact"}, "expert-labels": {"retention.ms": "86400000"}}
    cluster.topics.ensure(*(Topic(f"risky.{cluster.prefix}{name}", 1, config) for name, config in risky.items()))
    warnings = run(cluster, "status", "--json", kafka__prefix=f"risky.{cluster.prefix}")["warnings"]
    assert ("--add-config retention.ms=-1" in warnings[0], "is compacted" in warnings[1]) == (True, True)


def test_status_passes_over_what_it_cannot_use_in_the_summary(cluster):
    cluster.send(cluster.topics.summary, [{"schema_version": 1, "calibrated": True, "written_at": 0}], key="model")
    cluster.send(cluster.topics.summary, [b"hello"], key=b"\xff")
    assert "no labeler is consuming" in run(cluster, "status")


def test_explain_rebuilds_the_very_prompt_and_labels_a_new_pair(cluster, llm):
    cluster.seed()
    prompts = {}
    llm.respond = lambda ad, body: prompts.update({ad: "\n\n".join(m["content"] for m in body["messages"])})
    worker = cluster.start()
    cluster.send_events(events(3))
    cluster.decisions(3)
    cluster.send_labels([{"event_id": "e1", "label": "irrelevant", "source": "vendor"}])
    worker.reaches("model_records", 1, state="rewarded")

    past = run(cluster, "explain", "e1", "--json", state__dir=worker.state)
    assert (past["prompt"], past["expert"]) == (prompts["ad e1"], {"label": "irrelevant", "source": "vendor"})
    assert all(shown["confidence"] > 0 and shown["ad"] in past["prompt"] for shown in past["demonstrations"])
    new = run(cluster, "explain", "--query", "red shoes", "--ad", "blue shoes", "--json")
    assert (new["prompt"], new["expert"]) == (prompts["blue shoes"], None)
    assert all(shown["expected_reward"] == pytest.approx(shown["score"], abs=1e-4) for shown in new["demonstrations"])
    assert "irrelevant (source: vendor)" in run(cluster, "explain", "e1")
    assert "no such event" in cluster.command("explain", "absent").stderr


def test_retract_leaves_theta_as_a_direct_solve_over_the_rest(cluster):
    def labels(numbers, source, day):
        dated = {"label": "relevant", "source": source, "labeled_at": f"2025-03-{day:02}T12:00:00Z"}
        return [{"event_id": f"e{n}", **dated} for n in numbers]

    cluster.seed()
    worker = cluster.start()
    cluster.send_events(events(10))
    cluster.send_labels(labels(range(4), "good", 1) + labels(range(3, 8), "bad", 2) + labels([8], "bad", 9))
    cluster.send_labels(labels([7, 9], "good", 3))
    worker.reaches("expert_labels_total", 32)
    worker.reaches("model_records", 10, state="rewarded")

    batch = "retract", "--source", "bad", "--since", "2025-03-02", "--until", "2025-03-03"
    planned = run(cluster, *batch, "--dry-run", "--json")
    assert planned["event_ids"] == ["e3", "e4", "e5", "e6", "e7"]
    assert planned["still_labelled"] == ["e3", "e7"]
    assert len(cluster.records(cluster.topics.labels)) == 32
    assert "Retracted 5" in run(cluster, *batch)
    assert "Retracted 1" in run(cluster, "retract", "--id", "e0", "--id", "e4")
    worker.reaches("model_records", 4, state="retracted")

    assert (worker.metric("pool_size"), worker.metric("model_records", state="rewarded")) == (26, 6)
    rest = [record for key, record in cluster.model_log().items() if key in ("e1", "e2", "e3", "e7", "e8", "e9")]
    theta = direct_theta(rest, 16, cluster.settings.bandit)
    assert worker.metric("model_theta_norm") == pytest.approx(np.linalg.norm(theta), rel=1e-9)
    assert "say which labels" in cluster.command("retract").stderr
