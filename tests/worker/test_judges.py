import base64
import json
from contextlib import closing

from streamer.embedding.vectors import pack
from streamer.kafka.generations import labels_group
from streamer.kafka.labels import parse_labels
from streamer.kafka.reader import Reader
from streamer.kafka.writer import Writer
from streamer.learning.updates import generation_of
from streamer.records.pairs import Pair
from tests.support.checks import conforms, headers
from tests.support.cluster import Cluster, event
from tests.support.fakes import ESCI, WordEmbedder
from tests.support.stub_llm import grading
from tests.support.waiting import until

GRADED = {"scale": json.dumps(ESCI), "labels__resolve": "vote"}


def pool_of(cluster):
    records = cluster.model_log().items()
    return {
        key: (r["judgment"]["label"], r["judgment"].get("grade"), r["judgment"].get("reason"), r["vectors"])
        for key, r in records
    }


def test_grades_votes_a_tie_a_withdrawal_and_an_export(cluster, llm, tmp_path, broker):
    llm.respond = grading
    cluster.seed()
    worker = cluster.start(**GRADED, llm__reasons=True)
    cluster.send_events([event("e0"), event("e1", query="=1+1", ad={"title": "-50% off"})])
    decisions = cluster.decisions(2)
    assert all(conforms(one, "labeled-events") and one["llm"]["reason"] for one in decisions)
    assert all(abs(one["grade_probabilities"]["Exact"] - one["probability"]) < 1e-5 for one in decisions)
    cluster.send_labels(
        {"event_id": key, "grade": grade, "source": source, "reason": f"{source} says so"}
        for key, grade, source in [
            ("e0", "exact", "a"),
            ("e0", "Complement", "b"),
            ("e1", "Substitute", "a"),
            ("e1", "Fine", "b"),
        ]
    )
    assert "the grades are Exact" in headers(cluster.dead_letters(1)[0])["streamer.detail"]
    (request,) = cluster.records(cluster.topics.reviews, 1)
    assert (request.key, json.loads(request.value)["reason"]) == (b"e0", "tie")
    worker.reaches("model_records", 1, state="tied")
    assert worker.metric("grades_total") == 2
    until(lambda: "Two judges agree 0.0%" in cluster.status())

    with Cluster(broker, llm.url, tmp_path / "new") as new:
        new.folder.mkdir()
        other = new.start("learner", **GRADED)
        assert cluster.command("export", "labels", "--out", tmp_path / "labels.csv", **GRADED).returncode == 0
        assert new.command("send", "labels", tmp_path / "labels.csv", **GRADED).returncode == 0
        other.reaches("expert_labels_total", 23)
        assert pool_of(new) == pool_of(cluster)

    report = json.loads(cluster.command("retract", "--source", "b", "--json", **GRADED).stdout)
    assert (report["retracted"], report["still_labelled"]) == (2, ["e0", "e1"])  # One waits in dead-letters.
    worker.reaches("model_records", 2, state="rewarded")
    shown = " ".join(cluster.command("explain", "e0", toy_embedder=True, **GRADED).stdout.split())
    assert all(words in shown for words in ("its reason It is", 'relevant (Exact) (source: a): "a says so"'))

    for options, count in ((["--since", "2020-01-01"], 2), (["--until", "2020-01-01"], 0)):
        cluster.command("export", "decisions", "--out", tmp_path / "decisions.jsonl", *options)
        assert len([line for line in (tmp_path / "decisions.jsonl").read_text().splitlines() if line]) == count


def test_labels_that_format_1_overwrote_come_back(cluster):
    cluster.send_labels(
        event("e0", label=label, source=source) for label, source in (("relevant", "a"), ("irrelevant", "b"))
    )
    topics, pair = cluster.topics, Pair("query e0", "ad e0")
    version = max(parse_labels(cluster.records(topics.labels, 2), topics.inputs)[0])
    as_format_1_wrote_it = {
        "schema_version": 1,
        "generation": generation_of("words"),
        "event_id": "e0",
        "judgment": {"label": "irrelevant", "version": version, "source": "b", "decision_id": None},
        "first_label_ms": version.timestamp_ms,
        "stated": {"pair": {"query": pair.query, "ad": pair.ad}, "version": version},
        "trial": None,
        "vectors": base64.urlsafe_b64encode(pack(WordEmbedder().embed([pair]))).decode(),
    }
    cluster.send(topics.log, [as_format_1_wrote_it])
    with closing(Reader(cluster.kafka, topics.labels.name, labels_group(topics.id(topics.log)))) as reader:
        Writer(cluster.kafka, "test").write([], reader.progress({version.partition: 2}))
    worker = cluster.start("learner")
    worker.reaches("pool_size", 1, label="irrelevant")
    assert cluster.command("retract", "--source", "b").returncode == 0
    worker.reaches("pool_size", 1, label="relevant")
    until(lambda: any(record.key.startswith(b"replayed/") for record in cluster.records(topics.summary)))
