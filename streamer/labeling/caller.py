"""Gets an answer from a back end, within the budget and through throttling, retries and outages."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

import structlog
from tenacity import RetryCallState, retry, retry_if_exception_type, wait_exponential_jitter

from streamer.errors import AskAgain, Reject, Retry
from streamer.events import Answer
from streamer.labeling.backend import Backend
from streamer.labeling.budget import Budget, Charge
from streamer.labeling.prompt import Prompt
from streamer.labeling.throttle import Throttle
from streamer.settings import Settings

log = structlog.get_logger()

Observer = Callable[[Answer | Reject | Retry, float, float], None]  # the outcome, its seconds and its price

_ANNOUNCE_SECONDS = 300
# Short, because the throttle does the waiting in a long outage.
_backoff = wait_exponential_jitter(multiplier=0.2, max=2, jitter=0.2)


def _wait(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_backoff(state), error.wait_seconds if isinstance(error, Retry) else 0)


class Caller:
    def __init__(self, backend: Backend, settings: Settings, observe: Observer = lambda *_: None) -> None:
        self.backend = backend
        self.throttle = Throttle(settings.llm.concurrency)
        self.budget = Budget(settings.budget)
        self.held_by: str | None = None  # a limit of the budget
        self._held_until = self._announced_at = -math.inf
        self._attempts = settings.llm.answer_attempts
        self._observe = observe
        self._queue = asyncio.Lock()  # first come, first served
        self._changed = asyncio.Event()

    @property
    def paused(self) -> bool:
        return bool(self.throttle.outage or self.held_by)

    @property
    def resumed_at(self) -> float:
        """When calls were last, or will be, free of a wait that was not of their own making."""
        return max(self.throttle.recovered_at, self._held_until)

    async def ask(self, prompt: Prompt) -> Answer:
        """Returns an answer, or raises Reject for a fault of this one prompt. It outwaits everything else."""
        for attempt in range(self._attempts - 1):
            with suppress(AskAgain):
                return await self._call(prompt, insist=attempt > 0)
        return await self._call(prompt, insist=self._attempts > 1)

    @retry(retry=retry_if_exception_type(Retry), wait=_wait)
    async def _call(self, prompt: Prompt, insist: bool) -> Answer:
        charge, started = await self._admit(prompt), time.monotonic()
        try:
            answer = await self.backend.ask(prompt, insist=insist)
        except (Retry, Reject) as error:
            self._record(error, started, charge)
            raise
        finally:
            self.throttle.end()
            self._changed.set()
        self._record(answer, started, charge)
        return answer

    async def _admit(self, prompt: Prompt) -> Charge:
        async with self._queue:
            try:
                while delay := self._budget_delay() or self.throttle.delay(time.monotonic()):
                    self._changed.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min(delay, 60)):
                            await self._changed.wait()
            finally:
                self.held_by = None
            self.throttle.start(time.monotonic())
            return self.budget.start(time.time(), prompt.estimated_tokens)

    def _budget_delay(self) -> float:
        now, was_held = time.monotonic(), self.held_by
        delay, self.held_by = self.budget.delay(time.time())
        if was_held:
            self._held_until = max(self._held_until, now)
        elif self.held_by and now - self._announced_at > _ANNOUNCE_SECONDS:
            self._announced_at = now
            log.warning("pausing at a limit of the budget", limit=self.held_by, seconds=round(delay))
        return delay

    def _record(self, outcome: Answer | Reject | Retry, started: float, charge: Charge) -> None:
        # Where the server does not say, and may well have billed the call, the estimate stands.
        if isinstance(outcome, Answer | AskAgain) and outcome.prompt_tokens:
            self.budget.settle(charge, outcome.prompt_tokens, outcome.completion_tokens)
        elif isinstance(outcome, Retry) and outcome.reason != "timeout":
            self.budget.settle(charge, 0, 0)
        now, outage = time.monotonic(), self.throttle.outage
        if isinstance(outcome, Retry):
            self.throttle.failed(outcome, started, now)
            if outcome.wait_seconds:
                self._held_until = max(self._held_until, now + outcome.wait_seconds)
        else:
            self.throttle.answered(now)
        if self.throttle.outage and not outage:
            log.warning("the LLM is unavailable; pausing until a probe succeeds", reason=self.throttle.outage)
        elif outage and not self.throttle.outage:
            log.info("the LLM is back")
        self._observe(outcome, now - started, charge.money)
