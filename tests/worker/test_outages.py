"""An LLM outage costs time, never data."""

import random

from aiohttp import web

from streamer.errors import Reject
from streamer.kafka.broker_view import Topic
from streamer.kafka.dead_letters import DeadLetters
from streamer.kafka.reader import Incoming
from streamer.operations.redrive import redrive
from tests.support.checks import CLEAN, audit, conforms, headers
from tests.support.cluster import as_label, event, events
from tests.support.fakes import case
from tests.support.stub_llm import completion, error
from tests.support.waiting import until

KEY = "sk-not-for-logs"


def test_flaky_answers_a_bad_key_no_quota_and_a_dead_server_all_pass(cluster, llm):
    cluster.seed()
    rng = random.Random(0)
    hiccups = [
        lambda: error(429, headers={"retry-after-ms": "20"}),
        lambda: error(500),
        lambda: web.Response(text="<html>gateway</html>"),
        lambda: web.json_response({"choices": []}),
    ]
    llm.respond = lambda ad, body: rng.choice(hiccups)() if rng.random() < 0.2 else None
    worker = cluster.start(OPENAI_API_KEY=KEY, log__level="debug", worker__max_buffered=30)
    cluster.send_events(events(60))
    until(cluster.all_committed)

    outages = {
        "bad_key": lambda ad, body: error(401, "invalid_api_key", f"Incorrect API key {KEY} for {ad}"),
        "quota_exhausted": lambda ad, body: error(429, "insufficient_quota"),
        "server_error": lambda ad, body: error(503),
    }
    for reason, llm.respond in outages.items():
        cluster.send_events(events(100, reason))
        worker.reaches("llm_paused", 1, reason=reason)
        assert worker.get("/readyz")[0] == 503
        assert worker.get("/healthz")[0] == 200
        assert reason in worker.get("/healthz")[1]
        assert worker.metric("buffered_events") <= 30
        llm.respond = lambda ad, body: None
        until(cluster.all_committed)
        assert worker.get("/readyz")[0] == 200

    assert cluster.dead_letters() == []
    assert audit(cluster) == CLEAN
    assert KEY not in worker.log
    assert "query e1" not in worker.log
    assert "ad bad_key" not in worker.log


def test_an_events_own_fault_is_a_dead_letter_and_redrive_sends_it_back_once(cluster, llm):
    cluster.seed()
    faults = {
        "ad filtered": lambda: error(400, "content_filter"),
        "ad long": lambda: error(400, "context_length_exceeded"),
        "ad vague": lambda: completion("It depends on the shopper."),
    }
    llm.respond = lambda ad, body: faults[ad]() if ad in faults else None
    cluster.start()
    cluster.send_events(
        [event(name) for name in ("filtered", "fine", "long", "vague")], partition=0, headers={"trace": "t1"}
    )
    letters = [headers(letter) for letter in cluster.dead_letters(3)]
    assert [letter["streamer.reason"] for letter in letters] == ["content_filter", "too_long", "unreadable_answer"]
    assert all(conforms(letter, "dead-letters") for letter in letters)
    assert llm.asked.count("ad vague") == 3

    faults.clear()
    assert "Would send back 3" in cluster.command("redrive", "--dry-run").stdout
    assert "Sent back 3" in cluster.command("redrive").stdout
    assert "Sent back 0" in cluster.command("redrive").stdout
    assert sorted(decision["event_id"] for decision in cluster.decisions(4)) == ["filtered", "fine", "long", "vague"]
    assert [record.headers[0] for record in cluster.records(cluster.topics.events)] == [("trace", b"t1")] * 7


def test_redrive_passes_over_foreign_records_and_keeps_another_topics_letters_for_its_own_settings(cluster):
    topics, former = cluster.topics, Topic(cluster.prefix + "former-input", 1, {})
    topics.ensure(former, progress := topics.compacted("redrive-progress"))

    def send_letter(topic, value):
        letter = DeadLetters("").letter(Incoming(topic.name, 0, 0, 0, None, value, []), Reject("invalid", ""))
        cluster.send(topics.dead_letters, [value], headers=letter.headers)

    send_letter(topics.events, b"sent back by an earlier release")
    cluster.send(progress, [{"schema_version": 1, "offsets": [[0, 1]]}], key=topics.id(topics.dead_letters))
    cluster.send(topics.dead_letters, [b"foreign", None])
    send_letter(former, b"former")
    send_letter(topics.events, b"ours")
    said = " ".join(cluster.command("redrive").stdout.split())
    assert all(words in said for words in ("Sent back 1", "Passed over 2 records", f"1 dead letter from {former.name}"))
    for name, count in ((former.name, 1), (former.name, 0), (None, 0)):
        assert redrive(cluster.settings.changed(input={"topic": name}), dry_run=False).by_cause.total() == count
    assert [record.value for topic in (topics.events, former) for record in cluster.records(topic, 1)] == [
        b"ours",
        b"former",
    ]


def test_redriven_events_that_fail_again_halt_nothing(cluster):
    cluster.seed()
    worker = cluster.start()
    cluster.send_events([record for good in events(90) for record in (good, good, b"bad")], partition=0)
    cluster.dead_letters(90)
    assert "Sent back 90" in cluster.command("redrive").stdout
    assert len(cluster.dead_letters(180)) == 180
    assert worker.metric("halted") == 0


def test_prompts_that_always_fail_become_dead_letters_and_hold_up_nothing(cluster, llm):
    cluster.seed()
    faults = [lambda: error(500), lambda: completion(""), lambda: web.json_response({"choices": []})]
    llm.respond = lambda ad, body: faults[int(ad[6:]) % 3]() if ad.startswith("ad bad") else None
    worker = cluster.start(worker__stuck_seconds=6).ready()
    cluster.send_events(events(70, "bad"), partition=0)
    cluster.send_events(events(100), partition=1)
    states = set()
    until(
        lambda: (
            states.add((worker.get("/readyz")[0], worker.metric("llm_concurrency_limit"))) or cluster.all_committed()
        )
    )

    assert states == {(200, 32)}
    assert [headers(letter)["streamer.reason"] for letter in cluster.dead_letters(70)] == ["no_answer"] * 70
    assert llm.asked.index("ad e99") < len(llm.asked) - llm.asked[::-1].index("ad bad0")
    assert audit(cluster) == CLEAN


def test_a_filtered_demonstration_is_set_aside_and_status_says_what_else_is_amiss(cluster, llm):
    cluster.seed()
    cluster.send_labels([as_label(case("vile", "query", "ad vile"))])
    llm.models = [{"id": "gpt-6-luna", "shutdown_date": "2030-01-31"}]
    llm.respond = lambda ad, body: (
        error(400, "content_filter") if "vile" in body["messages"][-1]["content"] else completion("relevant")
    )
    worker = cluster.start()
    worker.reaches("pool_size", 21)
    cluster.send_events(events(30))

    assert all(len(decision["demonstrations"]) == 6 for decision in cluster.decisions(30))
    assert cluster.dead_letters() == []
    assert (worker.metric("demonstrations_set_aside"), worker.metric("llm_probabilities")) == (1, 0)
    assert [worker.log.count(text) for text in ('"id": "vile"', "gives no probabilities", "2030-01-31")] == [1, 1, 1]
    assert worker.get("/readyz")[0] == 200
    until(lambda: all(text in cluster.status() for text in ("set aside: vile", "no probabilities", "2030-01-31")))
