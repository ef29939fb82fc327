import json
import random
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.errors import Reject
from streamer.records.events import Event, ExpertLabel
from streamer.records.pairs import Pair, in_share
from streamer.records.parsing import MAX_EVENT_BYTES, parse
from tests.support.checks import conforms
from tests.support.cluster import event

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def read(kind, fields):
    return parse(kind, json.dumps(fields).encode())


@given(JSON)
def test_metadata_comes_out_as_it_went_in(metadata):
    assert json.loads(read(Event, event("e", metadata=metadata)).to_json())["metadata"] == metadata


@pytest.mark.parametrize("kind", [Event, ExpertLabel])
@given(st.data())
def test_any_value_in_any_field_is_accepted_or_rejected_by_name(kind, data):
    name = data.draw(st.sampled_from(sorted(kind.model_fields)))
    outcome = None
    try:
        read(kind, event("e", label="relevant") | {name: data.draw(JSON)}).to_json()
    except Reject as error:
        outcome = str(error)
    assert outcome is None or name in outcome


@given(st.binary(max_size=40))
def test_any_bytes_are_rejected_in_good_order(raw):
    with pytest.raises(Reject):
        parse(Event, raw)


def test_half_an_emoji_is_replaced():
    assert read(Event, event("e", query="👟 \\ud83d \ud83d")).query == "👟 \\ud83d \ufffd"


def test_the_limits_are_exact():
    raw = json.dumps(event("e")).encode()
    assert parse(Event, raw.ljust(MAX_EVENT_BYTES)).event_id == "e"
    with pytest.raises(Reject, match="limit"):
        parse(Event, raw.ljust(MAX_EVENT_BYTES + 1))
    assert read(Event, event("e", metadata=json.loads("[" * 63 + "]" * 63))).metadata
    with pytest.raises(Reject, match="metadata: nesting"):
        read(Event, event("e", metadata=json.loads("[" * 64 + "]" * 64)))


def test_the_pair_is_the_ads_text_whatever_its_form():
    whole = event("e", ad={"id": 9, "title": " T ", "description": "D", "keywords": ["a", " ", "b"], "url": "u"}, new=1)
    assert read(Event, whole).pair == Pair("query e", "T | D | a, b")
    assert read(Event, event("e", ad="T")).pair == Pair("query e", "T")
    assert conforms(whole, "query-ad-events")
    with pytest.raises(Reject, match="ad: needs a title"):
        read(Event, event("e", ad={"url": "u"}))


def test_shares_are_stable_and_independent_of_each_other():
    explore, check = ({n for n in range(10_000) if in_share(str(n), purpose, 0.2)} for purpose in ("explore", "check"))
    assert len(explore) == pytest.approx(2_000, abs=150)
    assert len(explore & check) == pytest.approx(400, abs=80)


@pytest.mark.parametrize("number", ["1e999", '[{"a": -1e999}]'])
def test_a_number_that_no_float_holds_is_refused_rather_than_changed(number):
    with pytest.raises(Reject, match="metadata: has a number too large"):
        parse(Event, json.dumps(event("e", metadata="?")).replace('"?"', number).encode())


def dated(labeled_at):
    return read(ExpertLabel, {"event_id": "e", "label": "relevant", "labeled_at": labeled_at}).labeled_at


def test_a_numbers_unit_follows_from_its_size():
    chance = random.Random(1)
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    for _ in range(200):
        nanoseconds = chance.randrange(640 * 10**15, 2_800 * 10**15)
        for unit in (86_400 * 10**9, 10**9, 10**6, 10**3, 1):
            count = nanoseconds // unit
            assert dated(count) == dated(str(count)) == epoch + timedelta(microseconds=count * unit // 1000)
    assert dated(1772445600.25) == datetime(2026, 3, 2, 10, 0, 0, 250_000, UTC)


@pytest.mark.parametrize(
    "number", [5, -1, 2026, 46083, 46083.5, 20260302, "20260302", 20260302100000, 2**63 - 1, "1e999"]
)
def test_a_number_that_gives_no_plausible_date_is_refused(number):
    with pytest.raises(Reject, match=r"labeled_at: .*ISO 8601"):
        dated(number)


def test_zero_is_no_date():
    assert dated(0) is None


def test_a_date_that_an_earlier_release_made_of_such_a_number_still_opens():
    logged = datetime(1970, 1, 1, 5, 41, 54, tzinfo=UTC)
    assert ExpertLabel(event_id="e", label=None, labeled_at=logged).labeled_at == dated(logged.isoformat()) == logged
