"""An outage names its cause, with advice that works."""

import asyncio
import ssl
import subprocess
from contextlib import aclosing

import pytest

from streamer.errors import Retry, Stop
from streamer.llm.backend import make_backend
from streamer.llm.caller import Caller
from streamer.worker.monitor.llm import llm_problems
from tests.llm.asking import ask_in_turn, ask_once, case, prompt_for, response_of, settings_for
from tests.support.stub_llm import StubLlm, error

streaming_cases = pytest.mark.parametrize("name", ["sse-unasked", "stream-only"])


@streaming_cases
def test_a_server_that_only_streams_stops_a_command(llm, name):
    llm.respond = lambda ad, body: response_of(case(name))
    with pytest.raises(Stop, match="streaming"):
        ask_in_turn(settings_for(llm.url))


@streaming_cases
def test_a_server_that_only_streams_pauses_a_worker_and_rejects_no_event(llm, name):
    llm.respond = lambda ad, body: response_of(case(name))
    settings = settings_for(llm.url)

    async def go():
        async with aclosing(make_backend(settings)) as backend:
            caller = Caller(backend, settings)
            asking = asyncio.create_task(caller.ask(prompt_for(settings)))
            while not (caller.paused or asking.done()):
                await asyncio.sleep(0.01)
            was_waiting = asking.cancel()
            return was_waiting, list(llm_problems(caller))

    was_waiting, (problem,) = asyncio.run(go())
    assert was_waiting
    assert "streaming" in str(problem)


@pytest.mark.parametrize(
    ("status", "code", "message", "reason"),
    [
        (400, None, "This model only supports stream mode", "streaming_only"),
        (400, None, "enable_thinking must be false for non-streaming calls", "streaming_only"),
        (400, None, "Bad input: a streaming stick with no spend limit", "bad_request"),
        (400, None, "The upstream server refused", "bad_request"),
        (502, None, "The stream was reset", "server_error"),
        (429, "project_spend_limit_exceeded", "", "spend_limit"),
        (429, "organization_usage_limit_exceeded", "", "spend_limit"),
        (400, "billing_hard_limit_reached", "", "spend_limit"),
        (400, "budget_exceeded", "", "spend_limit"),
        (429, None, "The project is over its monthly spending cap.", "spend_limit"),
        (429, "credit_balance_exhausted", "", "quota_exhausted"),
        (400, None, "Your credit balance is too low.", "quota_exhausted"),
    ],
)
def test_the_cause_is_read_from_the_servers_own_words(llm, status, code, message, reason):
    llm.respond = lambda ad, body: error(status, code, message)
    with pytest.raises(Retry, match=reason):
        ask_once(settings_for(llm.url), "a streaming stick with no spend limit")


def test_a_spend_limit_is_not_called_a_lack_of_credit(llm):
    llm.respond = lambda ad, body: error(429, "project_spend_limit_exceeded", type="insufficient_quota")
    with pytest.raises(Stop, match=r"Raise the spend limit") as caught:
        ask_in_turn(settings_for(llm.url))
    assert "Add credit" not in str(caught.value)


@pytest.fixture
def certificate(tmp_path):
    """Self-signed, for 127.0.0.1."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = ["-subj", "/CN=stub", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "cert.pem"


def test_a_bad_certificate_is_named_and_the_advice_works(certificate, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("key.pem"))
    with StubLlm(context) as llm:
        with pytest.raises(Stop, match=r"TLS certificate.*SSL_CERT_FILE"):
            ask_in_turn(settings_for(llm.url))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert ask_once(settings_for(llm.url)).label
        with pytest.raises(Retry, match="bad_certificate"):
            ask_once(settings_for(llm.url.replace("127.0.0.1", "localhost")))


def test_a_bundle_that_cannot_be_read_is_named(llm, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with pytest.raises(Stop, match="SSL_CERT_FILE"):
        ask_once(settings_for(llm.url))


def test_https_to_a_plain_server_is_not_called_unreachable(llm):
    with pytest.raises(Retry, match="tls_failed"):
        ask_once(settings_for(llm.url.replace("http:", "https:")))
