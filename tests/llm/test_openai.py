import asyncio
import gzip
import json
from contextlib import aclosing
from datetime import date
from pathlib import Path

import pytest
from aiohttp import web

from streamer.errors import AskAgain, Pause, Reject, Retry, Stop, Throttled
from streamer.kafka.local_broker import free_port
from streamer.llm.backend import make_backend
from streamer.llm.caller import Caller
from streamer.llm.openai import MAX_REPLY_BYTES
from streamer.llm.prompt import wording_for
from streamer.records.pairs import Pair
from streamer.settings import Settings
from tests.support.stub_llm import chance_for, completion, error, ordinary

PROMPT = wording_for(Settings()).prompt(Pair("query", "secret ad"))


def ask(url, times=1, patient=False, **llm):
    async def go():
        settings = Settings(llm={"base_url": url, **llm})
        async with aclosing(make_backend(settings)) as backend:
            asker = Caller(backend, settings) if patient else backend
            return await asyncio.gather(*(asker.ask(PROMPT) for _ in range(times)))

    return asyncio.run(go())[0]


def test_an_answer_has_its_probability_and_tokens(llm):
    answer = ask(llm.url, model="m")
    assert answer.probability == pytest.approx(chance_for("secret ad"))
    assert (answer.model, answer.prompt_tokens, answer.completion_tokens) == ("m", 100, 6)


@pytest.mark.parametrize("content", ["Irrelevant", [{"type": "text", "text": "<Label>irrelevant</Label>"}]])
def test_a_bare_server_gives_a_label_with_no_probability(llm, content):
    llm.respond = lambda ad, body: web.json_response({"choices": [{"message": {"content": content}}]})
    answer = ask(llm.url)
    assert (answer.label, answer.probability) == ("irrelevant", None)


FAILURES = [
    (lambda: error(429), Throttled, "rate_limited"),
    (lambda: error(502), Retry, "server_error"),
    (lambda: web.Response(text="<html>"), Retry, "no_completion"),
    (lambda: web.Response(body=b"{", content_type="application/json"), Retry, "no_completion"),
    (lambda: web.json_response({"choices": None}), Retry, "no_completion"),
    (lambda: web.json_response({"error": {"code": 502}}), Retry, "server_error"),
    (lambda: web.json_response({"error": "secret ad"}), Retry, "server_error"),
    (lambda: error(200, "insufficient_quota"), Pause, "quota_exhausted"),
    (lambda: error(200, "invalid_api_key", type="invalid_request_error"), Pause, "bad_key"),
    (lambda: error(200, "context_length_exceeded"), Reject, "too_long"),
    (lambda: web.json_response({"choices": [{"error": {"code": "429"}}]}), Throttled, "rate_limited"),
    (lambda: completion("relevant", finish_reason="error"), Retry, "no_completion"),
    (lambda: completion(None, finish_reason=None), Retry, "no_completion"),
    (lambda: completion(""), Retry, "no_completion"),
    (lambda: error(429, "insufficient_quota"), Pause, "quota_exhausted"),
    (lambda: error(401, message="secret ad"), Pause, "bad_key"),
    (lambda: error(403), Retry, "forbidden"),
    (lambda: error(404), Pause, "unknown_model_or_url"),
    (lambda: error(400, message="secret ad"), Retry, "bad_request"),
    (lambda: error(400, "content_filter", "secret ad"), Reject, "content_filter"),
    (lambda: error(400, "content_filter", "in: insufficient_quota, extra temperature"), Reject, "content_filter"),
    (lambda: completion("", finish_reason="content_filter"), Reject, "content_filter"),
    (lambda: error(400, message="max_tokens is not supported with this context length"), Reject, "too_long"),
    (lambda: completion("So the ad is relevant", finish_reason="length"), AskAgain, "unreadable_answer"),
]


@pytest.mark.parametrize(("response", "kind", "reason"), FAILURES)
def test_each_failure_gets_its_response_and_quotes_nothing(llm, response, kind, reason):
    llm.respond = lambda ad, body: response()
    with pytest.raises(kind) as caught:
        ask(llm.url)
    assert (caught.type, caught.value.reason) == (kind, reason)
    assert "secret" not in str(caught.value)


CASES = [json.loads(line) for line in (Path(__file__).parent / "cases/replies.jsonl").read_text().splitlines()]


def room(body):
    return body["max_tokens"]


def roles(body):
    return [message["role"] for message in body["messages"]]


