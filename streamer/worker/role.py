"""What the worker's long-running threads have in common."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import structlog
from confluent_kafka import KafkaException

from streamer.settings import Settings
from streamer.worker import metrics
from streamer.worker.kafka import Reconnect, stop_if_denied
from streamer.worker.topics import Topics

log = structlog.get_logger()


class Problem(NamedTuple):
    """Any problem fails readiness. Liveness fails only where a restart could help."""

    text: str
    restart_may_help: bool = False


class Role(ABC):
    name: str

    def __init__(self, settings: Settings, topics: Topics) -> None:
        self.settings, self.kafka, self.topics = settings, topics.kafka, topics
        self.stopping = threading.Event()
        self._last_turn = time.monotonic()

    def run(self) -> None:
        """Serve until asked to stop. Trouble with Kafka costs a session; anything else ends the worker."""
        while self.running():
            try:
                self.serve()
            except (Reconnect, KafkaException) as error:
                if isinstance(error, KafkaException):
                    stop_if_denied(error.args[0], f"a request of the {self.name}")
                metrics.kafka_retries.labels("reconnect").inc()
                log.warning("starting again from what Kafka has committed", role=self.name, cause=str(error))
                self.stopping.wait(1)

    def running(self) -> bool:
        """The condition of every loop, and so also the role's heartbeat."""
        self._last_turn = time.monotonic()
        return not self.stopping.is_set()

    @abstractmethod
    def serve(self) -> None:
        """One session, with clients of its own."""

    @abstractmethod
    def measure(self) -> None:
        """Update the gauges that need the broker. Called from another thread, every few seconds."""

    def problems(self) -> Iterator[Problem]:
        if (silence := time.monotonic() - self._last_turn) > self.settings.worker.stuck_seconds:
            yield Problem(f"the {self.name} has not moved for {silence:.0f} s", restart_may_help=True)
