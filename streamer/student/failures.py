"""Contains the student's errors. The LLM can label whatever a student would have, so they cost calls and no more."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from streamer.errors import Stop
from streamer.evidence.database import Corrupt, is_corruption

log = structlog.get_logger()


class Failures:
    """The latest failure of each activity, until that activity next succeeds. Threads may share it."""

    def __init__(self) -> None:
        self._by_activity: dict[str, str] = {}

    @property
    def messages(self) -> list[str]:
        return list(self._by_activity.values())

    @contextmanager
    def contained(self, activity: str) -> Iterator[None]:
        """Log an error in the block, and go on after the block. A corrupt checkpoint is still raised."""
        try:
            yield
        except Exception as error:  # torch, ONNX Runtime and the model loaders have no error type in common
            if isinstance(error, Corrupt) or is_corruption(error):
                raise
            self.record(activity, error)
        else:
            self.forget(activity)

    def record(self, activity: str, error: Exception) -> None:
        """Keep the failure, and log it unless it is the same as the last one."""
        # Only our own messages are known to hold no query text.
        cause = str(error).rstrip(".") if isinstance(error, Stop) else type(error).__name__
        message = f"{activity} failed, which costs LLM calls and no labels: {cause}"
        if self._by_activity.get(activity) != message:
            log.warning(message)
        self._by_activity[activity] = message

    def forget(self, activity: str) -> None:
        self._by_activity.pop(activity, None)
