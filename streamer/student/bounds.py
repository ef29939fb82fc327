"""Exact bounds on a rate of disagreement, and the most that a student may answer within one."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from streamer.embedding.vectors import Floats


def upper_limit(errors: float, trials: float, confidence: float) -> float:
    """Clopper and Pearson's. Counts may be fractions, where a sample is worth fewer trials than it has rows."""
    return float(betaincinv(errors + 1, trials - errors, confidence)) if errors < trials else 1.0


class Cut(NamedTuple):
    """Pairs with less doubt than the `limit` skip the LLM."""

    limit: float
    disagreement: float  # a share of all the rows, skipped or not
    bound: float


def widest_cut(
    doubts: Floats,
    wrong: NDArray[np.bool_],
    promise: float,
    confidence: float,
    clusters: NDArray[np.intp] | None = None,
) -> Cut | None:
    """None where the rows are too few to show anything.

    Disagreement only grows with the limit. So limits are tested from the lowest up, as far as the first that fails, and
    that search costs no confidence. Rows of one cluster err together, and count for less (Korn and Graubard).
    """
    limits = np.append(np.sort(doubts[wrong]), 1.0)  # below the nth of these, at most n rows are wrong

    def widest(design_effect: float) -> Cut | None:
        cut, rows = None, len(doubts)
        for errors, limit in enumerate(limits.tolist()):
            if (bound := upper_limit(errors / design_effect, rows / design_effect, confidence)) > promise:
                break
            cut = Cut(limit, errors / rows, bound)
        return cut

    if not (cut := widest(1)) or clusters is None:
        return cut
    losses = wrong & (doubts <= cut.limit)
    deviations = losses - losses.mean()
    return widest(max(1.0, np.square(np.bincount(clusters, deviations)).sum() / max(1e-9, deviations @ deviations)))
