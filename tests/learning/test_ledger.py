from contextlib import closing
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.learning.ledger import Ledger, LedgerRow, Place

DAY = 86_400_000
WEEK = timedelta(days=7)


@given(st.lists(st.tuples(st.sampled_from("abcdé"), st.integers(0, 30 * DAY), st.integers(0, 2), st.booleans())))
def test_it_reopens_with_just_what_was_committed(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("ledger") / "ledger"
    seen, kept = [], []
    with closing(Ledger(path, "topics", WEEK)) as ledger:
        for offset, (event_id, timestamp, partition, commit) in enumerate(steps):
            seen.append(LedgerRow(event_id, timestamp, Place(partition, offset)))
            ledger.add(seen[-1:] * 2)
            if commit:
                ledger.commit()
                kept = list(seen)
        assert ledger.find("aé") == sorted(one.place for one in seen if one.event_id in "aé")
    with closing(Ledger(path, "topics", WEEK)) as ledger:
        assert ledger.find("aé") == sorted(one.place for one in kept if one.event_id in "aé")
        assert ledger.offsets == {one.place.partition: one.place.offset + 1 for one in kept}


@pytest.mark.parametrize(
    ("newest", "clock", "left"), [(9, 9, "bc"), (5, 400, "abc"), (400, 5, "abc")], ids=["aged", "idle", "wild stamp"]
)
def test_rows_expire_in_stream_time(tmp_path, newest, clock, left):
    ledger = Ledger(tmp_path / "ledger", "topics", WEEK)
    ledger.add(
        LedgerRow(name, day * DAY, Place(0, n)) for n, (name, day) in enumerate([("a", 1), ("b", 3), ("c", newest)])
    )
    ledger.expire(now_ms=clock * DAY)
    assert "".join(name for name in "abc" if ledger.find([name])) == left


def test_the_ledger_of_other_topics_is_rebuilt(tmp_path):
    with closing(Ledger(tmp_path / "ledger", "topics", WEEK)) as ledger:
        ledger.add([LedgerRow("a", 0, Place(0, 5))])
        ledger.commit()
    assert Ledger(tmp_path / "ledger", "recreated", WEEK).offsets == {}
