"""The commands agree with the learner on which labels stand, and none undoes a correction."""

import csv
import json
from pathlib import Path

import pytest

from streamer.errors import Reject
from streamer.kafka.dead_letters import REDRIVEN, DeadLetters
from streamer.records.decisions import ReviewRequest
from tests.support.cluster import event
from tests.support.deployment import Deployment
from tests.support.fakes import DIGITS, ESCI, SimulatedLlm, ToyEngine, read_csv, shop


@pytest.fixture
def deployment(cluster, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Deployment(cluster)


def save(name, rows):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return name


def row(event_id, label, **fields):
    return {"event_id": event_id, "query": f"query {event_id}", "title": f"ad {event_id}", "label": label, **fields}


@pytest.mark.parametrize("written_by", ["this release", "an earlier release", "an earlier release, twice"])
def test_a_redrive_undoes_no_correction(deployment, cluster, written_by):
    def letters_as_earlier_releases_wrote_them(records):
        for record in records:
            letter = DeadLetters("").letter(record, Reject("invalid", ""))
            headers = [header for header in letter.headers if header[0] != "streamer.first_sent"]
            cluster.send(cluster.topics.dead_letters, [record.value], key=record.key, headers=headers)

    refused = [event(key, grade="Exact") for key in ("e0", "e1", "e2")]
    cluster.send_labels(refused, partition=0)
    originals = list(cluster.records(cluster.topics.labels, 3))
    # The corrections come before the dead letters do, as when the learner is behind.
    cluster.send_labels([event("e0", label="irrelevant"), {"event_id": "e1", "label": None}], partition=1)
    if written_by == "this release":
        deployment.learn()
        deployment.run("redrive")
        deployment.learn()  # They fail again, and must still keep their first dates.
    else:
        letters_as_earlier_releases_wrote_them(originals)
        if "twice" in written_by:
            progress = cluster.topics.compacted("redrive-progress")
            cluster.topics.ensure(progress)
            done = {"schema_version": 1, "offsets": [[0, 3]]}
            cluster.send(progress, [done], key=cluster.topics.id(cluster.topics.dead_letters))
            cluster.send_labels(refused, partition=0, headers=[REDRIVEN])
            letters_as_earlier_releases_wrote_them(
                one for one in cluster.records(cluster.topics.labels, 8) if one.headers
            )
        deployment.skip_partition(0)
    assert "Sent back 3" in deployment.run("redrive")
    deployment.learn(scale=ESCI)
    assert deployment.pool("e0", "e1", "e2") == ["irrelevant", None, "relevant"]
    assert deployment.replica.pool.get("e2").labeled_at_us == 1000 * originals[2].timestamp_ms


def test_retract_covers_a_label_that_waits_for_a_redrive(deployment, cluster):
    cluster.send_labels([event("e0", label="irrelevant"), event("e0", grade="Exact"), event("e1", grade="Exact")])
    deployment.learn()
    assert "Retracted 2" in deployment.run("retract", "--id", "e0", "--id", "e1")
    deployment.run("redrive")
    deployment.learn(scale=ESCI)
    assert deployment.pool("e0", "e1") == [None, None]


def test_a_file_that_is_sent_again_changes_nothing(deployment):
    rows = [row(f"e{n}", "relevant", source="a", labeled_at="2025-03-01" * (n == 3)) for n in range(4)]
    deployment.run("send", "labels", save("labels.csv", rows))
    deployment.run("send", "labels", save("fix.csv", [rows[0] | {"label": "irrelevant"}]))
    deployment.learn()
    deployment.run("retract", "--id", "e1", "--id", "e3")  # The learner has not seen this when the file comes again.
    said = deployment.run("send", "labels", "labels.csv")
    deployment.learn()
    assert deployment.pool("e0", "e1", "e2", "e3") == ["irrelevant", None, "relevant", None]
    assert all(words in said for words in ("Sent 0", "Passed over 4 rows", "replaced 3"))

    rows[2]["label"] = "irrelevant"
    assert "Sent 1 " in deployment.run("send", "labels", save("labels.csv", rows))
    deployment.run("send", "labels", save("one.csv", rows[1::2]), "--restore")
    deployment.learn()
    assert deployment.pool("e0", "e1", "e2", "e3") == ["irrelevant", "relevant", "irrelevant", "relevant"]


def test_the_same_labels_in_another_form_undo_no_retraction(deployment):
    deployment.run("send", "labels", save("first.csv", [row("e0", "relevant", source="a")]))
    save("whole.csv", [row(key, "relevant", source="a") for key in ("e1", "e2")])
    deployment.run("send", "labels", "whole.csv", "--id-only")
    deployment.learn()
    deployment.run("export", "labels", "--out", "export.csv")  # It gives each label a date.
    deployment.run("retract", "--id", "e0", "--id", "e1")
    deployment.learn()
    assert "Sent 0 " in deployment.run("send", "labels", "export.csv")
    assert "Sent 1 " in deployment.run("send", "labels", "whole.csv")  # That row brings the pair that e2 lacked.
    deployment.learn()
    assert deployment.pool("e0", "e1", "e2") == [None, None, "relevant"]


def test_restore_makes_a_row_stand_against_a_correction_with_a_later_date(deployment):
    rows = [row(key, "relevant", source="a", labeled_at="2025-03-01") for key in ("e0", "e1")]
    deployment.run("send", "labels", save("labels.csv", rows))
    deployment.run("send", "labels", save("fix.csv", [rows[0] | {"label": "irrelevant", "labeled_at": "2025-03-02"}]))
    deployment.run("send", "labels", "labels.csv", "--restore")
    deployment.learn()
    assert deployment.pool("e0", "e1") == ["relevant", "relevant"]
    assert deployment.replica.pool.get("e1").labeled_at_us == 1_740_787_200_000_000


def test_retract_counts_the_label_of_every_judge_that_it_removes(deployment):
    deployment.run("send", "labels", save("labels.csv", [row("e0", "relevant", source=name) for name in "abc"]))
    report = json.loads(deployment.run("retract", "--id", "e0", "--dry-run", "--json"))
    assert (report["retracted"], report["by_source"]) == (3, {"a": 1, "b": 1, "c": 1})


def test_a_file_whose_labels_were_refused_can_be_sent_again(deployment):
    save("labels.csv", [row("e0", "relevant", grade="Fine")])
    deployment.run("send", "labels", "labels.csv")
    deployment.learn(scale=DIGITS)
    assert "Sent 1 " in deployment.run("send", "labels", "labels.csv")


def test_a_sheet_counts_once_and_a_new_sheet_answers_a_request_that_was_opened_again(deployment):
    for decision in ToyEngine(shop(10, "seed")).decide(shop(2, "e"), SimulatedLlm(lambda *_: 0.9)):
        deployment.request_review(ReviewRequest(**dict(decision), reason="audit"))

    def answered(name):
        deployment.run("review", "--out", name, "--judge", "a")
        return save(name, [one | {"label": "relevant"} for one in read_csv(name)])

    deployment.run("send", "labels", answered("one.csv"))
    deployment.run("retract", "--id", "e0")
    said = deployment.run("send", "labels", "one.csv")
    deployment.learn()
    assert (deployment.pool("e0", "e1"), "Passed over 2 rows" in said) == ([None, "relevant"], True)
    assert "Sent 1 " in deployment.run("send", "labels", answered("two.csv"))
    assert "Sent 0 " in deployment.run("send", "labels", "two.csv")


def test_logged_labels_count_in_every_command_after_their_grades_have_left_the_scale(deployment, cluster):
    decisions = ToyEngine(shop(10, "seed")).decide(shop(4, "e"), SimulatedLlm(lambda *_: 0.9))
    deployment.decide(one.model_copy(update={"review": "audit"}) for one in decisions)
    for decision in decisions:
        deployment.request_review(ReviewRequest(**dict(decision), reason="audit"))
    grades = [*ESCI["relevant"], *ESCI["irrelevant"]]
    cluster.send_labels({"event_id": f"e{n}", "grade": grade, "source": "a"} for n, grade in enumerate(grades))
    deployment.learn(decisions, scale=ESCI)
    narrower = {"scale": json.dumps({"relevant": ["Exact"], "irrelevant": ["Off"]})}
    assert [
        json.loads(deployment.run("measure", "--json", **narrower))["overall"]["audited"],
        deployment.run("review", "--out", "sheet.csv", **narrower).split()[1],
        deployment.run("retract", "--source", "a", **narrower).split()[-2],
        deployment.run("export", "labels", "--out", "labels.csv", **narrower).split()[1],
    ] == [4, "0", "4", "0"]
