import asyncio
from contextlib import aclosing

import pytest
from aiohttp import web

from streamer.cli.broker import free_port
from streamer.errors import AskAgain, Pause, Reject, Retry, Stop
from streamer.events import Pair
from streamer.labeling.backend import make_backend
from streamer.labeling.caller import Caller
from streamer.labeling.prompt import wording_for
from streamer.settings import Settings
from tests.support.stub_llm import chance_for, completion, error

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
    (lambda: error(429), Retry, "rate_limited"),
    (lambda: error(502), Retry, "server_error"),
    (lambda: web.Response(text="<html>"), Retry, "no_completion"),
    (lambda: web.Response(body=b"{", content_type="application/json"), Retry, "no_completion"),
    (lambda: web.json_response({"choices": None}), Retry, "no_completion"),
    (lambda: web.json_response({"error": {"code": 502}}), Retry, "no_completion"),
    (lambda: completion(None, finish_reason=None), Retry, "no_completion"),
    (lambda: completion(""), Pause, "no_completion"),
    (lambda: error(429, "insufficient_quota"), Pause, "quota_exhausted"),
    (lambda: error(401, message="secret ad"), Pause, "bad_key"),
    (lambda: error(403), Pause, "forbidden"),
    (lambda: error(404), Pause, "unknown_model_or_url"),
    (lambda: error(400, message="secret ad"), Pause, "bad_request"),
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


def test_an_unknown_refusal_is_the_events_fault_if_a_harmless_prompt_passes(llm):
    llm.respond = lambda ad, body: error(400) if "secret" in ad else None
    with pytest.raises(Reject, match="accepts others"):
        ask(llm.url)


def test_one_stray_refusal_is_nobodys_fault(llm):
    llm.respond = lambda ad, body: error(403) if len(llm.asked) == 1 else None
    assert ask(llm.url).probability == pytest.approx(chance_for("secret ad"))


def test_an_unreadable_answer_carries_its_cost(llm):
    llm.respond = lambda ad, body: completion("Hmm.")
    with pytest.raises(AskAgain) as caught:
        ask(llm.url)
    assert (caught.value.prompt_tokens, caught.value.completion_tokens) == (100, 6)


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
    assert accepted == [{"model", "messages", "max_completion_tokens"}] * 8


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
