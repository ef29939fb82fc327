"""Decides when an LLM call may start. It is told what happened and the time, and does no I/O.

Invariants:
- The limit starts at the configured concurrency, and only the server's errors lower it.
- In an outage the only calls are probes, at growing intervals. Any answer ends the outage.
"""

import math

from streamer.errors import Pause, Retry

FIRST_PROBE_SECONDS = 2.0
LAST_PROBE_SECONDS = 30.0
_OUTAGE_FAILURES = 5
_OUTAGE_SECONDS = 3.0


class Throttle:
    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self.limit = float(concurrency)
        self.active = 0
        self.outage: str | None = None
        self.recovered_at = -math.inf
        self._failures = 0
        self._failing_since = self._lowered_at = self._next_probe = -math.inf
        self._probe_interval = FIRST_PROBE_SECONDS

    def delay(self, now: float) -> float:
        """Seconds until a call may start; infinite until a running one ends."""
        if self.active >= (self._concurrency if self.outage else int(self.limit)):
            return math.inf
        return max(0.0, self._next_probe - now) if self.outage else 0.0

    def start(self, now: float) -> None:
        self.active += 1
        if self.outage:
            self._probe_interval = min(2 * self._probe_interval, LAST_PROBE_SECONDS)
            self._next_probe = now + self._probe_interval

    def end(self) -> None:
        self.active -= 1

    def answered(self, now: float) -> None:
        if self.outage:
            self.limit, self.recovered_at = self._concurrency, now
        self.limit = min(self.limit + 0.2, self._concurrency)
        self.outage, self._failures = None, 0

    def failed(self, error: Retry, started: float, now: float) -> None:
        # Calls that were already out when the limit dropped tell nothing about the new limit.
        if started >= self._lowered_at:
            self.limit, self._lowered_at = max(1.0, 0.7 * self.limit), now
        if not self._failures:
            self._failing_since = now
        self._failures += 1
        lasting = self._failures >= _OUTAGE_FAILURES and now - self._failing_since >= _OUTAGE_SECONDS
        if self.outage or lasting or isinstance(error, Pause) or error.wait_seconds >= LAST_PROBE_SECONDS:
            if not self.outage:
                self._probe_interval = FIRST_PROBE_SECONDS
                self._next_probe = now + FIRST_PROBE_SECONDS
            self.outage = error.reason
            self._next_probe = max(self._next_probe, now + error.wait_seconds)
