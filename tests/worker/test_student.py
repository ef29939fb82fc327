import json
import signal

from tests.support.checks import CLEAN, audit, conforms
from tests.support.fakes import shop
from tests.support.stub_llm import learnable
from tests.support.waiting import until

STUDENT = {"skip__disagreement": 0.1, "student__min_answers": 200, "TEST_STUDENT_BYTES": 9_000_000}


def test_a_student_takes_over_and_outlives_a_killed_trainer_and_a_corrupt_chunk(cluster, llm, tmp_path):
    llm.respond, topic = learnable, cluster.topics.students

    def label(name, count):
        before = len(cluster.decisions())
        cluster.send_events(one.event.model_dump(exclude_none=True) for one in shop(count, name))
        return cluster.decisions(before + count)[before:]

    cluster.seed()
    labeler, doomed = cluster.start("labeler", **STUDENT), cluster.start("trainer", **STUDENT)
    learner = cluster.start("learner")
    doomed.reaches("trainer_active", 1)
    doomed.process.send_signal(signal.SIGUSR2)
    assert {one["decided_by"] for one in label("first", 500)} == {"llm"}
    assert doomed.exit_code() == -signal.SIGKILL
    assert labeler.metric("student_certified") == 0
    learner.kill()

    cluster.start("trainer", **STUDENT)
    labeler.reaches("student_certified", 1, query="met")
    decisions = label("second", 150)
    taken = [one for one in decisions if one["decided_by"] == "student"]
    assert len(taken) > 40
    assert all(conforms(one, "labeled-events") for one in decisions)
    assert all(one["llm"] is None and one["student"]["version"] for one in taken)
    assert labeler.metric("decisions_total", decided_by="student") == len(taken)

    def chunks():
        return {r.key: r.value for r in cluster.records(topic) if r.key.startswith(b"chunk")}

    key, value = [chunk for chunk in chunks().items() if chunk[1]][-1]
    cluster.send(topic, [b"corrupt"], key=key)
    until(lambda: chunks()[key] == value, what="the student to be published again")
    assert audit(cluster) == CLEAN

    until(lambda: f"saved {len(taken)} of" in cluster.status())
    shown = cluster.command("explain", taken[0]["event_id"], toy_embedder=True, **STUDENT).stdout
    assert f"student {taken[0]['student']['version']}" in shown
    assert "disagreement" in shown
    assert cluster.command("export", "student", "--out", tmp_path / "model").returncode == 0
    assert json.loads((tmp_path / "model/quality.json").read_text())["certified"]["met"]["bound"] <= 0.1

    cluster.kafka.admin.delete_topics([topic.name])[topic.name].result()
    until(lambda: "was recreated" in labeler.log)
    until(
        lambda: (
            labeler.log.count("student loaded")
            > labeler.log[: labeler.log.index("was recreated")].count("student loaded")
        )
    )
