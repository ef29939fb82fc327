import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from streamer.errors import Reject
from streamer.kafka.inputs import Inputs
from streamer.kafka.reader import Incoming
from streamer.kafka.wire.codec import Codec
from streamer.settings import Settings

ROW = {"q": "kettle", "lines": ["Steel kettle"]}


def inputs(**given):
    settings = Settings(input=given, scale={"relevant": ["good", "true"], "irrelevant": ["bad"]})
    return Inputs(settings, Codec(settings.registry, "out"))


def incoming(value, topic="theirs", key=None, headers=()):
    return Incoming(topic, 0, 0, 0, key, json.dumps(value).encode(), list(headers))


@pytest.mark.parametrize(
    ("value", "prefix"),
    [
        ({"schema": {}, "payload": ROW}, "payload"),
        ({"payload": {"op": "u", "after": json.dumps(ROW)}}, "payload.after"),
        ({"log.line": json.dumps({"body": json.dumps(ROW)})}, "log.line.body"),
        ({}, "@header.x.request"),
    ],
)
def test_paths_reach_into_envelopes(value, prefix):
    paths = {
        "event_id": "@key.payload.id",
        "query": f"{prefix}.q",
        "title": f"{prefix}.lines.0",
        "locale": "@header.lang",
    }
    headers = [("x.request", json.dumps(ROW).encode()), ("lang", b"de")]
    event = inputs(fields=paths).event(incoming(value, key=b'{"payload": {"id": 7}}', headers=headers))
    assert (event.event_id, event.query, event.ad.title, event.locale) == ("7", "kettle", "Steel kettle", "de")


def test_a_deleted_row_is_skipped_and_a_missing_path_is_named():
    reader = inputs(fields={"query": "after.q", "title": "after.lines.0"})
    assert reader.event(incoming({"op": "d", "before": ROW, "after": None})) is None
    with pytest.raises(Reject, match=r"Not found: after\.q"):
        reader.event(incoming({"op": "c", "after": "[" * 100_000}))


def test_labels_of_another_shape_are_mapped_only_on_their_own_topic():
    reader = inputs(label_topic="theirs", label_fields={"event_id": "id", "grade": "verdict.ok", "source": "by"})
    label = reader.label(incoming({"id": 1, "verdict": {"ok": True}, "by": "a"}))
    assert (label.event_id, label.label, label.source) == ("1", "relevant", "a")
    assert reader.label(incoming({"event_id": 1, "label": "irrelevant"}, "expert-labels")).label == "irrelevant"


def test_a_label_whose_path_is_missing_retracts_nothing():
    with pytest.raises(Reject, match="Not found: verdict"):
        inputs(label_topic="theirs", label_fields={"event_id": "id", "label": "verdict"}).label(incoming({"id": 1}))


def sample_label(name):
    given = json.loads((Path(__file__).with_name("cases") / f"kafka-debezium-{name}.json").read_text())
    return inputs(label_topic="theirs", label_fields=given["label_fields"]).label(incoming(given["value"]))


def test_debeziums_sample_labels():
    assert sample_label("days").labeled_at == datetime(2026, 3, 2, tzinfo=UTC)
    assert sample_label("micros").labeled_at == datetime(2026, 3, 2, 10, tzinfo=UTC)
    assert sample_label("rewritten-delete") is None


WHOLE = {"event_id": "e1", "query": "kettle", "ad": "Steel kettle", "label": "relevant"}


@pytest.mark.parametrize("kind", ["event", "label"])
@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        (lambda row: row, None),
        (lambda row: row, ""),
        (lambda row: {"schema": {}, "payload": row}, "payload."),
        (lambda row: {"message": json.dumps({"row": row})}, "@value.message.row."),
    ],
)
def test_a_rewritten_delete_is_skipped_wherever_the_row_is(kind, wrap, prefix):
    paths = (
        {} if prefix is None else {"event_id": f"{prefix}event_id", "query": f"{prefix}query", "title": f"{prefix}ad"}
    )
    label_paths = paths and paths | {"label": f"{prefix}label"}
    read = getattr(inputs(fields=paths, label_topic="theirs", label_fields=label_paths), kind)
    for mark in ({"__deleted": "true"}, {"__deleted": True}, {"__op": "d"}):
        assert read(incoming(wrap(WHOLE | mark))) is None
    for mark in ({"__deleted": "false", "__op": "u"}, {"__deleted": None}, {"op": "d"}):
        assert read(incoming(wrap(WHOLE | mark))).event_id == "e1"


def test_a_delete_is_skipped_with_no_paths_and_with_paths_that_find_the_old_row():
    delete = {"op": "d", "before": WHOLE, "after": None}
    assert inputs().label(incoming({"payload": delete})) is None
    assert inputs().event(incoming({"payload": WHOLE | {"__deleted": "true"}})) is None
    assert inputs(fields={"query": "before.query", "title": "before.ad"}).event(incoming(delete)) is None


def with_bytes(fields, value):
    """A record with these bytes in place of the text `?`."""
    return incoming(None)._replace(value=json.dumps(fields).encode().replace(b'"?"', value))


@pytest.mark.parametrize(
    ("value", "passed_on"), [(b'"caf\xe9"', "caf\ufffd"), (b"NaN", None), (b"-Infinity", None), (b"1e999", None)]
)
def test_a_json_field_that_nothing_reads_spoils_nothing(value, passed_on):
    record = with_bytes(WHOLE | {"query": "cut \ud83d", "ad": {"title": "t", "extra": "?"}, "extra": "?"}, value)
    assert inputs().event(record).query == inputs().label(record).query == "cut \ufffd"
    event = inputs(fields={"metadata": "@value"}).event(record)
    assert json.loads(event.to_json())["metadata"]["extra"] == passed_on


def test_nor_does_one_in_the_metadata_or_in_a_text_that_holds_json():
    assert inputs().event(with_bytes(WHOLE | {"metadata": "?"}, b'[NaN, "\xff"]')).metadata == [None, "\ufffd"]
    record = with_bytes(WHOLE | {"inner": "?"}, rb'"{\"score\": NaN, \"q\": \"lamp\"}"')
    assert inputs(fields={"query": "inner.q"}).event(record).query == "lamp"


@pytest.mark.parametrize(
    ("changed", "value", "said"),
    [
        ({"event_id": "?"}, b'"\xff"', "event_id: it is not UTF-8"),
        ({"ad": "?"}, b'"\xff"', "ad: it is not UTF-8"),
        ({"ad": {"keywords": ["?"]}}, b'"\xff"', "ad.keywords: it is not UTF-8"),
        ({"label": "?"}, b"NaN", "label: "),
        ({"grade": "?"}, b"NaN", "grade: "),
        ({"labeled_at": "?"}, b"NaN", "labeled_at: "),
        ({"extra": "?"}, b"[" * 70 + b"NaN" + b"]" * 70, "nesting deeper"),
        ({"extra": "?"}, b"[" * 700 + b"NaN" + b"]" * 700, "nesting deeper"),
    ],
    ids=range(8),
)
def test_a_field_that_is_read_and_the_limits_are_still_checked(changed, value, said):
    with pytest.raises(Reject, match=said):
        inputs().label(with_bytes(WHOLE | changed, value))
