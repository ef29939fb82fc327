"""`streamer broker`: Apache's own Kafka, from its Maven jars."""

import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from streamer.cli.common import stderr
from streamer.errors import Stop
from streamer.kafka.local_broker import HOST, prepare


def broker(
    port: Annotated[int, typer.Option(min=1, max=65535, help=f"It listens on {HOST} only.")] = 9092,
    data_dir: Annotated[Path, typer.Option(file_okay=False, help="Where topics are kept.")] = Path("kafka-data"),
) -> None:
    """Run a single-node Apache Kafka in the foreground. Needs Java 17, and no Docker."""
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise Stop(f"cannot listen on {HOST}:{port} ({error.strerror}). Choose another --port.") from None
    command = prepare(port, data_dir)
    stderr.print(f"Kafka is starting on {HOST}:{port}, with its data in {data_dir}. Ctrl-C stops it.")
    os.execv(command[0], command)
