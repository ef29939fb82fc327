"""Protobuf records and schemas, as other programs write them."""

import json
import struct
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from streamer.errors import Reject
from streamer.kafka.errors import RegistryDown
from tests.kafka.fake_registry import incoming, outcomes_of_changed_bytes

CASES = Path(__file__).with_name("cases")
PAIR = "string event_id = 1; string query = 2; string ad = 3;"
PLAIN = f'syntax = "proto3"; message Event {{ {PAIR} }}'


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*values, start=1):
    """Encode the values as consecutive fields. None leaves one out."""
    encoded = b""
    for number, value in enumerate(values, start):
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        elif isinstance(value, float):
            encoded += varint(number << 3 | 1) + struct.pack("<d", value)
        elif value is not None:
            encoded += varint(number << 3 | 2) + varint(len(value)) + value
    return encoded


EVENT = message(b"e1", b"kettle", b"Steel kettle")


def case(fake, name):
    given = json.loads((CASES / f"protobuf-{name}.json").read_text())
    fake.add(given["schema"])
    return fake.reader()[0], incoming(bytes.fromhex(given["record_hex"]))


@pytest.mark.parametrize(("name", "metadata"), [("any", None), ("no-index", None), ("decimal", {"spend": "12.40"})])
def test_the_sample_events(fake, name, metadata):
    inputs, record = case(fake, name)
    event = inputs.event(record)
    assert (event.event_id, event.query, event.metadata) == ("e1", "théière", metadata)


def test_the_sample_label(fake):
    inputs, record = case(fake, "date")
    label = inputs.label(record)
    assert (label.label, label.labeled_at) == ("relevant", datetime(2026, 3, 2, tzinfo=UTC))


NOON = (2026, 3, 2, 12, 0, 0, 0)
ZERO_CLOCK = {"hours": 0, "minutes": 0, "seconds": 0, "nanos": 0}
# A field's type, its bytes, and what the metadata holds for it.
VALUES = {
    "time": ("google.protobuf.Timestamp", message(1772445600, 5_000_000), "2026-03-02T10:00:00.005Z"),
    "endless time": ("google.protobuf.Timestamp", message(2**63 - 1), {"seconds": 2**63 - 1, "nanos": 0}),
    "duration": ("google.protobuf.Duration", message(90), "90s"),
    "endless duration": ("google.protobuf.Duration", message(2**62, -1), {"seconds": 2**62, "nanos": -1}),
    "mask": ("google.protobuf.FieldMask", message(b"Not_Valid"), {"paths": ["Not_Valid"]}),
    "wrapper": ("google.protobuf.StringValue", b"", ""),
    "bad wrapper": ("google.protobuf.StringValue", message(b"a\xff"), "a\ufffd"),
    "struct": ("google.protobuf.Struct", message(message(b"n", message(None, 2.0))), {"n": 2}),
    "nan in struct": ("google.protobuf.Struct", message(message(b"n", message(None, float("nan")))), {"n": None}),
    "list": ("google.protobuf.ListValue", message(message(0)) + message(message(None, None, b"a")), [None, "a"]),
    "unknown any": ("google.protobuf.Any", message(b"x/ops.Trace", b"\xff"), {"@type": "x/ops.Trace", "value": "/w=="}),
    "known any": ("google.protobuf.Any", message(b"x/Note", message(b"a")), {"@type": "x/Note", "the_text": "a"}),
    "broken any": ("google.protobuf.Any", message(b"x/Note", b"\xff"), {"@type": "x/Note", "value": "/w=="}),
    "partial date": ("google.type.Date", message(0, 3, 2), {"year": 0, "month": 3, "day": 2}),
    "time of day": ("google.type.TimeOfDay", message(9, 30), "09:30:00"),
    "closing time": ("google.type.TimeOfDay", message(24), ZERO_CLOCK | {"hours": 24}),
    "local time": ("google.type.DateTime", message(*NOON), "2026-03-02T12:00:00"),
    "offset time": ("google.type.DateTime", message(*NOON, message(-3600)), "2026-03-02T12:00:00-01:00"),
    "zoned time": ("google.type.DateTime", message(*NOON, None, message(b"Asia/Tokyo")), "2026-03-02T12:00:00+09:00"),
    "decimal": ("google.type.Decimal", message(b"12.40"), "12.40"),
    "negative decimal": ("confluent.type.Decimal", message(b"\xfb\x28", 4, 2), "-12.40"),
    "money": (
        "google.type.Money",
        message(b"EUR", -12, -400_000_000),
        {"currency_code": "EUR", "units": -12, "nanos": -400_000_000, "amount": "-12.4"},
    ),
    "bad text": ("string", b"caf\xe9", "caf\ufffd"),
    "bad map": ("map<string, string>", message(b"k\xff", b"v\xff"), {"k\ufffd": "v\ufffd"}),
}
IMPORTS = [
    *(f"google/protobuf/{name}" for name in ("any", "duration", "field_mask", "struct", "timestamp", "wrappers")),
    *(f"google/type/{name}" for name in ("date", "datetime", "decimal", "money", "timeofday")),
    "confluent/type/decimal",
]


def wide_schema():
    imports = "".join(f'import "{name}.proto";' for name in IMPORTS)
    fields = "".join(f"{kind} f{number} = {number};" for number, (kind, _, _) in enumerate(VALUES.values(), 4))
    return f'syntax = "proto3"; {imports} message Event {{ {PAIR} {fields} }} message Note {{ string the_text = 1; }}'


