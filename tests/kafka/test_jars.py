import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamer.errors import Stop
from streamer.kafka import jars


@pytest.fixture
def maven(monkeypatch, tmp_path):
    """An empty home, and a download that fails with each of `failures` after it has written half a jar."""
    failures, attempts = [], []

    def download(scratch):
        attempts.append(list(scratch.iterdir()))
        jar = scratch / "kafka.jar"
        jar.write_text("half")
        time.sleep(0.05)
        if failures:
            raise failures.pop()
        jar.write_text("whole")
        return [jar]

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(jars, "_download", download)
    monkeypatch.setattr(jars, "_RETRY_SECONDS", 0)
    return failures, attempts


def test_brokers_that_start_together_share_one_download_and_its_retry(maven):
    failures, attempts = maven
    failures.append(ConnectionResetError("cut short"))
    with ThreadPoolExecutor(3) as brokers:
        found = list(brokers.map(lambda _: [jar.read_text() for jar in jars.kafka_jars()], range(3)))
    assert (found, attempts) == ([["whole"]] * 3, [[], []])


@pytest.mark.parametrize(("error", "cause"), [(AssertionError(), "AssertionError"), (OSError("no route"), "no route")])
def test_a_failed_download_names_its_cause_and_leaves_nothing_behind(maven, error, cause):
    maven[0].extend([error] * 3)
    with pytest.raises(Stop, match=rf"3 attempts \(.*{cause}\)"):
        jars.kafka_jars()
    assert [jar.read_text() for jar in jars.kafka_jars()] == ["whole"]
