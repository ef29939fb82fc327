import json
import math
import re
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import ExitStack, suppress

import pytest
import yaml

from streamer.kafka.local_broker import free_port
from streamer.worker.monitor.metrics import REGISTRY
from tests.support.cluster import ROOT
from tests.support.waiting import until

FOLDER = ROOT / "ops/prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "ops/grafana/dashboards/streamer.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]

needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


@needs_prometheus
@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_passes(command):
    result = subprocess.run(["promtool", *command.split()], cwd=FOLDER, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_has_both_tests_and_a_runbook_entry(rule):
    tests = {test["name"] for test in yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]}
    assert {f"{rule['alert']} fires", f"{rule['alert']} stays quiet"} <= tests
    page, anchor = rule["annotations"]["runbook"].split("#")
    assert f"\n## {anchor}\n" in (ROOT / page).read_text().lower()


def test_alerts_use_and_the_manual_lists_just_the_metrics_that_exist_from_start_up():
    families = [family for family in REGISTRY.collect() if "process" not in family.name]
    assert all(family.samples for family in families)
    declared = {family.name + "_total" * (family.type == "counter") for family in families}
    assert set(re.findall(r"streamer_\w+", " ".join(rule["expr"] for rule in RULES))) <= declared
    listed = re.findall(r"^\| `(\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert {f"streamer_{name}" for name in listed} == declared


@needs_prometheus
def test_every_panel_has_data_from_a_real_prometheus_a_live_worker_and_the_sample_traffic(cluster, tmp_path):
    worker, port = cluster.start(control__share=0.5), free_port()
    scrape = {"job_name": "streamer", "static_configs": [{"targets": [f"127.0.0.1:{worker.port}"]}]}
    (tmp_path / "config.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}))
    prometheus = ["prometheus", "--config.file=config.yml", "--storage.tsdb.path=tsdb"]
    traffic = [sys.executable, ROOT / "ops/traffic.py", ROOT / "streamer/cli/demo/pairs.tsv"]
    pace = {"EVENTS_PER_SECOND": 10, "EXPERT_DELAY_SECONDS": 1}

    def has_data(query):
        text = urllib.parse.quote(query.replace("$job", "streamer").replace("$__rate_interval", "1m"))
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/query?query={text}") as reply:
            return any(math.isfinite(float(series["value"][1])) for series in json.load(reply)["data"]["result"])

    with ExitStack() as stack:
        for command in ([*prometheus, f"--web.listen-address=127.0.0.1:{port}"], traffic):
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=cluster.environment(**pace)))
            stack.callback(process.kill)
        for query in QUERIES:
            assert until(lambda query=query: has_data(query), what=query)
    lint = subprocess.run(["promtool", "check", "metrics"], input=worker.get("/metrics")[1], text=True)
    assert lint.returncode == 0