# Each is given the prompt's first outcome, and the bodies in which it was sent then and once more.
EXPECTATIONS = {
    "irrelevant": lambda first, bodies, caller: first.label == "irrelevant",
    "relevant, 0.8": lambda first, bodies, caller: first.probability == pytest.approx(0.8, abs=1e-4),
    "relevant, with a probability under 1": lambda first, bodies, caller: (
        first.probability == pytest.approx(0.9 / 0.93)
    ),
    "treated as a 429": lambda first, bodies, caller: first.label and caller.gate.throttle.limit < 32,
    "a content_filter dead letter": lambda first, bodies, caller: first.reason == "content_filter",
    "asked again with more room": lambda first, bodies, caller: room(bodies[1]) > room(bodies[0]),
    "asked again with less room; not too_long": lambda first, bodies, caller: (
        first.label and room(bodies[1]) < room(bodies[0])
    ),
    "the instruction moves into the user message, from then on": lambda first, bodies, caller: (
        [roles(body) for body in bodies] == [["system", "user"], ["user"], ["user"]]
        and bodies[2]["messages"][0]["content"] == PROMPT.text
    ),
    "a too_long dead letter; other calls are not slowed": lambda first, bodies, caller: (
        first.reason == "too_long" and caller.gate.throttle.limit == 32
    ),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_replies_that_servers_have_been_seen_to_give(llm, case):
    bodies = []

    def respond(ad, body):
        bodies.extend([body] * (ad == "secret ad"))
        return web.json_response(case["body"], status=case["status"]) if len(llm.asked) == 1 else None

    async def twice():
        settings = Settings(llm={"base_url": llm.url})
        async with aclosing(make_backend(settings)) as backend:
            caller = Caller(backend, settings)
            (first,) = await asyncio.gather(caller.ask(PROMPT), return_exceptions=True)
            await caller.ask(PROMPT)
            return first, caller

    llm.respond = respond
    first, caller = asyncio.run(twice())
    assert EXPECTATIONS[case["expect"]](first, bodies, caller)


def test_a_model_that_reasons_unless_told_not_to_gives_probabilities(llm):
    def respond(ad, body):
        if "max_tokens" in body:
            return error(400, message="Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "logprobs" in body and body.get("reasoning_effort") != "none":
            return error(400, message="'logprobs' is not supported unless reasoning_effort is 'none'.")
        return None

    llm.respond = respond
    assert ask(llm.url).probability == pytest.approx(chance_for("secret ad"))
    assert ask(llm.url, reasoning_effort="low").label


@pytest.mark.parametrize(
    "refusal",
    [
        lambda body: error(400, message="Unrecognized request argument supplied: reasoning_effort"),
        lambda body: error(400, message="Does not support 'none' with this model.", param="reasoning_effort"),
        lambda body: error(422, message=f"('body', 'reasoning_effort'): Input should be 'low'. Got {body}"),
        lambda body: error(400, message="Invalid request."),
    ],
)
def test_a_model_that_refuses_reasoning_effort_keeps_its_probabilities(llm, refusal):
    bodies = []
    llm.respond = lambda ad, body: refusal(body) if "reasoning_effort" in body else bodies.append(body)
    assert ask(llm.url, times=3, patient=True, concurrency=1).probability is not None
    assert len(llm.asked) == 4
    assert all(body["logprobs"] and body["temperature"] == 0 for body in bodies)


def test_a_refusal_that_only_quotes_a_parameter_changes_nothing_for_other_prompts(llm):
    bodies = []
    llm.respond = lambda ad, body: error(400, message=ad) if "logprobs" in ad else bodies.append(body)

    async def go():
        async with aclosing(make_backend(Settings(llm={"base_url": llm.url}))) as backend:
            with pytest.raises(Retry, match="bad_request"):
                await backend.ask(wording_for(Settings()).prompt(Pair("q", "logprobs is not supported")))
            await backend.ask(PROMPT)

    asyncio.run(go())
    assert (bodies[0]["logprobs"], bodies[0]["reasoning_effort"]) == (True, "none")


def test_extra_fields_are_sent_and_make_another_prompt_version(llm):
    bodies, extra = [], {"chat_template_kwargs": {"enable_thinking": False}, "temperature": None}
    llm.respond = lambda ad, body: bodies.append(body)
    versions = [
        ask(llm.url, **options).prompt_version for options in ({}, {"extra_body": extra, "reasoning_effort": "default"})
    ]
    assert bodies[1]["chat_template_kwargs"] == {"enable_thinking": False}
    assert not {"temperature", "reasoning_effort"} & bodies[1].keys()
    assert versions[0] == "ffe9292db50830ff" != versions[1]


@pytest.mark.parametrize("status", [200, 500])
def test_a_reply_is_cut_at_the_cap_even_if_it_is_compressed(llm, status):
    padded = ordinary("secret ad").body[:-1] + b" " * MAX_REPLY_BYTES + b"}"
    llm.respond = lambda ad, body: web.Response(
        body=gzip.compress(padded), status=status, headers={"Content-Encoding": "gzip"}
    )
    with pytest.raises(Retry, match="no_completion" if status == 200 else "server_error"):
        ask(llm.url)


def test_malformed_extras_do_not_cost_the_answer_and_cached_tokens_are_read(llm):
    reply = {
        "choices": [
            {
                "message": {"content": "relevant"},
                "logprobs": {"content": [{"token": "relevant", "logprob": float("nan")}]},
            }
        ]
    }
    usage = {"prompt_tokens": 90, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 64}}
    llm.respond = lambda ad, body: web.json_response(reply | {"usage": usage})
    answer = ask(llm.url)
    assert (answer.probability, answer.usage, b"cached" in answer.to_json()) == (None, (90, 1, 64), False)
    usage = {"prompt_tokens": -1}
    assert ask(llm.url).usage == (0, 0, 0)


def test_the_key_and_the_project_are_sent(llm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "ads")
    assert ask(llm.url).label
    sent = [llm.headers[name] for name in ("Authorization", "OpenAI-Project", "Content-Type")]
    assert sent == ["Bearer sk-test", "ads", "application/json"]


def test_a_login_in_the_url_is_sent_as_basic_authentication(llm):
    assert ask(llm.url.replace("//", "//user:p%40ss@")).label
    assert llm.headers.getall("Authorization") == ["Basic dXNlcjpwQHNz"]


@pytest.mark.parametrize(
    ("models", "day"),
    [
        (
            [{"id": "other", "shutdown_date": "2027-01-01"}, {"id": "m", "shutdown_date": "2027-01-14"}],
            date(2027, 1, 14),
        ),
        ([{"id": "m", "shutdown_date": None}], None),
        (["m"], None),
    ],
)
def test_a_listed_shutdown_date(llm, models, day):
    async def go():
        async with aclosing(make_backend(Settings(llm={"base_url": llm.url, "model": "m"}))) as backend:
            return await backend.shutdown_date()

    llm.models = models
    assert asyncio.run(go()) == day


def test_an_unreadable_answer_carries_its_cost(llm):
    llm.respond = lambda ad, body: completion("Hmm.")
    with pytest.raises(AskAgain) as caught:
        ask(llm.url)
    assert caught.value.usage == (100, 6, 0)


def test_a_silent_server_and_a_closed_port_are_retried(llm):
    llm.holds = lambda ad: True
    with pytest.raises(Retry, match="timeout"):
        ask(llm.url, timeout_seconds=0.2)
    with pytest.raises(Retry, match="unreachable"):
        ask(f"http://127.0.0.1:{free_port()}/v1")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, 600),
        ({"Retry-After": "soon"}, 0),
        ({"retry-after-ms": "nan"}, 0),
    ],
)
def test_the_servers_hint(llm, headers, seconds):
    llm.respond = lambda ad, body: error(429, headers=headers)
    with pytest.raises(Retry) as caught:
        ask(llm.url)
    assert caught.value.wait_seconds == seconds


def test_a_reasoning_model_that_refuses_our_parameters_works_with_many_calls_in_flight(llm):
    accepted = []

    def respond(ad, body):
        for name in ("max_tokens", "temperature", "logprobs"):
            if name in body:
                return error(400, "unsupported_parameter", f"'{name}' is not supported with this model.", param=name)
        accepted.append(set(body))
        return completion("<Label>relevant</Label>")

    llm.respond = respond
    assert ask(llm.url, times=8).label == "relevant"
    assert accepted == [{"model", "messages", "max_completion_tokens", "reasoning_effort", "store"}] * 8


def test_an_unclear_answer_is_asked_for_again_more_firmly(llm):
    llm.respond = lambda ad, body: None if "exactly" in body["messages"][-1]["content"] else completion("Hmm.")
    assert ask(llm.url, patient=True).probability is not None
    assert len(llm.asked) == 2


def test_concurrency_starts_at_the_setting_and_never_passes_it(llm):
    llm.holds = lambda ad: llm.most_in_flight < 5
    ask(llm.url, times=30, patient=True, concurrency=5)
    assert llm.most_in_flight == 5


def test_no_key_and_no_server_names_the_ways_out(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(Stop, match="OPENAI_API_KEY"):
        make_backend(Settings())
