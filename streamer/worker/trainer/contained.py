"""A role that the worker can do without."""

import time

from streamer.kafka.topics import Topics
from streamer.settings import Settings
from streamer.student.failures import Failures
from streamer.worker.role import Role

_RETRY_SECONDS = 5
_RECOVERED_SECONDS = 30


class ContainedRole(Role):
    """Where another role's error ends the worker, this one's is reported, and the role starts again."""

    def __init__(self, settings: Settings, topics: Topics, failures: Failures, activity: str) -> None:
        super().__init__(settings, topics)
        self.failures = failures
        self._activity = activity
        self._started = time.monotonic()

    def run(self) -> None:
        while not self.stopping.is_set():
            self._started = time.monotonic()
            with self.failures.contained(self._activity):
                super().run()
            self.stopping.wait(_RETRY_SECONDS)

    def running(self) -> bool:
        if time.monotonic() - self._started > _RECOVERED_SECONDS:
            self.failures.forget(self._activity)
        return super().running()
