"""A worker goes on from where the deployment was, whatever Kafka has forgotten, and pays for no history unasked."""

import json

import pytest
from confluent_kafka import TopicPartition
from hypothesis import given
from hypothesis import strategies as st

from streamer.errors import Stop
from streamer.kafka.backlog import starting_positions
from streamer.kafka.broker_view import Topic
from streamer.kafka.positions import BOOKMARK_SECONDS, labelers_positions
from streamer.worker.labeler.bookmarking import BookmarkSchedule
from tests.support.checks import CLEAN, audit
from tests.support.cluster import event, events
from tests.support.fakes import SimulatedLlm, ToyEngine, case
from tests.support.waiting import until


def test_lost_offsets_label_nothing_again_and_an_operators_reset_holds(cluster, llm):
    cluster.seed()
    cluster.send_labels([b"a bad label"])
    first = cluster.start()
    cluster.send_events([*events(100), b"a bad event"], partition=0)
    cluster.dead_letters(2)
    cluster.send_events(events(100, "after the last bookmark"))
    until(cluster.all_committed)
    first.kill()
    cluster.delete_groups()
    cluster.send_events(events(30, "meanwhile"))
    assert "lag 30 events" in cluster.status()

    second = cluster.start()
    until(cluster.all_committed)
    second.reaches("learner_active", 1)
    assert second.stop() == 0
    assert (audit(cluster), len(llm.asked), len(cluster.dead_letters())) == (CLEAN, 230, 2)

    # After a long enough absence, the labels have aged out too.
    ends = cluster.topics.ends(cluster.topics.events)
    all_of_them = [TopicPartition(cluster.topics.decisions.name, partition, -1) for partition in range(3)]
    for future in cluster.kafka.admin.delete_records(all_of_them).values():
        future.result()
    cluster.delete_groups()
    assert labelers_positions(cluster.topics, list(ends)) == ends

    cluster.reset_offsets({0: ends[0] - 5})
    cluster.start()
    until(cluster.all_committed)
    assert (audit(cluster)["doubled"], len(llm.asked)) == (5, 235)


def test_a_rewind_outlasts_the_loss_of_its_offsets(cluster, llm):
    cluster.seed()
    cluster.send_events(events(20), partition=0)
    first = cluster.start()
    until(cluster.all_committed)
    first.stop()
    cluster.reset_offsets({0: 5})
    llm.holds = lambda ad: ad == "ad e8"
    second = cluster.start()
    cluster.decisions(23)
    second.kill()
    cluster.delete_groups()
    assert labelers_positions(cluster.topics, [0]) == {0: 8}


@pytest.mark.parametrize(("labelled", "positions"), [("e", {0: 3, 1: 1}), ("from before a recreation", None)])
def test_a_deployment_that_has_no_bookmarks_is_placed_by_its_labels(cluster, monkeypatch, labelled, positions):
    monkeypatch.setattr("streamer.kafka.positions._FIRST_STRETCH", 1)
    for partition in range(3):
        cluster.send_events(events(5), partition=partition)
    (made,) = ToyEngine([]).decide([case("e", "query", "ad")], SimulatedLlm(lambda *_: 0.7))
    ours = cluster.topics.events.name
    decisions = [
        json.loads(made.to_json()) | {"event_id": f"{labelled}{at}", "decision_id": f"{topic}:{partition}:{at}"}
        for topic, partition, at in [("another", 2, 4), (ours, 1, 0), (ours, 0, 0), (ours, 0, 1), (ours, 0, 2)]
    ]
    cluster.send(cluster.topics.decisions, decisions, partition=0)
    assert labelers_positions(cluster.topics, [0, 1, 2]) == positions
    if positions:
        cluster.send_events(events(2, "after the last label"), partition=2)
        with pytest.raises(Stop, match=r"no label from partitions \[2\].* 5 records.*input.start"):
            starting_positions(cluster.topics, cluster.settings)
        for start, placed in (("latest", {2: 5}), ("earliest", {})):
            chosen = cluster.settings.changed(input={"start": start})
            assert starting_positions(cluster.topics, chosen) == positions | placed


@given(st.lists(st.tuples(st.floats(0, 12), st.sets(st.integers(0, 2)), st.booleans(), st.booleans())))
def test_a_commit_is_never_long_after_its_partitions_bookmark(commits):
    schedule, now, positions, bookmarks = BookmarkSchedule(), 0, dict.fromkeys(range(3), 0), {}
    schedule.assigned(positions)
    for pause, moved, urgent, succeeds in commits:
        now += pause
        ends = {partition: positions[partition] + 1 for partition in moved}
        marked = schedule.due(ends, now, urgent=urgent)
        if succeeds:
            schedule.committed(ends, marked, now)
            positions |= ends
            bookmarks |= {partition: (offset, now) for partition, offset in marked.items()}
            for partition, position in positions.items():
                offset, written = bookmarks[partition]
                assert offset == position or (offset < position and not urgent and now - written < BOOKMARK_SECONDS)


def send_history(cluster, topic):
    for count in (50_000, 50_001):
        cluster.send(topic, [json.dumps(event("old"))] * count)


def test_a_long_topic_under_a_known_name_is_neither_paid_for_nor_skipped_unasked(cluster):
    name = cluster.topics.events.name
    former = {"schema_version": 1, "topic_id": "another cluster's", "offset": 7, "written_ms": 0}
    cluster.send(cluster.topics.summary, [former], key=f"position/labelers/{name}/0")
    settings = cluster.settings.changed(input={"topic": name, "start": "latest"})
    cluster.send_events(events(3))
    assert starting_positions(cluster.topics, settings) == {0: 0, 1: 0, 2: 0}
    send_history(cluster, cluster.topics.events)
    with pytest.raises(Stop, match=r"100,004 records.*recreated"):
        starting_positions(cluster.topics, settings)


def test_a_first_start_on_a_long_topic_stops_with_its_price_and_latest_skips_it_once(cluster, llm):
    theirs = Topic(cluster.prefix + "impressions", 2, {})
    cluster.topics.ensure(theirs)
    send_history(cluster, theirs)
    settings = {"input__topic": theirs.name, "budget__prompt_price": 10}
    unasked = cluster.start(**settings)
    checked = cluster.command("check", toy_embedder=True, **settings)
    assert (unasked.exit_code(), checked.returncode) == (1, 1)
    for said in (unasked.log, checked.stdout):
        assert all(
            words in said for words in ("holds 100,001 records", "100,001 calls", "costing about", "input.start")
        )
    checked = cluster.command("check", toy_embedder=True, **settings, input__start="earliest")
    assert (checked.returncode, "will start on 100,001 records" in checked.stdout) == (0, True)

    waiting = cluster.start(**settings, input__start="latest")
    until(lambda: "waiting for a pool" in waiting.log)
    waiting.kill()
    cluster.send(theirs, events(3, "while no worker ran"))
    cluster.seed()
    cluster.start(**settings, input__start="latest")
    assert {one["event_id"][:-1] for one in cluster.decisions(3)} == {"while no worker ran"}
