"""Avro records, as other programs write them."""

import io
import json

import fastavro
import pytest

from streamer.errors import Reject
from tests.kafka.fake_registry import incoming, outcomes_of_changed_bytes

PAIR = {"event_id": "e1", "query": "kettle", "ad": "Steel kettle"}


def record_type(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


def event_type(**more):
    return record_type("Event", **dict.fromkeys(PAIR, "string"), **more)


def encoded(kind, value):
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, kind, value)
    return buffer.getvalue()


def logical(kind, meaning, **more):
    return {"type": kind, "logicalType": meaning, **more}


EVENT = encoded(event_type(), PAIR)
# A field's type, its bytes, and what the metadata holds for it.
VALUES = {
    "time": (logical("long", "timestamp-micros"), encoded("long", 1772445600000001), "2026-03-02T10:00:00.000001Z"),
    "endless time": (logical("long", "timestamp-millis"), encoded("long", 2**63 - 1), 2**63 - 1),
    "in a union": (["null", logical("long", "local-timestamp-micros")], b"\2" + encoded("long", -(2**63)), -(2**63)),
    "endless date": (logical("int", "date"), encoded("int", 2**31 - 1), 2**31 - 1),
    "closing time": (logical("int", "time-millis"), encoded("int", 86_400_000), 86_400_000),
    "bad uuid": (logical("string", "uuid"), encoded("string", "n/a"), "n/a"),
    "decimal": (logical("fixed", "decimal", name="Bid", size=2, precision=4, scale=2), b"\4\xd8", "12.40"),
    "bad decimal": (logical("bytes", "decimal", precision=-1, scale=2), encoded("bytes", b"\xff"), "/w=="),
    "bad text": ("string", encoded("bytes", b"caf\xe9"), "caf\ufffd"),
    "bad key": ({"type": "map", "values": "int"}, b"\2\2\xff\2\0", {"\ufffd": 1}),
    "infinity": ("double", encoded("double", float("inf")), None),
}


@pytest.mark.parametrize("name", VALUES)
def test_each_kind_of_value_is_passed_on_and_none_spoils_the_record(fake, name):
    kind, value, expected = VALUES[name]
    record = incoming(fake.add(event_type(extra=kind), "AVRO") + EVENT + value)
    event = fake.reader(fields={"metadata": "@value"})[0].event(record)
    assert json.loads(event.to_json())["metadata"] == PAIR | {"extra": expected}


def test_a_default_of_the_wrong_type_spoils_nothing(fake):
    schema = event_type()
    schema["fields"][0]["default"] = None
    assert fake.reader()[0].event(incoming(fake.add(schema, "AVRO") + EVENT)).event_id == "e1"


def test_an_endless_time_is_no_date_for_a_label(fake):
    kind, value, _ = VALUES["endless time"]
    start = fake.add(record_type("Label", event_id="string", label="string", labeled_at=kind), "AVRO")
    with pytest.raises(Reject, match="labeled_at: "):
        fake.reader()[0].label(incoming(start + encoded("string", "e1") + encoded("string", "relevant") + value))


@pytest.mark.parametrize(
    "child", [["null", "Node"], {"type": "array", "items": "Node"}, ["null", record_type("Other", node="Node")], "Node"]
)
def test_endless_nesting_is_a_dead_letter_and_no_crash(fake, child):
    start = fake.add(event_type(tree=record_type("Node", child=child)), "AVRO")
    with pytest.raises(Reject, match="nesting deeper than 64"):
        fake.reader()[0].event(incoming(start + EVENT + b"\2" * 200_000))


def test_a_recursive_schema_is_read_up_to_the_limit(fake):
    side = {"type": "enum", "name": "Side", "symbols": ["LEFT"]}
    node = record_type("shop.Node", left=["null", "Node"], right=["null", "shop.Node"], side=side)
    schema = event_type(metadata=node)
    start = fake.add(schema, "AVRO")
    tree = None
    for _ in range(63):
        tree = {"left": tree, "right": None, "side": "LEFT"}
    record = incoming(start + EVENT + b"\2" * 62 + b"\0" + b"\0\0" * 63)
    assert fake.reader()[0].event(record).metadata == tree


def test_changed_bytes_give_an_event_or_a_dead_letter(fake):
    start = fake.add(event_type(**{f"f{n}": kind for n, (kind, _, _) in enumerate(VALUES.values())}), "AVRO")
    whole = EVENT + b"".join(value for _, value, _ in VALUES.values())
    assert outcomes_of_changed_bytes(fake, start, whole) == {"event", "invalid"}
