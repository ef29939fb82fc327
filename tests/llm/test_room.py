"""How many tokens a request reserves for its answer."""

import json

import pytest
from aiohttp import web

from tests.llm.asking import ask_in_turn, settings_for
from tests.support.stub_llm import completion, error


class Model:
    """It writes `length(ad)` tokens for an answer, and notes the room of each request that it takes."""

    def __init__(self, llm, length=lambda ad: 6, refuses=(), ending="length"):
        self.length, self.refuses, self.ending = length, refuses, ending
        self.rooms = []
        llm.respond = self.respond

    def respond(self, ad, body):
        for name in self.refuses:
            if name in body:
                return error(400, message=f"'{name}' is not supported with this model.")
        room = body.get("max_tokens") or body["max_completion_tokens"]
        self.rooms.append(room)
        fits = self.length(ad) <= room
        reply = completion("<Label>relevant</Label>") if fits else completion("", finish_reason=self.ending)
        usage = {"prompt_tokens": 100, "completion_tokens": min(room, self.length(ad))}
        return web.json_response(json.loads(reply.body) | {"usage": usage})


def ads(number):
    return [f"ad {n}" for n in range(number)]


@pytest.mark.parametrize("refuses", [(), ["max_tokens"]])
@pytest.mark.parametrize(
    ("options", "room"),
    [({}, 64), ({"reasons": True}, 256), ({"max_tokens": 512}, 512), ({"max_tokens": 20}, 20)],
)
def test_with_reasoning_off_a_request_reserves_what_the_answer_needs(llm, refuses, options, room):
    model = Model(llm, refuses=refuses)
    ask_in_turn(settings_for(llm.url, **options), ads(2))
    assert model.rooms == [room, room]


def test_an_unclear_answer_that_was_not_cut_gets_no_more_room(llm):
    model = Model(llm, refuses=["max_tokens"])
    llm.respond = lambda ad, body: completion("Hmm.") if len(llm.asked) == 2 else model.respond(ad, body)
    ask_in_turn(settings_for(llm.url))
    assert model.rooms == [64]


@pytest.mark.parametrize(
    ("options", "refuses"),
    [
        ({"reasoning_effort": "low"}, []),
        ({"extra_body": {"reasoning_effort": "low"}}, []),
        ({}, ["reasoning_effort"]),
    ],
)
def test_a_reasoning_model_has_room_from_the_start(llm, options, refuses):
    model = Model(llm, lambda ad: 1500, ["max_tokens", *refuses])
    assert all(ask_in_turn(settings_for(llm.url, **options), ads(2)))
    assert model.rooms == [4096, 4096]


@pytest.mark.parametrize("ending", ["length", "stop"])
@pytest.mark.parametrize(("refuses", "cut_at"), [([], [64, 512]), (["reasoning_effort"], [512])])
def test_a_model_that_reasons_regardless_wastes_calls_on_one_prompt_only(llm, refuses, cut_at, ending):
    model = Model(llm, lambda ad: 1500, refuses, ending)
    assert all(ask_in_turn(settings_for(llm.url), ads(5)))
    assert model.rooms == [*cut_at, *[4096] * 5]


def test_a_cut_below_max_tokens_uses_up_no_attempt(llm):
    model = Model(llm, lambda ad: 300)
    assert all(ask_in_turn(settings_for(llm.url, answer_attempts=1)))
    assert model.rooms == [64, 512]


def test_a_reason_that_was_cut_is_asked_for_again(llm):
    cut = completion("<Label>relevant</Label><Reason>It", finish_reason="length")
    whole = completion("<Label>relevant</Label><Reason>It fits.</Reason>")
    llm.respond = lambda ad, body: cut if body["max_tokens"] < 512 else whole
    assert ask_in_turn(settings_for(llm.url, reasons=True))[0].reason == "It fits."


def test_a_prompt_that_is_never_answered_takes_no_room_from_others(llm):
    model = Model(llm, lambda ad: 10**6 if ad == "endless" else 6)
    endless, ordinary = ask_in_turn(settings_for(llm.url), ["endless", "ad"])
    assert (endless, ordinary.label) == (None, "relevant")
    assert model.rooms == [64, 512, 4096, 4096, 64, 64]  # the last but one is the probe's


def test_room_that_answers_no_longer_need_is_given_back(llm):
    model = Model(llm, lambda ad: 300 if ad == "long" else 6)
    ask_in_turn(settings_for(llm.url), ["long", *ads(101)])
    assert model.rooms == [64, *[512] * 101, 64]


def test_more_room_than_the_context_has_is_not_tried_for_ever(llm):
    model = Model(llm, lambda ad: 300 if ad == "long" else 6)
    too_large = "max_tokens is too large for the context length"
    llm.respond = lambda ad, body: (
        error(400, message=too_large) if body["max_tokens"] > 200 else model.respond(ad, body)
    )
    assert ask_in_turn(settings_for(llm.url), ["long"]) == [None]
    assert llm.asked.count("long") < 12
