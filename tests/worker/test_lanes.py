import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.errors import Reject
from streamer.worker.kafka import Reconnect
from streamer.worker.lanes import Job, Lanes
from streamer.worker.reader import Incoming


def job(partition, offset, size=0):
    return Job(Incoming("topic", partition, offset, 0, None, b"x" * size, []))


@given(st.lists(st.integers(0, 2)), st.randoms(use_true_random=False))
def test_jobs_that_finish_in_any_order_leave_once_and_in_input_order(partitions, rng):
    lanes, jobs, released = Lanes(100), [job(partition, n) for n, partition in enumerate(partitions)], []
    for partition in range(3):
        lanes.open(partition, 0)
    for one in jobs:
        lanes.add(one)
    for one in rng.sample(jobs, len(jobs)):
        one.outcome = Reject("invalid", "")
        while batch := lanes.finished(2):
            assert all(done.outcome for done in batch)
            lanes.release(batch)
            released += batch
    assert sorted(released, key=lambda j: j.record.partition) == sorted(jobs, key=lambda j: j.record.partition)
    assert len(lanes) == sum(lane.places for lane in lanes.by_partition.values()) == 0


def test_large_events_fill_a_lane_sooner_and_a_closed_lane_drops_its_jobs():
    lanes, large = Lanes(20), job(0, 0, size=100_000)
    lanes.open(0, 0)
    lanes.open(1, 0)
    lanes.add(large)
    lanes.add(job(1, 0))
    assert (lanes.flips(), lanes.flips()) == ({0: True}, {})
    lanes.close([0])
    assert (large.dropped, len(lanes)) == (True, 1)


def test_a_record_from_before_the_committed_or_the_last_offset_is_refused():
    lanes = Lanes(20)
    lanes.open(0, 5)
    with pytest.raises(Reconnect, match="from 5 to 4"):
        lanes.add(job(0, 4))
    lanes.add(job(0, 7))
    with pytest.raises(Reconnect, match="from 8 to 7"):
        lanes.add(job(0, 7))
    assert len(lanes) == 1
