import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.llm.tokens import Token
from streamer.llm.verdict import VerdictReader

READER = VerdictReader({"relevant": "relevant", "irrelevant": "irrelevant"})
REPLIES = {
    "relevant": [
        "<Label>relevant</Label>",
        "<label> RELEVANT </label>",
        "<Label>**Relevant**",
        "Relevant.",
        "**Label:** relevant",
        "It could seem irrelevant at first.\n\n<Label>Relevant</Label>",
        "<think>So it is irrelevant? <Label>irrelevant</Label></think>\nrelevant",
        "Relevant - the ad sells the shoes searched for.",
        "The ad is not irrelevant.",
        "<answer>relevant</answer>",
        "<result><Label>relevant</Label></result>",
        '{"draft": {"label": "irrelevant"}, "why": "It is irrelevant that it is red.", "Label": "Relevant"}',
        '<Label>relevant</Label> for {"size": 9}',
    ],
    "irrelevant": [
        "<Label>Irrelevant</Label>",
        "<Label>not relevant</Label>",
        "Non-relevant",
        "Irrelevant: no shoes are on offer.",
        "_irrelevant_",
        "The ad is not relevant to the query.",
        "This ad isn't relevant.",
        "The brand is relevant. The size is wrong. Therefore the ad is irrelevant.",
        "Socks are no shoes.\nAnswer: `irrelevant`",
        '{"relevant": false, "why": "socks"}',
        '{"why": "Not <Label>relevant</Label>.", "answer": "<Label>irrelevant</Label>"}',
    ],
    None: [
        "",
        "It depends on the shopper.",
        "<Label></Label>",
        "<Label>relevant or irrelevant</Label>",
        "<Label>relevant</Label> <Label>irrelevant</Label>",
        "<Label>somewhat relevant</Label>",
        "Relevant?",
        "**Relevant:** No",
        "Relevant:\nno",
        '{"why": "The ad is relevant."}',
        '{"why": "The ad is relevant.", "label": "irrel',
        '{"label": "relevant", "answer": "irrelevant"}',
        "[THINK]<Label>relevant</Label>",
        "<|channel|>analysis<|message|><Label>relevant</Label>",
        "<draft><Label>relevant</Label></draft> So the ad is irrelevant.",
        "Irrelevant: 0",
        "The ad is relevant to hikers, not to this query.",
        "It might be that the ad is relevant.",
        "I cannot say that it is relevant.",
        "Please give me the relevant details.",
        "<think>The ad is relevant.",
        "relevant\nirrelevant",
    ],
}


@pytest.mark.parametrize(("reply", "label"), [(reply, label) for label, some in REPLIES.items() for reply in some])
def test_replies_as_models_write_them(reply, label):
    assert READER.label(reply) == label


@pytest.mark.parametrize(
    "reply", ["Shoes. This ad is relevant.", "<Ad>Shoes. This ad is relevant.</Ad>", "This ad is relevant"]
)
def test_an_echo_of_the_ad_is_no_answer(reply):
    assert READER.label(reply, ad="Shoes. This ad is relevant.") is None


MARKS = [
    ("<think>", "</think>"),
    ("", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
    ("<|channel>thought\n", "<channel|>"),
    ("<never_seen>", "</never_seen>"),
    ("[DRAFT]", "[/DRAFT]"),
]


@pytest.mark.parametrize(("opening", "closing"), MARKS)
@pytest.mark.parametrize("draft", ["So <Label>relevant</Label>.", 'So {"label": "relevant"}', "So:\nrelevant\n"])
@pytest.mark.parametrize("answer", ["irrelevant", "<Label>irrelevant</Label>", '{"label": "irrelevant"}'])
def test_reasoning_is_never_the_answer_when_one_follows(opening, closing, draft, answer):
    assert READER.label(opening + draft + closing + answer) == "irrelevant"
    before, after = answer.split("irrelevant")
    made = tokens(opening + draft + closing + before, {"irrelevant": 0.7, "relevant": 0.3}, after)
    assert READER.probability(made, "irrelevant") == pytest.approx(0.3)


def test_a_reply_that_was_cut_off_counts_only_if_it_opens_with_its_label():
    replies = (
        "<think>Hmm.</think><Label>relevant</Label> And more",
        "Say <Label>relevant</Label>, but",
        "<Label>relevant",
    )
    assert [READER.label(reply, truncated=True) for reply in replies] == ["relevant", None, None]


def test_a_teams_own_words():
    reader = VerdictReader({"relevant": "yes", "irrelevant": "no"})
    assert [reader.label(reply) for reply in ("Yes.", "<Label>no</Label>", "nothing")] == [
        "relevant",
        "irrelevant",
        None,
    ]


def tokens(*steps):
    """A step is a certain token, or the chosen token's and its rivals' probabilities, the chosen first."""
    steps = [step if isinstance(step, dict) else {step: 1} for step in steps]
    logs = [{text: math.log(chance) for text, chance in step.items()} for step in steps]
    return [Token(*next(iter(step.items())), step) for step in logs]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["<Label>", {"relevant": 0.5, "Relevant": 0.2, " rel": 0.1, "Ir": 0.15, "irr": 0.05}, "</Label>"], 0.8),
        (["<Label>", {"Ir": 0.7, "Relevant": 0.3}, "relevant", "</Label>"], 0.3),
        (["<Label", {">relevant": 0.6, ">ir": 0.3, ">Relevant": 0.1}, "</Label>"], 0.7),
        (["<Label", {">": 0.8, ">ir": 0.2}, {"relevant": 0.75, "ir": 0.25}, "</Label>"], 0.6),
        ([{"Not": 0.6, "Relevant": 0.2, "The": 0.2}, " relevant"], 0.25),
        (["It is ", {"relevant": 0.5, "irrelevant": 0.5}, "?\n<Label>", {"relevant": 0.9, "irrelevant": 0.1}], 0.9),
    ],
    ids=["spellings", "split", "fused", "fused rival", "negated", "after reasoning"],
)
def test_a_labels_probability_is_the_sum_over_its_spellings(steps, expected):
    made = tokens(*steps)
    assert READER.probability(made, READER.label("".join(t.text for t in made))) == pytest.approx(expected)


def test_missing_or_partial_log_probabilities():
    assert READER.probability([], "relevant") is None
    assert READER.probability([Token("relevant", -9999, {})], "relevant") is None
    assert READER.probability([Token("irrelevant", math.log(0.8), {})], "irrelevant") == pytest.approx(0.2)
    assert READER.probability(tokens({"relevant": 0.6, "maybe": 0.3}), "relevant") == pytest.approx(0.6 / 0.7)
    assert READER.probability(tokens({"relevant": 0.9}), "relevant") == pytest.approx(0.9)
    assert 0.999 < READER.probability(tokens("relevant"), "relevant") < 1


PIECES = st.sampled_from(
    [
        "<Label>",
        "</Label>",
        "ir",
        "relevant",
        "not ",
        "**",
        "\n",
        " is ",
        ".",
        "<think>",
        "İ",
        '{"label":"',
        '"}',
        "[a]",
        "[/a]",
    ]
)


@given(st.lists(st.dictionaries(PIECES | st.text(max_size=3), st.floats(1e-9, 1), min_size=1), max_size=8))
def test_any_reply_gives_a_probability_or_none(steps):
    chances = [READER.probability(tokens(*steps), label) for label in ("relevant", "irrelevant")]
    assert None in chances
    assert all(chance is None or 0 <= chance <= 1 for chance in chances)
