"""A schema's id means something only together with its subject."""

import pytest

from streamer.errors import Reject
from tests.kafka.fake_registry import incoming
from tests.kafka.test_avro import EVENT, encoded, event_type, record_type


def test_one_id_is_another_schema_for_each_topic_and_for_a_key(fake):
    start = fake.add(event_type(), "AVRO", subject="ours-value")
    fake.add(record_type("Event", event_id="string", ad="string", query="string"), "AVRO", subject=":.a:theirs-value")
    fake.add(record_type("Key", id="long"), "AVRO", subject=":.b:theirs-key")
    inputs, _ = fake.reader(fields={"locale": "@key.id"})
    ours = incoming(start + EVENT, "ours")
    theirs = incoming(start + EVENT, key=start + encoded("long", 7))
    for _ in range(2):
        assert inputs.event(ours).query == "kettle"
        assert (inputs.event(theirs).query, inputs.event(theirs).locale) == ("Steel kettle", "7")
    assert len(fake.requests) == 3


@pytest.mark.parametrize("subject_must_match", [False, True])
def test_a_subject_that_is_named_after_the_record_is_found(fake, subject_must_match):
    fake.subject_must_match = subject_must_match
    start = fake.add(event_type(), "AVRO", subject="shop.Event")
    inputs, _ = fake.reader()
    assert inputs.event(incoming(start + EVENT)).query == "kettle"
    with pytest.raises(Reject, match="schema 2 is unknown"):
        inputs.event(incoming(b"\0\0\0\0\2" + EVENT))


def test_references_are_looked_up_in_their_schemas_context(fake):
    fake.add(record_type("Ad", url="string"), "AVRO", subject="ad", number=2)
    fake.add(record_type("Ad", title="Text"), "AVRO", subject=":.a:ad", number=2, references={"Text": "text"})
    fake.add({"type": "fixed", "name": "Text", "size": 3}, "AVRO", subject=":.a:text", number=3)
    schema = record_type("Event", event_id="long", query="string", ad="Ad")
    start = fake.add(schema, "AVRO", subject=":.a:theirs-value", references={"Ad": "ad"})
    assert fake.reader()[0].event(incoming(start + b"\2\2q\0\0\0")).ad.title == "AAAA"


def test_a_key_and_a_value_in_json_schemas_format(fake):
    start = fake.add({}, "JSON", subject="any")
    value = start + b'{"query": "kettle", "ad": "Steel kettle", "score": NaN}'
    assert fake.reader(fields={"event_id": "@key"})[0].event(incoming(value, key=start + b'"e1"')).event_id == "e1"
