"""The live comparison of the bandit with KNN, and the fallback that it decides.

The comparison runs in numbered rounds. In an even round the bandit serves, and KNN gets the control share. In an odd
one KNN serves, and the bandit gets a small share. Each decision is stamped with its round, so:
- the counts are sums over the log, and every replica reaches the same round;
- shares are constant within a round, so a drift in traffic touches both arms alike;
- rounds end, so a long good record cannot hide a new fault, nor a bad one a recovery.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import scipy  # it loads `optimize`, which is slow to import, at first use
from scipy.special import betaln, xlogy

from streamer.learning.reward import skip_reason
from streamer.learning.updates import Update

_ERROR = 0.05
_SERVING_LABELS = 50_000
_FALLBACK_LABELS = 5_000
_TOLERANCE = 0.01  # the bandit returns once it is shown to be no further behind
_ONE_SIDED_95 = 1.645
_PREFIX = "round "


class Arm(NamedTuple):
    right: int = 0
    labels: int = 0

    @property
    def accuracy(self) -> float:
        return self.right / self.labels if self.labels else math.nan

    @property
    def variance(self) -> float:
        """Of the accuracy, with one label of each kind added so that it is never 0 (Agresti and Caffo)."""
        rate = (self.right + 1) / (self.labels + 2)
        return rate * (1 - rate) / (self.labels + 2)

    def bounds(self, error: float) -> tuple[float, float]:
        """Robbins's confidence sequence: it holds at every count at once, so it may be looked at any time."""
        if not self.labels:
            return 0, 1
        right, wrong = self.right, self.labels - self.right

        def plausibility(rate: float) -> float:
            likelihood = xlogy(right, rate) + xlogy(wrong, 1 - rate) - betaln(right + 1, wrong + 1)
            return math.exp(likelihood) - error

        low = scipy.optimize.brentq(plausibility, 0, self.accuracy) if right else 0
        return low, scipy.optimize.brentq(plausibility, self.accuracy, 1) if wrong else 1


def tallies(update: Update) -> list[str]:
    """Return the name of the count that this record adds one to, if there is one.

    Labels that were requested because the answer was uncertain are left out, since the arm helped to choose them.
    """
    trial, truth = update.trial, update.judgment.label
    if not (trial and trial.llm and truth) or trial.policy.round is None or trial.review == "uncertain":
        return []
    if skip_reason(update) in ("pair_changed", "scale_changed", "not_decided_by_llm"):
        return []
    return [f"{trial.reference}\t{_PREFIX}{trial.policy.round} {trial.policy.name} {trial.llm.label == truth}"]


def counts_under(reference: str, counts: Mapping[str, int]) -> dict[str, int]:
    """Return one reference's counts. Another LLM or prompt has rounds of its own, so it inherits no fallback."""
    prefix = f"{reference}\t"
    return {name.removeprefix(prefix): count for name, count in counts.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Comparison:
    """Of the LLM's own accuracy, in the latest round that has labels."""

    round: int  # the one that new decisions belong to
    bandit: Arm
    knn: Arm
    low: float  # the bounds of the bandit's lead
    high: float

    @property
    def fallback(self) -> bool:
        return self.round % 2 == 1

    @property
    def lead(self) -> float:
        return self.bandit.accuracy - self.knn.accuracy

    @classmethod
    def of(cls, counts: Mapping[str, int]) -> Self:
        latest = max((int(key.split()[1]) for key, n in counts.items() if n and key.startswith(_PREFIX)), default=0)

        def arm(name: str) -> Arm:
            right, wrong = (counts.get(f"{_PREFIX}{latest} {name} {matched}", 0) for matched in (True, False))
            return Arm(right, right + wrong)

        bandit, knn = arm("bandit"), arm("knn")
        (bandit_low, bandit_high), (knn_low, knn_high) = bandit.bounds(_ERROR / 2), knn.bounds(_ERROR / 2)
        full = bandit.labels + knn.labels >= (_FALLBACK_LABELS if latest % 2 else _SERVING_LABELS)
        if latest % 2:
            # A round ends once, so that one look may use a narrower interval than those that hold at all times.
            low_at_end = bandit.accuracy - knn.accuracy - _ONE_SIDED_95 * math.sqrt(bandit.variance + knn.variance)
            switch = (low_at_end if full else bandit_low - knn_high) > -_TOLERANCE
        else:
            switch = bandit_high < knn_low
        return cls(latest + (1 if switch else 2 * full), bandit, knn, bandit_low - knn_high, bandit_high - knn_low)
