"""The manual's settings for a company's Kafka load, and librdkafka accepts them. All addresses become loopback."""

import re
import time

import pytest

from streamer.errors import Stop
from streamer.kafka.clients import Kafka
from streamer.settings import load_settings
from tests.support.cluster import ROOT

EXAMPLES = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/company-kafka.md").read_text(), re.DOTALL)
SECRETS = {"PLAIN": "SASL_PASSWORD", "oidc": "SASL_OAUTHBEARER_CLIENT_SECRET"}


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_gets_as_far_as_connecting(example, tmp_path, monkeypatch):
    (tmp_path / "example.toml").write_text(re.sub(r"https://[\w.]+", "http://127.0.0.1:9", example))
    monkeypatch.setenv("STREAMER_KAFKA__BOOTSTRAP_SERVERS", "127.0.0.1:9")
    monkeypatch.setenv("STREAMER_KAFKA__CONNECT_SECONDS", "0.01")
    for name in (name for word, name in SECRETS.items() if word in example):
        monkeypatch.setenv(f"STREAMER_KAFKA__PROPERTIES__{name}", "made-up")
    monkeypatch.setattr("streamer.kafka.msk.token_callback", lambda *_: lambda _: ("made-up", time.time() + 900))
    with pytest.raises(Stop, match=r"cannot (reach|log in to) Kafka at 127\.0\.0\.1:9"):
        Kafka(load_settings(tmp_path / "example.toml").kafka, "test")
