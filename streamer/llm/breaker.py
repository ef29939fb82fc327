"""What probes, which are prompts known to be good, say about the server. It is told the time, and does no I/O.

Invariants:
- Only failed probes open the breaker, so no event's own failures report an outage. Any answer closes it.
- While it is open the only calls are probes, at growing intervals.
"""

import math
from typing import NamedTuple

from streamer.errors import Pause, Reject, Retry
from streamer.llm.failures import NEXT_STEPS, REFUSALS

_PROBE_SECONDS = 0.25  # the least time between probes, which many failing prompts share
_FIRST_OUTAGE_PROBE_SECONDS = 2.0
_LAST_OUTAGE_PROBE_SECONDS = 30.0
_OUTAGE_FAILURES = 8
_OUTAGE_SECONDS = 3.0
_LONG_FAILURE_SECONDS = 30.0
_CHANCE_OF_A_WRONG_BLAME = 1e-8


class Tally(NamedTuple):
    """Calls whose prompts are known to be good."""

    passed: int = 0
    failed: int = 0

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(self.passed - earlier.passed, self.failed - earlier.failed)

    def rule_out_chance(self, failures: int) -> bool:
        """Whether so many failures in a row are too many for a server that treats good prompts so.

        By Laplace's rule of succession. Probes that all pass settle it in 14 failures, and a flaky server takes more.
        """
        chance = math.prod((self.failed + 1 + n) / (self.failed + self.passed + 2 + n) for n in range(failures))
        return chance < _CHANCE_OF_A_WRONG_BLAME


class Outage(NamedTuple):
    reason: str
    since: float

    @property
    def is_refusal(self) -> bool:
        """The server is up and refuses what we send, so the deployment is at fault."""
        return self.reason in ("bad_request", *REFUSALS)

    def __str__(self) -> str:
        cause = "the LLM refuses even a prompt known to be good" if self.is_refusal else "the LLM is unavailable"
        return f"{cause} ({self.reason}). {NEXT_STEPS[self.reason]}"


class CircuitBreaker:
    def __init__(self) -> None:
        self.outage: Outage | None = None
        self.tally = Tally()
        self.failed_probes = 0
        self.next_probe = self.closed_at = self.answered_at = -math.inf
        self.passed_at = -math.inf  # when the latest probe that passed began
        self._failures = 0
        self._failing_since = -math.inf
        self._interval = _FIRST_OUTAGE_PROBE_SECONDS

    def count(self, passed: int = 0, failed: int = 0) -> None:
        self.tally = Tally(self.tally.passed + passed, self.tally.failed + failed)

    def answered(self, now: float) -> None:
        if self.outage:
            self.closed_at = self.next_probe = now
        self.outage, self._failures, self.answered_at = None, 0, now

    def forget_outage(self) -> None:
        self.outage, self._failures, self.next_probe = None, 0, -math.inf

    def probe_passed(self, started: float, now: float) -> None:
        self.answered(now)
        self.count(passed=1)
        self.passed_at = started
        self.next_probe = started + _PROBE_SECONDS

    def probe_failed(self, error: Retry | Reject, started: float, now: float) -> None:
        self.count(failed=1)
        self.failed_probes += 1
        if not self._failures:
            self._failing_since = started
        self._failures += 1
        seconds = now - self._failing_since
        lasting = self._failures >= _OUTAGE_FAILURES and seconds >= _OUTAGE_SECONDS
        slow = self._failures > 1 and seconds >= _LONG_FAILURE_SECONDS
        wait = error.wait_seconds if isinstance(error, Retry) else 0
        self.next_probe = now + max(_PROBE_SECONDS, wait)
        if self.outage or lasting or slow or isinstance(error, Pause) or wait >= _LAST_OUTAGE_PROBE_SECONDS:
            self._interval = (
                min(2 * self._interval, _LAST_OUTAGE_PROBE_SECONDS) if self.outage else _FIRST_OUTAGE_PROBE_SECONDS
            )
            self.outage = Outage(error.reason, self.outage.since if self.outage else now)
            self.next_probe = now + max(self._interval, wait)
