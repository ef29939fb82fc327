"""95% intervals for an accuracy, and for the difference between two.

They assume that the queries are a random sample. Pairs that share a query may err together, so a query is the unit.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from scipy.special import stdtrit

from streamer.evaluation.scores import Guess

NEGLIGIBLE = 0.01
_MOST_TIMES_MEAN_SIZE = 3
_WORTH_FINDING = 0.02
_POWER = (1.96 + 0.84) / 1.96  # A gain must be this many times an interval's margin, to show 4 times in 5.


class _Query(NamedTuple):
    """The sum of a value over one query's pairs."""

    total: float
    pairs: float


def accuracy_interval(guesses: Sequence[Guess]) -> dict[str, float]:
    """Return the accuracy, with Wilson's interval for as many independent pairs as these are worth."""
    queries = _by_query((guess.query, guess.right) for guess in guesses)
    accuracy, error = _mean_and_error(queries)
    worth = min(len(guesses), accuracy * (1 - accuracy) / error**2) if error else len(queries)
    spread = _critical_value(len(queries)) ** 2 / worth
    centre = (accuracy + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4) / (1 + spread)
    return {"estimate": accuracy, "low": max(0.0, centre - margin), "high": min(1.0, centre + margin)}


def paired_difference(ours: Sequence[Guess | None], theirs: Sequence[Guess | None]) -> dict[str, float] | None:
    """Return our accuracy less theirs, on the pairs where both have a guess. Return None for fewer than two queries.

    A small sample may show few differences or none, and a plain t interval then has almost no width. So two made-up
    queries of typical size are added: one in which we win every pair, and one in which they do. With one pair to a
    query, that is Bonett and Price's adjustment.
    """
    both = zip(ours, theirs, strict=True)
    queries = _by_query((one.query, one.right - other.right) for one, other in both if one and other)
    if len(queries) < 2:
        return None
    difference, _ = _mean_and_error(queries)
    size = _typical_size(queries)
    centre, error = _mean_and_error([*queries, _Query(size, size), _Query(-size, size)])
    margin = _critical_value(len(queries)) * error
    return {"difference": difference, "low": max(-1.0, centre - margin), "high": min(1.0, centre + margin)}


def gain(ours: Sequence[Guess | None], theirs: Sequence[Guess | None]) -> dict[str, Any] | None:
    """Return a paired difference with its `finding`. An unclear one also says how many scored pairs would settle it."""
    gap = paired_difference(ours, theirs)
    if not gap:
        return None
    if gap["low"] > 0:
        return gap | {"finding": "gain"}
    if gap["high"] < 0:
        return gap | {"finding": "loss"}
    if max(gap["high"], -gap["low"]) <= NEGLIGIBLE:
        return gap | {"finding": "none"}
    margin = (gap["high"] - gap["low"]) / 2
    sought = max(abs(gap["difference"]), min(margin, _WORTH_FINDING))
    needed = len(ours) * (_POWER * margin / sought) ** 2
    return gap | {"finding": "unclear", "pairs_needed": int(float(f"{needed:.2g}"))}


def _by_query(values: Iterable[tuple[str, int]]) -> list[_Query]:
    grouped = defaultdict(list)
    for query, value in values:
        grouped[query].append(value)
    return [_Query(sum(group), len(group)) for group in grouped.values()]


def _typical_size(queries: Sequence[_Query]) -> float:
    """Return the size of the average pair's query. It is capped, or one huge query would hide every difference."""
    pairs = sum(query.pairs for query in queries)
    return min(sum(query.pairs**2 for query in queries) / pairs, _MOST_TIMES_MEAN_SIZE * pairs / len(queries))


def _mean_and_error(queries: Sequence[_Query]) -> tuple[float, float]:
    """Return the mean over pairs, and its cluster-robust standard error."""
    pairs = sum(query.pairs for query in queries)
    mean = sum(query.total for query in queries) / pairs
    squares = sum((query.total - mean * query.pairs) ** 2 for query in queries)
    return mean, math.sqrt(squares * len(queries) / max(1, len(queries) - 1)) / pairs


def _critical_value(queries: int) -> float:
    return float(stdtrit(max(1, queries - 1), 0.975))