def test_each_kind_of_value_is_passed_on_and_none_spoils_the_record(fake):
    start = fake.add(wide_schema()) + b"\0" + EVENT
    inputs, _ = fake.reader(fields={"metadata": "@value"})
    for number, (name, (_, encoded, expected)) in enumerate(VALUES.items(), 4):
        event = inputs.event(incoming(start + message(encoded, start=number)))
        assert json.loads(event.to_json())["metadata"][f"f{number}"] == expected, name


def test_changed_bytes_give_an_event_or_a_dead_letter(fake):
    start = fake.add(wide_schema())
    whole = b"\0" + EVENT + message(*(encoded for _, encoded, _ in VALUES.values()), start=4)
    assert outcomes_of_changed_bytes(fake, start, whole) == {"event", "invalid"}


def test_a_query_that_is_not_utf8_is_named(fake):
    record = incoming(fake.add(PLAIN) + b"\0" + message(b"e1", b"caf\xe9", b"Beans"))
    with pytest.raises(Reject, match="query: it is not UTF-8"):
        fake.reader()[0].event(record)


def test_with_no_index_one_of_several_messages_is_not_guessed(fake):
    record = incoming(fake.add(PLAIN + f"message Other {{ {PAIR} }}") + EVENT)
    with pytest.raises(Reject, match="message index is missing"):
        fake.reader()[0].event(record)


CANONICAL = f"""syntax = "proto3";
message Event {{
  {PAIR}
  repeated .Event.MetadataEntry metadata = 4;
  message MetadataEntry {{
    option map_entry = true;
    string key = 1;
    string value = 2;
  }}
}}"""


def test_a_map_in_canonical_text(fake):
    record = incoming(fake.add(CANONICAL) + b"\0" + EVENT + message(message(b"k", b"v"), start=4))
    assert fake.reader()[0].event(record).metadata == {"k": "v"}


def descriptor(text):
    return text_format.Parse(f'name: "default" syntax: "proto3" {text}', FileDescriptorProto())


def test_descriptors_are_asked_for_and_need_no_compiler(fake, monkeypatch):
    ad = descriptor('message_type { name: "Ad" field { name: "title" number: 1 type: TYPE_STRING } }')
    event = descriptor("""dependency: "ad.proto" message_type { name: "Event"
        field { name: "event_id" number: 1 type: TYPE_STRING }
        field { name: "query" number: 2 type: TYPE_STRING }
        field { name: "ad" number: 3 type_name: "Ad" } }""")
    fake.add("text of an ad", subject="ad", number=2, descriptor=ad)
    start = fake.add("text of an event", descriptor=event, references={"ad.proto": "ad"})
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    record = incoming(start + b"\0" + message(b"e1", b"kettle", message(b"Steel kettle")))
    assert fake.reader()[0].event(record).ad.title == "Steel kettle"


def test_text_serves_where_descriptors_are_not_offered_but_not_where_the_registry_fails(fake):
    record = incoming(fake.add(PLAIN) + b"\0" + EVENT)
    fake.serialized_status = 501
    assert fake.reader()[0].event(record).query == "kettle"
    fake.serialized_status = 503
    with pytest.raises(RegistryDown, match="HTTP 503"):
        fake.reader()[0].event(record)


def test_no_temporary_folder_is_needed_even_for_a_large_reference(fake, monkeypatch, tmp_path):
    many = "".join(f"message Unused{number}{'x' * 200} {{}}" for number in range(500))
    fake.add(f'syntax = "proto3"; {many}', subject="large", number=2)
    start = fake.add(PLAIN + 'import "large.proto";', references={"large.proto": "large"})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert fake.reader()[0].event(incoming(start + b"\0" + EVENT)).query == "kettle"


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "No such file"), ("echo No module named grpc_tools >&2; exit 1", "No module"), ("kill -9 $$", "signal 9")],
)
def test_a_compiler_that_cannot_run_is_an_outage_until_it_can(fake, monkeypatch, tmp_path, script, cause):
    record = incoming(fake.add(PLAIN) + b"\0" + EVENT)
    avro = fake.add('"null"', "AVRO", number=2)
    inputs, codec = fake.reader()
    python = tmp_path / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}")
        python.chmod(0o700)
    with monkeypatch.context() as broken:
        broken.setattr(sys, "executable", str(python))
        with pytest.raises(RegistryDown, match=f"protoc.*{cause}"):
            inputs.event(record)
        with pytest.raises(RegistryDown, match="protoc"):
            codec.registry.check()
        assert codec.format_of(avro, "theirs") == "Avro"
        assert "protoc" in codec.registry.outage
    codec.registry.check()
    assert (codec.registry.outage, inputs.event(record).query) == (None, "kettle")


def test_a_schema_that_the_compiler_refuses_is_no_outage(fake):
    record = incoming(fake.add('syntax = "proto3"; message Event { Missing ad = 1; }') + b"\0")
    with pytest.raises(Reject, match=r'schema 1 cannot be used.*"Missing" is not defined'):
        fake.reader()[0].event(record)


@pytest.mark.parametrize(
    "schema",
    [
        'syntax = "proto2"; message Event { required string event_id = 1; optional string query = 2 [default = "é"];'
        "optional string ad = 3; optional string extra = 4; required int32 missing = 5; }",
        f'edition = "2023"; message Event {{ {PAIR} string extra = 4 [features.utf8_validation = VERIFY]; }}',
    ],
    ids=["proto2", "editions"],
)
def test_other_syntaxes_have_their_unused_fields_passed_over_too(fake, schema):
    record = incoming(fake.add(schema) + b"\0" + EVENT + message(b"\xff", start=4))
    assert fake.reader()[0].event(record).query == "kettle"
