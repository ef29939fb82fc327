"""What a server is told not to keep, and where OpenAI's key may go. Every request that is sent stays on loopback."""

import asyncio
from contextlib import aclosing

import httpx2
import pytest
from aiohttp import web

from streamer.errors import Retry, Stop
from streamer.llm.backend import make_backend
from streamer.llm.key_guard import KeyGuard
from streamer.settings import Settings
from tests.llm.asking import ask_in_turn, ask_once, settings_for
from tests.support.stub_llm import StubLlm, error

KEY = "sk-proj-made-up"
UNNAMED = "Invalid request."


def refusing(llm, **messages):
    """Refuses each named field with its message. Returns the bodies that it takes."""
    taken = []

    def respond(ad, body):
        for name, message in messages.items():
            if name in body:
                return error(400, message=message.format(body=body))
        taken.append(body)
        return None

    llm.respond = respond
    return taken


def test_the_server_is_told_not_to_store_the_prompt_unless_the_user_says_otherwise(llm):
    taken = refusing(llm)
    assert ask_once(settings_for(llm.url)).prompt_version == "ffe9292db50830ff"
    ask_once(settings_for(llm.url, extra_body={"store": True}))
    ask_once(settings_for(llm.url, extra_body={"store": None}))
    assert [body.get("store") for body in taken] == [False, True, None]


@pytest.mark.parametrize("ad", ["shoes", "shoe store"])
@pytest.mark.parametrize(
    "messages",
    [
        {"store": 'Unknown name "store": Cannot find field.'},
        {"store": "Got {body}, with extra inputs: ('body', 'store')"},
        {"store": UNNAMED},
        {"reasoning_effort": UNNAMED},
        {"reasoning_effort": "Got {body}, which is invalid"},
        {"store": UNNAMED, "reasoning_effort": UNNAMED},
        {"store": "store is unsupported", "reasoning_effort": UNNAMED},
        {"reasoning_effort": "reasoning_effort is unsupported", "store": UNNAMED},
        {"store": UNNAMED, "temperature": "temperature is unsupported"},
    ],
)
def test_only_what_the_server_refuses_is_dropped_and_it_stays_dropped(llm, messages, ad):
    taken = refusing(llm, **messages)
    ask_in_turn(settings_for(llm.url), [ad, "second"])
    kept = {"store", "reasoning_effort", "temperature", "logprobs", "max_tokens"} - messages.keys()
    assert [kept <= body.keys() for body in taken] == [True, True]
    assert llm.asked.count("second") == 1


@pytest.mark.parametrize(("status", "message"), [(400, "Unsupported text: a shoe store"), (500, "Cannot store a log")])
def test_an_error_that_only_has_the_word_does_not_drop_store(llm, status, message):
    bodies = []

    def respond(ad, body):
        bodies.append(body)
        return error(status, message=message) if len(bodies) == 2 else None

    llm.respond = respond
    ask_in_turn(settings_for(llm.url), ["first", "a shoe store"])
    assert {body.get("store") for body in bodies} == {False}


def headers_left(url, headers):
    request = httpx2.Request("GET", url, headers=headers)  # only inspected, and never sent
    asyncio.run(KeyGuard(httpx2.URL(url)).withhold(request))
    return {name for name in headers if name in request.headers}


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://llm.invalid/v1", True),
        ("http://localhost:8000/v1", True),
        ("http://127.0.0.2/v1", True),
        ("http://[::1]:8000/v1", True),
        ("http://llm.invalid/v1", False),
        ("http://192.0.2.1:8000/v1", False),
        ("http://localhost.invalid/v1", False),
        ("http://127.0.0.1.invalid/v1", False),
    ],
)
def test_where_the_key_may_go(url, is_sent):
    assert bool(headers_left(url, {"Authorization": f"Bearer {KEY}"})) == is_sent


def test_which_keys_are_withheld():
    issued = ["sk-proj-a", "Bearer sk-svcacct-a", "sk-admin-a", "sk-aT3BlbkFJa", "Basic dTpzay1wcm9qLWE="]
    others = ["Bearer sk-1234", "Basic dTpw", "Basic ?", "task-proj-1"]
    headers = {f"issued-{n}": value for n, value in enumerate(issued)}
    kept = {f"other-{n}": value for n, value in enumerate(others)}
    assert headers_left("http://llm.invalid", headers | kept) == kept.keys()


@pytest.fixture
def lan(llm, monkeypatch):
    """The stub, taken for a server on another machine."""
    monkeypatch.setattr("streamer.llm.key_guard._is_loopback", lambda host: False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return llm


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("from_environment", [False, True])
def test_a_server_on_the_lan_answers_and_gets_the_key_only_if_allowed(lan, monkeypatch, allowed, from_environment):
    monkeypatch.setenv("OPENAI_BASE_URL", lan.url)
    settings = Settings(llm={"base_url": None if from_environment else lan.url, "allow_key_over_http": allowed})

    async def list_models():
        async with aclosing(make_backend(settings)) as backend:
            await backend.shutdown_date()

    asyncio.run(list_models())
    assert (KEY in str(lan.headers)) == allowed
    assert ask_once(settings).label
    assert (KEY in str(lan.headers)) == allowed


def test_a_server_that_wants_the_withheld_key_is_explained(lan):
    lan.respond = lambda ad, body: error(401)
    with pytest.raises(Stop, match=r"plain HTTP.*llm\.allow_key_over_http") as caught:
        ask_in_turn(settings_for(lan.url))
    assert KEY not in str(caught.value)
    with pytest.raises(Retry, match="bad_key"):
        ask_once(settings_for(lan.url, allow_key_over_http=True))


def test_a_redirect_to_another_host_takes_no_key_in_any_header(llm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"api-key: {KEY}")
    with StubLlm() as other:
        location = other.url.replace("127.0.0.1", "localhost") + "/chat/completions"
        llm.respond = lambda ad, body: web.Response(status=307, headers={"Location": location})
        assert ask_once(settings_for(llm.url)).label
    assert llm.headers["api-key"] == KEY
    assert KEY not in str(other.headers)


def test_a_call_to_this_machine_does_not_take_the_key_through_a_proxy(llm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with StubLlm() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        ask_once(settings_for(llm.url))
    assert not proxy.asked
    assert llm.headers["Authorization"] == f"Bearer {KEY}"
