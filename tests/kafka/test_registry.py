"""Against a real Schema Registry, with records that Confluent's own serialisers wrote."""

import json
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import json_format, message_factory

from streamer.errors import Reject, Stop
from streamer.kafka.errors import RegistryDown
from streamer.kafka.wire import protobuf, protoc
from streamer.kafka.wire.codec import Codec
from streamer.records.decisions import StudentStamp
from streamer.settings.sections import RegistrySettings
from tests.support.checks import headers
from tests.support.cluster import ROOT, event
from tests.support.fakes import ESCI, SimulatedLlm, ToyEngine, case, shop
from tests.support.registry import apicurio, gateway

AD = 'syntax = "proto3"; package ads; message Ad { string title = 1; repeated string keywords = 2; }'
EVENT = """
syntax = "proto3"; package ads; import "ad.proto"; import "google/protobuf/timestamp.proto";
message Other {
  message Event { int64 event_id = 1; string query = 2; Ad ad = 3; Meta metadata = 4; string locale = 5; }
}
message Meta {
  enum Kind { TEXT = 0; VIDEO = 1; }
  Kind kind = 1; bytes raw = 2; google.protobuf.Timestamp at = 3; map<int32, double> bids = 4;
  oneof buyer { string name = 5; int64 number = 6; }
}"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with apicurio(tmp_path_factory.mktemp("registry")) as url:
        yield url


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


def context():
    return SerializationContext(uuid.uuid4().hex, "value")


def as_avro(registry, schema, value, references=()):
    client = SchemaRegistryClient({"url": registry})
    return AvroSerializer(client, Schema(json.dumps(schema), "AVRO", list(references)))(value, context())


def as_protobuf(registry, value):
    kind = protobuf._load(protoc.descriptors(EVENT, {"ad.proto": AD})).message_types_by_name["Other"].nested_types[0]
    message = json_format.ParseDict(value, message_factory.GetMessageClass(kind)())
    return ProtobufSerializer(type(message), SchemaRegistryClient({"url": registry}))(message, context())


def as_json_schema(registry, value):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Event", "type": "object"}
    return JSONSerializer(json.dumps(schema), SchemaRegistryClient({"url": registry}))(value, context())


def codec(url, **settings):
    return Codec(RegistrySettings(url=url, **settings), uuid.uuid4().hex)


def test_avro_with_references_unions_logical_types_enums_and_bytes(registry):
    SchemaRegistryClient({"url": registry}).register_schema(
        "ad", Schema(json.dumps(record("Ad", title="string")), "AVRO")
    )
    metadata = record(
        "Meta",
        at={"type": "long", "logicalType": "timestamp-millis"},
        day={"type": "int", "logicalType": "date"},
        bid={"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2},
        kind={"type": "enum", "name": "Kind", "symbols": ["TEXT"]},
        either=["null", "long", "Ad"],
        raw="bytes",
        score="double",
    )
    given = {"at": datetime(2026, 1, 2, tzinfo=UTC), "day": date(2026, 1, 3), "bid": Decimal("1.50"), "kind": "TEXT"}
    given |= {"either": {"title": "b"}, "raw": b"\xff\xfe", "score": float("nan")}
    value, schema = {"ad": {"title": "a"}, "metadata": given}, record("Event", ad="Ad", metadata=metadata)
    plain = {"at": "2026-01-02T00:00:00Z", "day": "2026-01-03", "bid": "1.50", "raw": "//4=", "score": None}
    raw = as_avro(registry, schema, value, [SchemaReference("Ad", "ad", 1)])
    assert codec(registry).fields(raw, "any") == value | {"metadata": given | plain}


def test_protobuf_whether_the_registry_holds_its_source_or_its_descriptor(registry):
    metadata = {"kind": "TEXT", "raw": "//4=", "at": "2026-01-02T00:00:00Z", "bids": {"7": 1.5}, "number": 2**60}
    value = {"event_id": 5, "query": "q", "ad": {"title": "a", "keywords": []}, "metadata": metadata}
    raw, client = as_protobuf(registry, value), SchemaRegistryClient({"url": registry})
    client.register_schema("ad-source", Schema(AD, "PROTOBUF"))
    number = client.register_schema("source", Schema(EVENT, "PROTOBUF", [SchemaReference("ad.proto", "ad-source", 1)]))
    from_source = b"\0" + number.to_bytes(4) + raw[5:]
    assert codec(registry).fields(raw, "any") == codec(registry).fields(from_source, "any") == value


def test_a_records_own_faults_and_the_limits_after_decoding(registry):
    def header(schema, value):
        return as_avro(registry, schema, value)[:5]

    long_names = record("Wide", rows={"type": "array", "items": record("Row", **{"n" * 300: "int"})})
    faults = {
        b"\0\0\1\0\0{}": "schema 65536 is unknown",
        header(record("Text", text="string"), {"text": ""}) + b"\x7esecret": "does not fit its Avro schema",
        header(record("Chain", next=["null", "Chain"]), {"next": None}) + b"\2" * 100 + b"\0": "nesting deeper",
        header(record("Chain", next=["null", "Chain"]), {"next": None}) + b"\2" * 200_000 + b"\0": "nesting deeper",
        header(record("Nulls", all={"type": "array", "items": "null"}), {"all": []})
        + b"\xfe" * 7
        + b"\1": "hold nothing",
        as_avro(registry, long_names, {"rows": [{"n" * 300: 1}] * 1_000}): "the limit is",
    }
    reader = codec(registry)
    for raw, said in faults.items():
        with pytest.raises(Reject, match=said) as caught:
            reader.fields(raw)
        assert "secret" not in str(caught.value)
    with pytest.raises(Reject, match=r"registry\.url is not set"):
        codec(None).fields(b"\0\0\0\0\1{}")


@pytest.mark.parametrize(("login", "status"), [("user:wrong", None), ("user:secret", 404), ("user:secret", 200)])
def test_a_wrong_login_or_address_is_no_records_fault(registry, login, status):
    with gateway(registry) as front:
        front.status = status
        with pytest.raises(RegistryDown, match=r"registry\.properties") as caught:
            codec(front.url, properties={"basic_auth_user_info": login}).fields(b"\0\0\0\0\1{}")
    assert login not in str(caught.value)
    with pytest.raises(Stop, match="Unrecognized properties: no"):
        codec(registry, properties={"no": "such thing"})


@pytest.mark.parametrize("form", ["avro", "protobuf"])
@pytest.mark.parametrize("scale", [{}, ESCI])
def test_a_decision_comes_back_as_it_was_written(registry, form, scale):
    metadata = {"big": 2**70, "list": [None]}
    cases = [case("e", "q", {"title": "a", "keywords": ["k"]}, metadata=metadata, locale="")]
    (asked,) = ToyEngine(shop(10, "seed"), scale=scale).decide(cases, SimulatedLlm(lambda *_: 0.0))
    stamp = StudentStamp(version=None, query=None, label=None, ask_chance=1, check=False, period="p")
    for decision in (asked, asked.model_copy(update={"llm": None, "metadata": None, "student": stamp})):
        raw = codec(registry, output_format=form).write_decision(decision)
        assert codec(registry).read_decision(raw).model_dump() == decision.model_dump()
    if form == "avro":
        assert AvroDeserializer(SchemaRegistryClient({"url": registry}))(raw)["label"] == "irrelevant"


def test_the_schemas_have_every_field_of_the_json_one():
    def names(schema):
        inner = (*schema.get("properties", {}).values(), *filter(None, [schema.get("items")]))
        return {*schema.get("properties", ()), *(name for one in inner for name in names(one))}

    avro, proto, plain = ((ROOT / f"schemas/labeled-events.{kind}").read_text() for kind in ("avsc", "proto", "json"))
    assert all(f'"name": "{name}"' in avro and f" {name} = " in proto for name in names(json.loads(plain)))


def test_a_worker_reads_mixed_formats_waits_out_an_outage_and_changes_its_own(registry, cluster):
    old = record("Event", event_id="string", query="string", ad="string")
    new = record("Event", event_id="string", query="string", ad="string", locale=["null", "string"])
    verdict = record("Verdict", event_id="string", label="string")
    cluster.seed()
    with gateway(registry) as front:
        settings = {"registry__url": front.url, "registry__properties__basic_auth_user_info": "user:secret"}
        worker = cluster.start(**settings, registry__output_format="avro")
        first = [event("json"), as_json_schema(registry, event("schema")), as_avro(registry, old, event("old", ad="a"))]
        cluster.send_events([*first, as_protobuf(registry, event(7)), b"\0\0\1\0\0"], partition=0)
        cluster.records(cluster.topics.decisions, 4)
        assert "unknown to the registry" in headers(cluster.dead_letters(1)[0])["streamer.detail"]

        front.status = 503
        cluster.send_events([as_avro(registry, new, event("new", ad="b", locale="de")), event("behind")], partition=0)
        cluster.send_labels([as_avro(registry, verdict, {"event_id": "old", "label": "relevant"})])
        worker.reaches("registry_reachable", 0)
        assert (worker.get("/readyz")[0], worker.get("/healthz")[0]) == (503, 200)
        front.status = None
        worker.reaches("model_records", 1, state="rewarded")
        cluster.records(cluster.topics.decisions, 6)
        assert (len(cluster.dead_letters()), worker.stop(), "user:secret" in worker.log) == (1, 0, False)

        worker = cluster.start(**settings, registry__output_format="protobuf")
        cluster.send_events([event("last")])
        cluster.send_labels({"event_id": key, "label": "relevant"} for key in ("new", "last"))
        worker.reaches("model_records", 3, state="rewarded")
        printed = map(json.loads, cluster.command("tail", "--no-follow", **settings).stdout.splitlines())
        assert sorted(one["event_id"] for one in printed) == ["7", "behind", "json", "last", "new", "old", "schema"]
    assert "registry.url is not set" in cluster.command("tail", "--no-follow").stderr
