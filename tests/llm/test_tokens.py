"""Probabilities from the log-probabilities that servers really send, for labels and for grades alike."""

import json
import math

import pytest
from aiohttp import web

from tests.llm.asking import ask_once, case, response_of, settings_for

labels_and_grades = pytest.mark.parametrize(
    "scale", [None, {"relevant": ["relevant"], "irrelevant": ["irrelevant"]}], ids=["labels", "grades"]
)


def reply(text, *steps):
    """A step is a token with no alternatives, or (token, chance) for the chosen token and then each of its rivals."""

    def scored(step):
        if isinstance(step, str):
            return {"token": step, "logprob": 0.0, "top_logprobs": []}
        listed = [{"token": token, "logprob": math.log(chance)} for token, chance in step]
        return listed[0] | {"top_logprobs": listed}

    choice = {"message": {"content": text}, "logprobs": {"content": [scored(step) for step in steps]}}
    return lambda ad, body: web.json_response({"choices": [choice]})


@labels_and_grades
@pytest.mark.parametrize(("name", "right"), [("duplicate-rivals", 0.55), ("raw-pieces-tagged", 0.55)])
def test_alternatives_that_spell_one_answer_add_up(llm, scale, name, right):
    llm.respond = lambda ad, body: response_of(case(name))
    assert ask_once(settings_for(llm.url, scale)).probability == pytest.approx(right, abs=1e-3)


@labels_and_grades
def test_a_twin_of_the_chosen_token_counts(llm, scale):
    llm.respond = reply("relevant", [("relevant", 0.5), ("ir", 0.3), ("relevant", 0.2)])
    assert ask_once(settings_for(llm.url, scale)).probability == pytest.approx(0.7)


@labels_and_grades
@pytest.mark.parametrize("mark", ["Ġ", "▁", "Ċ", "<0x0A>"])
def test_raw_pieces_are_read_as_the_space_that_they_stand_for(llm, scale, mark):
    marked = json.loads(json.dumps(case("raw-pieces"), ensure_ascii=False).replace("Ġ", mark))
    llm.respond = lambda ad, body: response_of(marked)
    assert ask_once(settings_for(llm.url, scale)).probability == pytest.approx(0.6, abs=1e-3)


def test_a_letter_of_a_grade_is_not_taken_for_a_raw_piece(llm):
    llm.respond = reply("Ġust", [("Ġust", 0.7), ("▁Ħażin", 0.3)])
    answer = ask_once(settings_for(llm.url, {"relevant": ["Ġust"], "irrelevant": ["Ħażin"]}))
    assert answer.probability == pytest.approx(0.7)


@labels_and_grades
def test_a_token_that_the_server_did_not_score_gives_no_probability(llm, scale):
    llm.respond = reply("<Label>relevant</Label>", [("<Label>", 0.9), ("The", 0.1)], "relevant", "</Label>")
    answer = ask_once(settings_for(llm.url, scale))
    assert (answer.label, answer.probability, answer.grade_probabilities) == ("relevant", None, None)


def test_an_unscored_token_matters_only_until_one_grade_is_left(llm):
    settings = settings_for(llm.url, {"relevant": ["Very good", "Quite good"], "irrelevant": ["Very bad"]})
    llm.respond = reply("Very good", [("Very", 0.8), ("Quite", 0.2)], " good")
    assert ask_once(settings).probability is None
    llm.respond = reply("Quite good", [("Quite", 0.8), ("Very", 0.2)], " good")
    assert ask_once(settings).probability == pytest.approx(0.9)
