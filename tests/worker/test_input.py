"""Input as people really send it."""

import json

from confluent_kafka import Producer
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from streamer.kafka.topics import Topic
from tests.support.checks import CLEAN, audit, conforms, headers
from tests.support.cluster import event
from tests.support.raw import produce_with_header
from tests.support.waiting import until

UNUSUAL = [
    {"event_id": 17, "query": "numeric id", "ad": {"id": 9, "title": "t"}},
    {"event_id": "nulls", "query": "q", "ad": {"title": "t2", "url": None, "keywords": None}, "locale": None},
    {"event_id": "scripts", "query": "ナイキ נעליים 👟", "ad": "حذاء رياضي"},
    {"event_id": "controls", "query": "a\x00b\x1b[31m", "ad": "line\r\nbreak\u2028"},
    {"event_id": "formats", "query": "{query} {0} %s %(x)d", "ad": "{ad} 100% $label \\1"},
    {"event_id": "long", "query": "q " * 5_000, "ad": {"title": "t", "description": "word " * 40_000}},
    event("metadata", metadata={"big": 2**70 + 1, "list": [1.5, None, {"a": "é"}]}),
]
BROKEN = {
    b"": "empty",
    b"\xff\xfe{": "not UTF-8",
    b"[1]": "JSON object",
    json.dumps(event("big", metadata="x" * 900_000)).encode(): "the limit is 262,144",
    b'{"metadata": ' + b"[" * 50_000 + b"]" * 50_000 + b"}": "nesting",
    json.dumps(event("type", query=["a"])).encode(): "query: ",
    json.dumps(event("part", ad={"title": 5})).encode(): "ad.title: ",
}


def test_unusual_events_come_out_whole_and_broken_ones_keep_their_bytes(cluster, llm):
    cluster.seed()
    sizes = []
    llm.respond = lambda ad, body: sizes.append(len(body["messages"][-1]["content"]))
    worker = cluster.start()
    cluster.send_events(BROKEN, partition=0, key=b"\x00key")
    cluster.send_events([*UNUSUAL, b"\xef\xbb\xbf" + json.dumps(event("bom")).encode()], partition=0)
    until(cluster.all_committed)

    assert audit(cluster) == CLEAN
    for offset, (letter, (raw, cause)) in enumerate(zip(cluster.dead_letters(7), BROKEN.items(), strict=True)):
        assert (letter.key, letter.value) == (b"\x00key", raw)
        assert cause in headers(letter)["streamer.detail"]
        assert headers(letter)["streamer.source.offset"] == str(offset)
    decisions = {decision["event_id"]: decision for decision in cluster.decisions(8)}
    assert all(conforms(decision, "labeled-events") for decision in decisions.values())
    for sent in UNUSUAL:
        decision = decisions[str(sent["event_id"])]
        assert (decision["query"], decision["metadata"]) == (sent["query"], sent.get("metadata"))
    assert decisions["long"]["ad"]["description"] == "word " * 40_000
    assert max(sizes) < 6_000

    cluster.send_labels({"event_id": sent["event_id"], "label": "relevant"} for sent in UNUSUAL)
    worker.reaches("model_records", len(UNUSUAL), state="rewarded")


def test_a_topic_of_another_shape_is_mapped(cluster):
    cluster.seed()
    clicks = Topic(cluster.prefix + "impressions", 2, {})
    cluster.topics.ensure(clicks)
    paths = {"event_id": "@key", "query": "search.text", "title": "creative.lines.0", "metadata": "@value"}
    cluster.start(input__topic=clicks.name, **{f"input__fields__{name}": path for name, path in paths.items()})
    impression = {"search": {"text": "red shoes"}, "creative": {"lines": ["Red Runner", "Buy now"]}}
    cluster.send(clicks, [impression, {"creative": {"lines": ["x"]}}], key="k1")

    (decision,) = cluster.decisions(1)
    assert (decision["event_id"], decision["query"], decision["ad"]["title"]) == ("k1", "red shoes", "Red Runner")
    assert decision["metadata"] == impression
    assert "Not found: search.text (for query)" in headers(cluster.dead_letters(1)[0])["streamer.detail"]


def test_records_that_cannot_be_copied_whole_get_letters_that_point_to_them(cluster):
    cluster.seed()
    small = [ConfigEntry("max.message.bytes", "2000000", incremental_operation=AlterConfigOpType.SET)]
    resource = ConfigResource("topic", cluster.topics.dead_letters.name, incremental_configs=small)
    cluster.kafka.admin.incremental_alter_configs([resource])[resource].result()
    worker = cluster.start()
    compressing = {"compression.type": "gzip", "message.max.bytes": 30 * 2**20}
    cluster.producer = Producer({"bootstrap.servers": cluster.settings.kafka.bootstrap_servers, **compressing})
    for topic in (cluster.topics.events, cluster.topics.labels):
        cluster.send(topic, [b" " * 17 * 2**20, b" " * 3 * 2**20, b" " * 2**20], partition=0)
        for value in (b"{", json.dumps(event("odd header", label="relevant")).encode()):
            produce_with_header(cluster.settings.kafka.bootstrap_servers, topic.name, value, b"\xff\xfe")

    letters = cluster.dead_letters(8)
    facts = sorted((len(letter.value or b""), headers(letter).get("streamer.omitted")) for letter in letters)
    assert facts == [(0, "record")] * 4 + [(1, "headers")] * 2 + [(2**20, None)] * 2
    assert all(conforms(headers(letter), "dead-letters") for letter in letters)
    worker.reaches("pool_size", 21)
    assert cluster.decisions(1)[0]["event_id"] == "odd header"
    assert "Sent back 2 dead letters.\n6 are too large" in cluster.command("redrive").stdout
