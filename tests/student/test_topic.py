from hypothesis import given
from hypothesis import strategies as st

from streamer.kafka.student_topic import StudentTopic, student_records

OLD, NEW = b"old" * 400_000, b"new" * 700_000


def reading(records):
    topic = StudentTopic()
    for key, value in records:
        topic.apply(key, value)
    return topic


def compacted(records):
    last = {key: place for place, (key, _) in enumerate(records)}
    return [(key, value) for place, (key, value) in enumerate(records) if last[key] == place and value is not None]


@given(st.integers(0, 6), st.booleans())
def test_a_publication_that_is_cut_off_anywhere_leaves_a_whole_student(written, compact):
    old = list(student_records(OLD, ()))
    records = old + list(student_records(NEW, reading(old).chunk_keys))[:written]
    assert all(len(value or b"") < 1_000_000 for _, value in records)
    assert reading(compacted(records) if compact else records).packed == (NEW if written >= 4 else OLD)


def test_the_next_student_removes_every_other_ones_chunks():
    records = [*student_records(OLD, ()), *list(student_records(b"cut off" * 200_000, ()))[:1]]
    records += student_records(NEW, reading(records).chunk_keys)
    assert [key for key, _ in compacted(records)] == [key for key, _ in student_records(NEW, ())]


def test_a_corrupt_chunk_is_refused_and_noticed():
    records = list(student_records(NEW, ()))
    spoiled = (records[1][0], b"x" + records[1][1][1:])
    assert reading([records[0], spoiled, *records[2:]]).packed is None
    topic = reading([*records, spoiled])
    assert (topic.packed, topic.intact) == (NEW, None)
    assert not topic.apply(b"certificate", b'{"schema_version": 2}')
