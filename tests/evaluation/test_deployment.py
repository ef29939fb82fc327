import json
import tomllib

import pytest

from streamer.evaluation.comparison import changed_settings
from streamer.evaluation.deployment import Deployment
from streamer.settings import Settings, load_settings


def written(**sections):
    text = Deployment.of(Settings(**sections)).as_toml()
    return text, tomllib.loads(text)


@pytest.mark.parametrize("variable", ["OPENAI_BASE_URL", "STREAMER_LLM__BASE_URL"])
def test_the_server_is_kept_without_its_secrets(monkeypatch, variable):
    monkeypatch.setenv(variable, "http://me:hush@127.0.0.1:9/v1?api-version=2&api%2Dkey=hush&sig=hush#hush")
    text, tables = written()
    assert tables["llm"]["base_url"] == "http://127.0.0.1:9/v1?api-version=2"
    assert "hush" not in text
    assert "Left out: the login and the parameter api-key and the parameter sig of llm.base_url" in text
    assert "Unset" not in text


def test_no_server_is_named_where_none_was_used(monkeypatch):
    assert "base_url" not in written(llm={"backend": "local"})[1]["llm"]
    monkeypatch.delenv("OPENAI_BASE_URL")
    text, tables = written()
    assert ("base_url" in tables["llm"], "Left out" in text) == (False, False)


def test_extra_body_is_kept_without_its_secrets():
    public = {
        "top_k": 5,
        "max_tokens": 9,
        "eos_token": "</s>",
        "prompt_cache_key": "ads",
        "stop": ["\n"],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    secret = {
        "api_key": "hush",
        "awsSecretAccessKey": "hush",
        "credentials": {"user": "hush"},
        "route": "sk-hush0123456789abcdef",
        "hook": "http://127.0.0.1:9/?token=hush",
        "proxy": "http://me:hush@127.0.0.1:9/",
        "sources": [{"key": "hush"}],
        "passphrase": "hush",
        "access_tokens": ["hush"],
        "X-Auth-Token-V2": "hush",
        "pairs": [{"name": "X-Api-Key", "value": "hush"}],
        "lines": ["X-Api-Key: hush"],
        "storage": "Account=a;AccountKey=hush;",
        "line\nbreak_token": "hush",
        "temperature": None,
    }
    text, tables = written(llm={"extra_body": public | secret | {"headers": {"Authorization": "hush", "Team": "ads"}}})
    assert tables["llm"]["extra_body"] == public | {"headers": {"Team": "ads"}}
    assert "hush" not in text
    assert all(name.replace("\n", " ") in text for name in [*secret, "headers.Authorization"])


def test_sections_that_are_not_deployed_are_named():
    text, tables = written(kafka={"properties": {"sasl.password": "hush"}})
    assert ("kafka" in tables, "hush" in text, "Left out: your [kafka] settings" in text) == (False, False, True)


def test_only_variables_that_disagree_with_the_file_are_to_be_unset(monkeypatch):
    monkeypatch.setenv("STREAMER_LLM__MODEL", "loser")
    monkeypatch.setenv("STREAMER_LLM__CONCURRENCY", "4")
    monkeypatch.setenv("STREAMER_LLM__EXTRA_BODY", '{"api_key": "hush"}')
    monkeypatch.setenv("STREAMER_CALIBRATION", '{"enabled": true}')
    monkeypatch.setenv("STREAMER_SELECTION", '{"seed": 2}')
    winner = load_settings().changed(
        llm={"model": "winner", "extra_body": {"api_key": "hush", "top_k": 1}},
        calibration={"enabled": False},
        selection={"policy": "knn"},
    )
    assert Deployment.of(winner).overriding_variables == ["STREAMER_CALIBRATION", "STREAMER_LLM__MODEL"]


def test_the_list_of_changes_shows_no_secret():
    after = Settings().changed(
        llm={"base_url": "http://me:hush@127.0.0.1:8/v1", "extra_body": {"token": "hush"}},
        registry={"url": "http://me:hush@127.0.0.1:8"},
    )
    changes = changed_settings(Settings(), after)
    assert [change["setting"] for change in changes] == ["registry.url", "llm.base_url", "llm.extra_body"]
    assert "hush" not in json.dumps(changes)
