"""One worker's limits on requests, tokens and money. It is told the time in Unix seconds, and does no I/O.

A call is charged an estimate when it starts, so that calls in flight count too, and is settled when it ends.
"""

from collections import deque
from dataclasses import dataclass

from streamer.errors import Usage
from streamer.settings.sections import BudgetSettings

LIMITS = ("requests_per_minute", "tokens_per_minute", "spend_per_day")
_MINUTE = 60
_DAY = 86_400


@dataclass
class Charge:
    started: float
    tokens: int = 0
    money: float = 0
    in_window: bool = True


class Budget:
    def __init__(self, settings: BudgetSettings) -> None:
        self._limits = self.prices = settings
        self._window: deque[Charge] = deque()
        self._tokens = 0
        self.day, self._spent = 0, 0.0

    def price(self, usage: Usage) -> float:
        prices = self.prices
        cached_price = prices.prompt_price if prices.cached_prompt_price is None else prices.cached_prompt_price
        prompt = (usage.prompt_tokens - usage.cached_tokens) * prices.prompt_price + usage.cached_tokens * cached_price
        return (prompt + usage.completion_tokens * prices.completion_price) / 1e6

    def spent(self, now: float) -> float:
        """On this day, in UTC."""
        return self._spent if now // _DAY <= self.day else 0

    def resume(self, day: int, spent: float) -> None:
        self.day, self._spent = day, spent

    def delay(self, now: float) -> tuple[float, str | None]:
        """Seconds until a call may start, and the limit that holds it."""
        while self._window and self._window[0].started <= now - _MINUTE:
            charge = self._window.popleft()
            charge.in_window = False
            self._tokens -= charge.tokens
        limits = self._limits
        if limits.spend_per_day and self.spent(now) >= limits.spend_per_day:
            return _DAY - now % _DAY, "spend_per_day"
        if limits.requests_per_minute and len(self._window) >= limits.requests_per_minute:
            return self._window[0].started + _MINUTE - now, "requests_per_minute"
        if limits.tokens_per_minute and self._tokens >= limits.tokens_per_minute:
            return self._window[0].started + _MINUTE - now, "tokens_per_minute"
        return 0, None

    def start(self, now: float, prompt_tokens: int) -> Charge:
        self.resume(max(self.day, int(now // _DAY)), self.spent(now))
        self._window.append(charge := Charge(now))
        self.settle(charge, Usage(prompt_tokens))
        return charge

    def settle(self, charge: Charge, usage: Usage) -> None:
        tokens, money = usage.prompt_tokens + usage.completion_tokens, self.price(usage)
        self._tokens += (tokens - charge.tokens) * charge.in_window
        self._spent += (money - charge.money) * (charge.started // _DAY == self.day)
        charge.tokens, charge.money = tokens, money
