"""How many LLM calls may run at once. It is told what happened and the time, and does no I/O.

Invariant: the limit starts at the configured concurrency. Only throttling and failed probes lower it, so no prompt's
own failures slow the others.
"""

import math


class Throttle:
    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self.limit = float(concurrency)
        self.active = 0
        self._retries = 0
        self._lowered_at = -math.inf

    def has_room(self, *, retry: bool = False, others_waiting: bool = False) -> bool:
        """A `retry` is of a prompt that keeps failing. It may hang until its time-out, so such calls get a share."""
        share = (0.125 if others_waiting else 0.75) * self.limit
        return self.active < int(self.limit) and (not retry or self._retries < max(1, int(share)))

    def start(self, *, retry: bool = False) -> None:
        self.active += 1
        self._retries += retry

    def end(self, *, retry: bool = False) -> None:
        self.active -= 1
        self._retries -= retry

    def answered(self) -> None:
        self.limit = min(self.limit + 0.2, self._concurrency)

    def lower(self, started: float, now: float) -> None:
        # Calls that were already out when the limit dropped tell nothing about the new limit.
        if started >= self._lowered_at:
            self.limit, self._lowered_at = max(1.0, 0.7 * self.limit), now

    def reset(self) -> None:
        self.limit = self._concurrency
