import json
import signal
import socket
import subprocess
import sys
import tomllib

import psutil
import pytest

from streamer.kafka.local_broker import free_port
from tests.support.broker import listening
from tests.support.cluster import ROOT
from tests.support.waiting import until

STREAMER = [sys.executable, "-m", "streamer"]


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *STREAMER[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "evaluate" in result.stdout
    assert not imported & {"torch", "transformers", "faiss", "openai", "sklearn", "scipy", "pyarrow"}


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert subprocess.check_output([*STREAMER, "--version"], text=True) == f"streamer {version}\n"


def test_a_bad_setting_stops_start_up(cluster):
    for settings, said in [
        ({"llm__concurrency": 0}, "STREAMER_LLM__CONCURRENCY"),
        ({"kafka__properties__lingr_ms": 5}, "lingr.ms"),
        ({"kafka__bootstrap_servers": f"127.0.0.1:{free_port()}", "kafka__connect_seconds": 1}, "cannot reach Kafka"),
    ]:
        result = cluster.command("run", state__dir=cluster.folder, metrics__port=0, **settings)
        assert (result.returncode, said in result.stderr, "Traceback" in result.stderr) == (1, True, False), said


def test_send_delivers_the_good_rows_and_reports_the_rest(cluster, tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("Term;Headline;Verdict;Notes\nshoes;Runner;Good;\nshoes;Socks;Meh;\nhat;Cap;Good;\n")
    columns = [f"--column={pair}" for pair in ("query=Term", "title=Headline", "label=Verdict")]
    result = cluster.command("send", "labels", path, *columns, "--label-value", "Good=relevant")
    assert result.returncode == 1
    for said in ("labels.csv:3: label: 'Meh'", "Sent 2", "Ignored columns: Notes", "2 undated rows"):
        assert said in result.stderr
    assert len(cluster.records(cluster.topics.labels)) == 2


def test_json_output_is_utf_8_whatever_the_terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "pairs.csv").write_text("query,title\ngröße,靴", encoding="utf-8")
    output = subprocess.check_output([*STREAMER, "send", "events", "--dry-run", tmp_path / "pairs.csv"])
    assert json.loads(output)["ad"] == {"title": "靴"}


def test_the_examples_work_with_a_worker(cluster):
    cluster.seed()
    worker = cluster.start()
    subprocess.run([sys.executable, ROOT / "examples/produce.py"], env=cluster.environment(), check=True)
    command = [sys.executable, ROOT / "examples/consume.py"]
    with subprocess.Popen(command, env=cluster.environment(), stdout=subprocess.PIPE, text=True) as consumer:
        try:
            assert consumer.stdout.readline().split()[:2] == ["example-1", cluster.decisions(1)[0]["label"]]
        finally:
            consumer.kill()
    worker.reaches("model_records", 1, state="rewarded")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems hand out ports in turn")
def test_a_free_port_is_given_to_nobody_else_while_its_server_starts():
    promised = [free_port() for _ in range(200)]
    for _ in range(2_000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in promised
    for port in promised:
        socket.create_server(("127.0.0.1", port)).close()


def test_the_broker_listens_on_loopback_only_and_names_a_taken_port(tmp_path):
    port = free_port()
    command = [*STREAMER, "broker", "--port", str(port), "--data-dir", tmp_path / "données"]
    with subprocess.Popen(command) as broker:
        try:
            until(lambda: listening(port) or broker.poll() is not None)
            sockets = psutil.Process(broker.pid).net_connections()
            assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
            assert "another --port" in subprocess.run(command, capture_output=True, text=True).stderr
        finally:
            broker.kill()


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_demo_labels_and_learns_and_leaves_nothing_behind(interrupted, monkeypatch, tmp_path):
    monkeypatch.setenv("STREAMER_LLM__MODEL", "google/flan-t5-small")
    monkeypatch.setenv("STREAMER_REHEARSAL__LABELS", "8")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    as_background_job = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    command = [*as_background_job, *STREAMER, "demo", "--seconds", "3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            output = demo.stdout.readline() + demo.stdout.readline()
            children = psutil.Process(demo.pid).children(recursive=True)
            if interrupted:
                demo.send_signal(signal.SIGINT)
            output += demo.stdout.read()
        finally:
            demo.terminate() if sys.exception() else demo.wait()
    assert len(children) == 2
    assert not any(child.is_running() for child in children)
    assert not list(tmp_path.glob("streamer-demo-*"))
    assert demo.returncode == (130 if interrupted else 0)
    if not interrupted:
        assert all(text in output for text in ("demonstrations behind", "rehearsed 8", "Learning corrected"))
        assert "rewards applied 0" not in output.splitlines()[-1]
