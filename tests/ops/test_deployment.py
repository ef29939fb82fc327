"""As much as can be checked with no container engine."""

import re
import shlex
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from streamer.settings import Settings, load_settings
from tests.support.cluster import ROOT

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
MANIFESTS = {one["kind"]: one for one in yaml.safe_load_all((ROOT / "ops/kubernetes/streamer.yml").read_text())}
DOCKERFILE = (ROOT / "Dockerfile").read_text()
DEFAULTS = Settings.model_construct()


def on_host(service, path):
    """The file of this repository that a path in the container stands for."""
    mounts = (volume.split(":")[:2] for volume in COMPOSE[service]["volumes"] if volume.startswith("."))
    return next(ROOT / (source + path.removeprefix(target)) for source, target in mounts if path.startswith(target))


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="no docker-compose")
@pytest.mark.parametrize("override", [[], ["-f", "ops/compose.gpu.yml"]])
def test_compose_accepts_the_files(override):
    command = ["docker-compose", "-f", "docker-compose.yml", *override, "config"]
    assert ("nvidia" in subprocess.check_output(command, cwd=ROOT, text=True)) == bool(override)


def test_every_mounted_or_copied_path_exists():
    mounted = [v.split(":")[0] for service in COMPOSE.values() for v in service.get("volumes", ()) if v.startswith(".")]
    copied = [path for line in re.findall(r"^COPY (?!--from)(.*)", DOCKERFILE, re.M) for path in line.split()[:-1]]
    assert all((ROOT / path).exists() for path in mounted + copied)
    assert {f"!{path}" for path in copied} <= set((ROOT / ".dockerignore").read_text().split())
    provider = yaml.safe_load(on_host("grafana", "/etc/grafana/provisioning/dashboards/streamer.yml").read_text())
    home = COMPOSE["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert on_host("grafana", home) in on_host("grafana", provider["providers"][0]["options"]["path"]).iterdir()
    assert on_host("prometheus", "/etc/prometheus/prometheus.yml").is_file()
    assert all(on_host("traffic", path).is_file() for path in COMPOSE["traffic"]["entrypoint"][1:])


def test_ports_are_on_loopback_workers_can_scale_and_no_password_is_set():
    assert all(port.startswith("127.0.0.1:") for service in COMPOSE.values() for port in service.get("ports", ()))
    assert not {"ports", "container_name"} & COMPOSE["worker"].keys()
    assert not [name for service in COMPOSE.values() for name in service.get("environment", ()) if "PASSWORD" in name]


def test_every_variable_is_a_setting(monkeypatch):
    in_image = dict(word.split("=") for word in shlex.split(DOCKERFILE) if word.startswith("STREAMER_"))
    for name, value in (in_image | MANIFESTS["ConfigMap"]["data"] | COMPOSE["worker"]["environment"]).items():
        if name.startswith("STREAMER_") and value:
            monkeypatch.setenv(name, re.sub(r"\$\{.*:-(.*)\}", r"\1", str(value)))
    settings = load_settings()
    (state, _) = MANIFESTS["StatefulSet"]["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert settings.state.dir.is_relative_to(state["mountPath"])
    assert settings.state.dir.is_relative_to(COMPOSE["worker"]["volumes"][0].split(":")[1])
    assert settings.metrics.host == "0.0.0.0"


def test_the_manifests_are_valid_and_fit_the_image_and_the_drain():
    for manifest in MANIFESTS.values():
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    pod = MANIFESTS["StatefulSet"]["spec"]["template"]["spec"]
    assert f"USER {pod['securityContext']['runAsUser']}\n" in DOCKERFILE
    assert pod["containers"][0]["ports"][0]["containerPort"] == DEFAULTS.metrics.port
    graces = pod["terminationGracePeriodSeconds"], int(COMPOSE["worker"]["stop_grace_period"].removesuffix("s"))
    assert min(graces) > DEFAULTS.worker.shutdown_seconds
