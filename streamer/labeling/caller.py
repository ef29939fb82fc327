"""Gets an answer from a back end, through throttling, retries and outages."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import structlog
from tenacity import RetryCallState, retry, retry_if_exception_type, wait_exponential_jitter

from streamer.errors import AskAgain, Reject, Retry
from streamer.events import Answer
from streamer.labeling.backend import Backend
from streamer.labeling.prompt import Prompt
from streamer.labeling.throttle import Throttle
from streamer.settings import LlmSettings

log = structlog.get_logger()

Observer = Callable[[Answer | Reject | Retry, float], None]

# Short, because the throttle does the waiting in a long outage.
_backoff = wait_exponential_jitter(multiplier=0.2, max=2, jitter=0.2)


def _wait(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_backoff(state), error.wait_seconds if isinstance(error, Retry) else 0)


class Caller:
    def __init__(self, backend: Backend, settings: LlmSettings, observe: Observer = lambda *_: None) -> None:
        self.backend = backend
        self.throttle = Throttle(settings.concurrency)
        self._attempts = settings.answer_attempts
        self._observe = observe
        self._queue = asyncio.Lock()  # first come, first served
        self._changed = asyncio.Event()

    async def ask(self, prompt: Prompt) -> Answer:
        """Returns an answer, or raises Reject for a fault of this one prompt. It outwaits everything else."""
        for attempt in range(self._attempts - 1):
            with suppress(AskAgain):
                return await self._call(prompt, insist=attempt > 0)
        return await self._call(prompt, insist=self._attempts > 1)

    @retry(retry=retry_if_exception_type(Retry), wait=_wait)
    async def _call(self, prompt: Prompt, insist: bool) -> Answer:
        started = await self._admit()
        try:
            answer = await self.backend.ask(prompt, insist=insist)
        except (Retry, Reject) as error:
            self._record(error, started)
            raise
        finally:
            self.throttle.end()
            self._changed.set()
        self._record(answer, started)
        return answer

    async def _admit(self) -> float:
        async with self._queue:
            while delay := self.throttle.delay(time.monotonic()):
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(delay, 60)):
                        await self._changed.wait()
            self.throttle.start(now := time.monotonic())
            return now

    def _record(self, outcome: Answer | Reject | Retry, started: float) -> None:
        now, outage = time.monotonic(), self.throttle.outage
        if isinstance(outcome, Retry):
            self.throttle.failed(outcome, started, now)
        else:
            self.throttle.answered(now)
        if self.throttle.outage and not outage:
            log.warning("the LLM is unavailable; pausing until a probe succeeds", reason=self.throttle.outage)
        elif outage and not self.throttle.outage:
            log.info("the LLM is back")
        self._observe(outcome, now - started)
