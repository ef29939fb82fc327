from collections import Counter

import pytest

from streamer.errors import Reject, Stop
from streamer.records.events import ExpertLabel
from streamer.records.judges import Vote, agreement, agreement_tallies, resolve
from streamer.records.parsing import decode, graded, validate
from streamer.records.scale import Scale
from streamer.settings import Settings
from tests.support.fakes import DIGITS, ESCI

SCALE = Scale(**DIGITS)


def parse_label(raw, scale):
    return validate(ExpertLabel, graded(decode(raw), scale))


@pytest.mark.parametrize(
    ("given", "latest", "voted"),
    [
        ("3 3 0", ("irrelevant", "0"), ("relevant", "3")),
        ("3 2 0", ("irrelevant", "0"), ("relevant", None)),
        ("0 0 2 3 relevant", ("relevant", None), ("relevant", None)),
        ("2 relevant", ("relevant", None), ("relevant", "2")),
        ("3 0", ("irrelevant", "0"), (None, None)),
    ],
)
def test_a_vote_is_on_the_side_and_then_on_the_grade(given, latest, voted):
    votes = [Vote(SCALE.side(word), word) if word.isdigit() else Vote(word) for word in given.split()]
    assert (resolve(votes, "latest", SCALE)[:2], resolve(votes, "vote", SCALE)[:2]) == (latest, voted)


def test_agreement_counts_each_comparison():
    tallies = Counter()
    for sides, model in (("rri", "relevant"), ("ii", None), ("r", "irrelevant")):
        votes = [Vote({"r": "relevant", "i": "irrelevant"}[side], source=f"judge {n}") for n, side in enumerate(sides)]
        tallies.update(dict(agreement_tallies(votes, model)))
    found = agreement(tallies)
    assert (found["labels"], found["with_judges"], found["with_model"]) == (6, 2 / 4, 2 / 4)
    assert found["sources"]["judge 0"] == {"labels": 3, "with_judges": 2 / 3, "with_model": 1 / 2}


def test_numbers_are_ordered_by_size_from_the_relevant_end():
    assert SCALE.grades == ("3", "2", "1", "0")
    assert Scale(relevant=[1, 2], irrelevant=[10, 3]).grades == ("1", "2", "3", "10")


@pytest.mark.parametrize(
    ("scale", "said"),
    [
        ({"relevant": ["a"]}, "at least one in"),
        ({"relevant": list("abcdef"), "irrelevant": list("ghijk")}, "2 to 10"),
        ({"relevant": ["Good"], "irrelevant": ["good"]}, "twice"),
        ({"relevant": ["<a>"], "irrelevant": ["b"]}, "scale.relevant"),
        (ESCI | {"meanings": {"Perfect": "x"}}, "the grades are Exact, Substitute"),
    ],
)
def test_a_bad_scale_is_explained(scale, said):
    with pytest.raises(Stop, match=said):
        Settings().changed(scale=scale)


def test_a_label_follows_from_its_grade_and_an_unknown_one_lists_the_known():
    assert parse_label(b'{"event_id": 1, "grade": 2.0, "label": "irrelevant"}', SCALE).label == "relevant"
    with pytest.raises(Reject, match="'7' is unknown; the grades are 3, 2, 1, 0"):
        parse_label(b'{"event_id": 1, "grade": 7}', SCALE)
    with pytest.raises(Reject, match=r"needs a \[scale\]"):
        parse_label(b'{"event_id": 1, "grade": 2}', Scale())


@pytest.mark.parametrize("extra", ['"grade": {"own": 1}', '"reason": ["own"]', '"reason": "audit"', '"withdraw": "no"'])
def test_a_producers_own_fields_of_these_names_still_do_no_harm(extra):
    label = parse_label(b'{"event_id": 1, "label": "relevant", %s}' % extra.encode(), Scale())
    assert (label.label, label.grade, label.reason, label.withdraw) == ("relevant", None, None, False)


@pytest.mark.parametrize(
    ("changed", "meant"), [('"label": "irrelevant", "grade": "3"', None), ('"label": "relevant", "grade": "0"', "0")]
)
def test_a_review_request_that_is_sent_back_gives_what_the_expert_changed(changed, meant):
    request = (
        b'{"event_id": 1, "grade_probabilities": {"3": 0.6, "2": 0.2, "1": 0.15, "0": 0.05}, %s}' % changed.encode()
    )
    assert (parse_label(request, SCALE).label, parse_label(request, SCALE).grade) == ("irrelevant", meant)


@pytest.mark.parametrize(
    ("given", "resolved"),
    [("RRI", "R"), ("IRRI", "I"), ("RIIR", "R"), ("RI", "I"), ("IIRRRI", "I"), ("IRRRI", "R"), ("I", "I")],
)
def test_by_default_most_judges_win_and_the_latest_breaks_a_tie(given, resolved):
    sides = {"R": "relevant", "I": "irrelevant"}
    votes = [Vote(sides[letter], source=str(number)) for number, letter in enumerate(given)]
    assert resolve(votes, Settings().labels.resolve, Scale()).label == sides[resolved]
