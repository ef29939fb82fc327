import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.engine.request import Request
from streamer.errors import Reject
from streamer.kafka.errors import Reconnect
from streamer.kafka.reader import Incoming
from streamer.worker.labeler.buffer import EventBuffer, Job


def job(partition, offset, size=0):
    return Job(Incoming("topic", partition, offset, 0, None, b"x" * size, []))


@given(st.lists(st.integers(0, 2)), st.randoms(use_true_random=False))
def test_jobs_that_finish_in_any_order_leave_once_and_in_input_order(partitions, rng):
    buffers, jobs, released = EventBuffer(100), [job(partition, n) for n, partition in enumerate(partitions)], []
    for partition in range(3):
        buffers.open(partition, 0)
    for one in jobs:
        buffers.add(one)
    for one in rng.sample(jobs, len(jobs)):
        one.outcome = Reject("invalid", "")
        while batch := buffers.finished(2):
            assert all(done.outcome for done in batch)
            buffers.release(batch)
            released += batch
    assert sorted(released, key=lambda j: j.record.partition) == sorted(jobs, key=lambda j: j.record.partition)
    assert len(buffers) == sum(buffer.weight for buffer in buffers.by_partition.values()) == 0


def test_large_events_fill_a_buffer_sooner_and_a_closed_one_cancels_its_jobs():
    buffers, large = EventBuffer(20), job(0, 0, size=100_000)
    buffers.open(0, 0)
    buffers.open(1, 0)
    buffers.add(large)
    buffers.add(job(1, 0))
    assert (buffers.pauses(), buffers.pauses()) == ({0: True}, {})
    large.request = Request(None, "id", large.finish)
    buffers.close([0])
    assert (large.request.cancelled, len(buffers)) == (True, 1)


def test_a_record_from_before_the_committed_or_the_last_offset_is_refused():
    buffers = EventBuffer(20)
    buffers.open(0, 5)
    with pytest.raises(Reconnect, match="from 5 to 4"):
        buffers.add(job(0, 4))
    buffers.add(job(0, 7))
    with pytest.raises(Reconnect, match="from 8 to 7"):
        buffers.add(job(0, 7))
    assert len(buffers) == 1
