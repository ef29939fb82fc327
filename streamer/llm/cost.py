"""What a number of calls would cost, worked out with no model."""

import random
from collections.abc import Sequence
from decimal import Decimal
from statistics import fmean
from typing import NamedTuple

from streamer.errors import Usage, counted
from streamer.llm.budget import Budget
from streamer.llm.prompt import BYTES_PER_TOKEN, Prompt, wording_for
from streamer.records.pairs import LABELS, JudgedPair, Pair
from streamer.settings import Settings

_LABEL_TOKENS = {"openai": 8, "local": 1}
_REASON_TOKENS = 40
_SAMPLE = 200


class Cost(NamedTuple):
    calls: int
    prompt_tokens: int
    price: float | None  # None until prices are set

    def __str__(self) -> str:
        price = (
            "set budget.prompt_price for their price" if self.price is None else f"costing about {money(self.price)}"
        )
        return f"{counted(self.calls, 'call')} of about {self.prompt_tokens:,} prompt tokens in all, {price}"


def money(amount: float) -> str:
    """In the currency of the prices, with at least two significant digits."""
    return f"{amount:,.2f}" if amount >= 0.1 or not amount else f"{Decimal(f'{amount:.2g}'):f}"


def sample_prompts(settings: Settings, pairs: Sequence[Pair], judged: Sequence[JudgedPair]) -> list[Prompt]:
    """Of the size that a run sends, with demonstrations drawn at random."""
    rng, wording = random.Random(0), wording_for(settings)
    per_label = 0 if settings.selection.policy == "none" else settings.selection.per_label
    sides = [[one for one in judged if one[1] == label] for label in LABELS]
    return [
        wording.prompt(pair, [one for side in sides for one in rng.sample(side, min(per_label, len(side)))])
        for pair in rng.sample(pairs, min(_SAMPLE, len(pairs)))
    ]


def estimate(
    settings: Settings,
    pairs: Sequence[Pair],
    judged: Sequence[JudgedPair],
    calls: int,
    reply_tokens: float | None = None,
) -> Cost:
    """`pairs` are typical of those to be asked about. `reply_tokens` is the replies' mean length, if that is known."""
    prompt_tokens = fmean([prompt.estimated_tokens for prompt in sample_prompts(settings, pairs, judged)] or [0])
    reply_tokens = reply_tokens or _short_reply_tokens(settings)
    return cost_of(settings, calls, Usage(round(calls * prompt_tokens), round(calls * reply_tokens)))


def assumptions(settings: Settings, calls: int, reply_tokens: float | None) -> str:
    """Say what an estimate takes for granted."""
    prompts = f"This assumes {BYTES_PER_TOKEN} bytes to a token"
    if reply_tokens:
        return f"{prompts}, and replies of {reply_tokens:,.0f} tokens, as this model's cached answers have had."
    text = f"{prompts}, and replies of {_short_reply_tokens(settings)} tokens, since none is cached yet."
    if settings.llm.backend == "local":
        return text
    extra = cost_of(settings, calls, Usage(0, 1_000 * calls)).price
    price = f" Each 1,000 tokens in a reply add {money(extra)} in all." if extra else ""
    return f"{text} A model that reasons writes far more.{price} Run a few rows with this --cache to learn the length."


def _short_reply_tokens(settings: Settings) -> int:
    return _LABEL_TOKENS[settings.llm.backend] + _REASON_TOKENS * settings.llm.reasons


def cost_of(settings: Settings, calls: int, usage: Usage) -> Cost:
    priced = settings.budget.prompt_price or settings.budget.completion_price
    return Cost(calls, usage.prompt_tokens, Budget(settings.budget).price(usage) if priced else None)
