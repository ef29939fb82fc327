import json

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
