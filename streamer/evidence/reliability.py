"""How honest a set of probabilities is."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

_BINS = 10


class Bin(NamedTuple):
    pairs: int
    stated: float  # the mean probability of `relevant`
    observed: float  # the share that was relevant


def reliability(rated: Iterable[tuple[float, bool]]) -> list[Bin]:
    """In equal bins of the probability. Each comes with whether its pair was relevant."""
    bins = defaultdict(list)
    for probability, relevant in rated:
        bins[min(int(probability * _BINS), _BINS - 1)].append((probability, relevant))
    return [Bin(len(rows), *map(fmean, zip(*rows, strict=True))) for _, rows in sorted(bins.items())]


def calibration_error(rated: Iterable[tuple[float, bool]]) -> float | None:
    bins = reliability(rated)
    return fmean([abs(one.stated - one.observed) for one in bins], [one.pairs for one in bins]) if bins else None
