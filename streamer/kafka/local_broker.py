"""A single-node broker from Apache's Maven jars, for trials and tests."""

import base64
import os
import shutil
import socket
import subprocess
import uuid
from collections.abc import Mapping
from pathlib import Path

from streamer.errors import Stop
from streamer.files.permissions import private_folder
from streamer.kafka.jars import kafka_jars

HOST = "127.0.0.1"


def free_port() -> int:
    """A port for a server that has yet to start.

    Hanging up on a caller leaves the port in TIME_WAIT. For that minute the kernel gives it to nobody who asks for any
    port, yet a server that asks for this one can have it.
    """
    with socket.create_server((HOST, 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return int(probe.getsockname()[1])


def java_command() -> list[str]:
    """Downloads the jars the first time."""
    if not (java := shutil.which("java")):
        raise Stop("the broker needs Java 17 or later, and `java` is not on the PATH.")
    jars = kafka_jars()
    options = ["-Xmx1g", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true"]
    return [java, *options, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", os.pathsep.join(map(str, jars))]


def prepare(port: int, data_dir: Path, overrides: Mapping[str, object] | None = None) -> list[str]:
    """Configure and format `data_dir`, and return the command that runs the broker."""
    java, controller = java_command(), f"{HOST}:{free_port()}"
    topics = data_dir.resolve() / "topics"
    properties = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "log.dirs": topics.as_posix(),
        "listeners": f"PLAINTEXT://{HOST}:{port},CONTROLLER://{controller}",
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": f"1@{controller}",
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.num.partitions": 1,
        "transaction.abort.timed.out.transaction.cleanup.interval.ms": 2_000,
        "group.initial.rebalance.delay.ms": 0,
        # A producer may create `expert-labels` before any worker does, and it must be kept for ever.
        "log.retention.ms": -1,
        **(overrides or {}),
    }
    config = data_dir / "server.properties"
    try:
        private_folder(topics)
        lines = "".join(f"{name}={value}\n" for name, value in properties.items())
        config.write_text("".join(c if c.isascii() else f"\\u{ord(c):04x}" for c in lines))
    except OSError as error:
        raise Stop(f"cannot write to {data_dir} ({error.strerror}). Choose another --data-dir.") from None
    if not (topics / "meta.properties").exists():
        cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        command = [*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", f"--config={config}"]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise Stop(f"Kafka cannot format {data_dir}. Is Java older than 17? It said: {result.stderr[:1000]}")
    return [*java, "kafka.Kafka", str(config)]
