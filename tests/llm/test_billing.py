"""Every call that the server may have billed counts in the budget, the bill and the metrics."""

import asyncio
import time
from contextlib import aclosing

import pytest
from aiohttp import web

from streamer.engine.account import Account
from streamer.kafka.local_broker import free_port
from streamer.llm.backend import make_backend
from streamer.llm.budget import Budget
from streamer.llm.gate import Gate
from streamer.settings import Settings
from streamer.worker.monitor import metrics
from streamer.worker.monitor.llm import observe_call
from tests.llm.asking import case, prompt_for, response_of
from tests.support.stub_llm import completion, error

USAGE = {"prompt_tokens": 100, "completion_tokens": 6}
ESTIMATE = prompt_for(Settings()).estimated_tokens


def priced(url, **llm):
    """A token costs 1."""
    return Settings(llm={"base_url": url, **llm}, budget={"prompt_price": 1e6, "completion_price": 1e6})


def tokens_in_metrics():
    kinds = ("prompt", "completion")
    return sum(metrics.REGISTRY.get_sample_value("streamer_llm_tokens_total", {"kind": kind}) for kind in kinds)


def one_call(settings):
    """What it adds to the budget, and to the token metrics."""
    budget = Budget(settings.budget)

    async def go():
        async with aclosing(make_backend(settings)) as backend:
            gate = Gate(backend, settings, budget, lambda: True)
            return await gate.call(prompt_for(settings), "ordinary", insist=False)

    call, before = asyncio.run(go()), tokens_in_metrics()
    observe_call(call)
    assert call.price == pytest.approx(budget.spent(time.time()))
    return round(call.price), tokens_in_metrics() - before


def json_reply(status=200, **fields):
    return lambda: web.json_response(fields, status=status)


COUNTED = {
    "empty": lambda: completion(""),
    "filtered": lambda: completion("", finish_reason="content_filter"),
    "ended in an error": lambda: completion("relevant", finish_reason="error"),
    "no choices": json_reply(choices=[], usage=USAGE),
    "malformed choices": json_reply(choices="none", usage=USAGE),
    "an error inside a 200": json_reply(error={"code": 502}, usage=USAGE),
    "throttled inside a 200": json_reply(error={"code": 429}, usage=USAGE),
    "an error status": json_reply(500, error={}, usage=USAGE),
    "reasoning only in the total": json_reply(usage={"prompt_tokens": 100, "total_tokens": 106}),
}
UNCOUNTED = {
    "an answer": json_reply(choices=[{"message": {"content": "relevant"}}]),
    "empty": json_reply(choices=[{"message": {"content": ""}}]),
    "an error inside a 200": json_reply(error={"code": 502}),
    "a stream": lambda: response_of(case("sse-unasked")),
    "a gateway's time-out": lambda: error(504),
    "a filtered prompt": lambda: error(400, "content_filter"),
}


@pytest.mark.parametrize("name", COUNTED)
def test_the_servers_count_holds_for_a_failure_too(llm, name):
    llm.respond = lambda ad, body: COUNTED[name]()
    assert one_call(priced(llm.url)) == (106, 106)


@pytest.mark.parametrize("name", UNCOUNTED)
def test_with_no_count_the_estimate_stands(llm, name):
    llm.respond = lambda ad, body: UNCOUNTED[name]()
    assert one_call(priced(llm.url)) == (ESTIMATE, 0)


def test_the_estimate_stands_for_a_call_that_was_sent_and_never_answered(llm):
    llm.hangs_up = True
    assert one_call(priced(llm.url)) == (ESTIMATE, 0)
    llm.holds = lambda ad: True
    assert one_call(priced(llm.url, timeout_seconds=0.05)) == (ESTIMATE, 0)


@pytest.mark.parametrize("status", [400, 401, 429, 503])
def test_a_call_that_was_turned_away_is_free(llm, status):
    llm.respond = lambda ad, body: error(status)
    assert one_call(priced(llm.url)) == (0, 0)


def test_a_call_that_never_connected_is_free():
    assert one_call(priced(f"http://127.0.0.1:{free_port()}/v1")) == (0, 0)


@pytest.mark.parametrize(("second", "tokens"), [(lambda: None, 212), (lambda: error(503), 106)])
def test_a_billed_refusal_of_a_parameter_is_added_to_the_call(llm, second, tokens):
    refusal = json_reply(error={"code": 400, "message": "logprobs is not supported"}, usage=USAGE)
    llm.respond = lambda ad, body: refusal() if "logprobs" in body else second()
    assert one_call(priced(llm.url)) == (tokens, tokens)


def test_a_commands_bill_includes_empty_replies(llm):
    llm.respond = lambda ad, body: completion("") if len(llm.asked) == 1 else None
    settings = priced(llm.url)

    async def go():
        async with aclosing(Account(settings, None)) as account:
            await account.caller(settings).ask(prompt_for(settings))
            return account.spent

    assert asyncio.run(go()) == pytest.approx(106 * len(llm.asked))
