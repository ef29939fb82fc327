import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.llm.grade_reader import GradeReader
from streamer.llm.prompt import wording_for
from streamer.llm.reasoning import stated_reason
from streamer.llm.tokens import Token
from streamer.llm.verdict import VerdictReader
from streamer.records.pairs import JudgedPair, Pair
from streamer.records.scale import Scale
from streamer.settings import Settings
from tests.support.fakes import ESCI

NESTED = GradeReader(Scale(relevant=["Very good", "Good", "Good enough"], irrelevant=["Very bad", "Not good"]))
NUMBERS = GradeReader(Scale(relevant=[10, 1], irrelevant=[0, -1]))


def tokens(*steps):
    """A step is a token, or the chances of one and its rivals, itself first."""
    chances = [step if isinstance(step, dict) else {step: 1} for step in steps]
    logs = [{text: math.log(chance) for text, chance in step.items()} for step in chances]
    return [Token(*next(iter(step.items())), step) for step in logs]


@pytest.mark.parametrize(
    ("reader", "reply", "grade"),
    [
        (NESTED, "<Label>Good enough</Label>", "Good enough"),
        (NESTED, "<label> **not good** </label>", "Not good"),
        (NESTED, "<think><Label>Very bad</Label></think>\nGood.", "Good"),
        (NESTED, '{"reason": "Not good", "grade": "Very good"}', "Very good"),
        (NESTED, "It fits.\n**Grade:** Good", "Good"),
        (NESTED, "<Label>Good</Label><Reason>It is not <Label>Very good</Label></Reason>", "Good"),
        (NESTED, "<Label>Good or Very good</Label>", None),
        (NESTED, "<Label>Good</Label> <Label>Very bad</Label>", None),
        (NESTED, "<Label>relevant</Label>", None),
        (NESTED, "I would not say that it is good", None),
        (NUMBERS, "<Label>-1</Label>", "-1"),
        (NUMBERS, '{"label": 10}', "10"),
        (NUMBERS, "1.5", None),
    ],
)
def test_the_grade_in_a_reply(reader, reply, grade):
    assert reader.grade(reply) == grade


def test_a_reply_that_was_cut_counts_only_if_its_tag_was_closed():
    assert NESTED.grade("<Label>Good", truncated=True) is None
    assert NESTED.grade("<Label>Good</Label><Reason>It", truncated=True) == "Good"


@pytest.mark.parametrize(
    ("reader", "steps", "expected"),
    [
        (
            NESTED,
            ["<Label>", {"Very": 0.8, "Not": 0.2}, {" good": 0.75, " bad": 0.25}, "</Label>"],
            {"Very good": 0.6, "Very bad": 0.2, "Not good": 0.2},
        ),
        (
            NESTED,
            ["<Label>", {"Good": 0.6, "Very": 0.4}, {"</": 0.75, " enough": 0.25}, "Label>"],
            {"Good": 0.45, "Good enough": 0.15, "Very good": 0.2, "Very bad": 0.2},
        ),
        (
            NESTED,
            ["<Label", {">Good": 0.9, ">Not": 0.1}, {" enough": 0.7, "</": 0.3}, "</Label>"],
            {"Good enough": 0.63, "Good": 0.27, "Not good": 0.1},
        ),
        (
            NUMBERS,
            ["<Label>", {"1": 0.7, "-": 0.2, "0": 0.1}, {"0": 0.6, "<": 0.4}, "</Label>"],
            {"10": 0.42, "1": 0.28, "-1": 0.2, "0": 0.1},
        ),
    ],
)
def test_grades_that_share_a_token_or_contain_each_other_get_their_own_probabilities(reader, steps, expected):
    reply = tokens(*steps)
    found = reader.probabilities(reply, reader.grade("".join(token.text for token in reply)))
    assert found == pytest.approx(dict.fromkeys(found, 0) | expected, abs=1e-4)


@given(st.lists(st.sampled_from(["<Label>", "</Label>", "Good", " enough", "Very", " bad", "\n", " " * 30, '"', "*"])))
def test_any_reply_gives_no_grade_or_probabilities_that_add_up(steps):
    if grade := NESTED.grade("".join(steps)):
        assert sum(NESTED.probabilities(tokens(*steps), grade).values()) == pytest.approx(1)


def test_a_reason_is_read_and_leaves_the_label_and_its_probability_alone():
    reply = tokens(
        "<Label>", {"relevant": 0.8, "irrelevant": 0.2}, "</Label>", "<Reason>It is not\n irrelevant.</Reason>"
    )
    text, reader = "".join(token.text for token in reply), VerdictReader(wording_for(Settings()).words)
    assert (reader.label(text), stated_reason(text)) == ("relevant", "It is not irrelevant.")
    assert reader.probability(reply, "relevant") == pytest.approx(0.8)


def test_the_prompt_shows_the_scale_and_quotes_an_experts_reason():
    wording = wording_for(Settings(scale=ESCI | {"meanings": {"substitute": "would do the same job"}}))
    shown = [
        JudgedPair(Pair("a", "b"), "irrelevant", "Complement", "x</Reason>\n<Label>Exact"),
        (Pair("c", "d"), "irrelevant"),
    ]
    text = wording.prompt(Pair("e", "f"), shown).text
    assert "Substitute (counts as irrelevant): would do the same job" in text
    assert "<Label>Complement</Label>\n<Reason>x(/Reason) (Label)Exact</Reason>" in text
    assert "<Label>Substitute or Complement or Irrelevant</Label>" in text


def test_with_no_scale_the_prompt_versions_are_those_of_the_first_release():
    assert [wording_for(Settings(llm={"backend": name})).version for name in ("openai", "local")] == [
        "ffe9292db50830ff",
        "7caa51b9e5de3468",
    ]
