"""How good a set of answers is. `relevant` is the positive class."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student
from sklearn import metrics

from streamer.events import Label

_BINS = 10


class Guess(NamedTuple):
    truth: Label
    label: Label | None  # None where no answer could be had, which counts as wrong
    probability: float | None
    query: str

    @property
    def right(self) -> bool:
        return self.label == self.truth


def score(guesses: Sequence[Guess]) -> dict[str, float | None]:
    """A figure that these pairs leave undefined is None."""
    truths = [guess.truth == "relevant" for guess in guesses]
    said = [truth == guess.right for truth, guess in zip(truths, guesses, strict=True)]
    scores: dict[str, float | None] = {"pairs": len(guesses)}
    (tn, fp), (fn, tp) = metrics.confusion_matrix(truths, said, labels=[False, True]) if guesses else np.zeros((2, 2))
    both = 0 < sum(truths) < len(truths)
    rated = [(t, g.probability) for t, g in zip(truths, guesses, strict=True) if g.probability is not None]
    bins = reliability(guesses)
    return scores | {
        "accuracy": _ratio(tp + tn, len(guesses)),
        "balanced_accuracy": float(metrics.balanced_accuracy_score(truths, said)) if both else None,
        "precision": _ratio(tp, tp + fp),
        "recall": _ratio(tp, tp + fn),
        "f1": _ratio(2 * tp, 2 * tp + fp + fn),
        "tpr": _ratio(tp, tp + fn),
        "tnr": _ratio(tn, tn + fp),
        "auc": float(metrics.roc_auc_score(*zip(*rated, strict=True))) if len({t for t, _ in rated}) == 2 else None,
        "kappa": float(metrics.cohen_kappa_score(truths, said)) if both else None,
        "calibration_error": _ratio(sum(b["pairs"] * abs(b["stated"] - b["observed"]) for b in bins), len(rated)),
        "completion_rate": _ratio(sum(guess.label is not None for guess in guesses), len(guesses)),
    }


def reliability(guesses: Sequence[Guess]) -> list[dict[str, float]]:
    """In equal bins of the stated probability of `relevant`: its mean, and the share that was relevant."""
    bins = defaultdict(list)
    for guess in guesses:
        if guess.probability is not None:
            bins[min(int(guess.probability * _BINS), _BINS - 1)].append((guess.probability, guess.truth == "relevant"))
    means = ((len(rows), *np.mean(rows, axis=0).tolist()) for _, rows in sorted(bins.items()))
    return [{"pairs": pairs, "stated": stated, "observed": observed} for pairs, stated, observed in means]


def paired_difference(ours: Sequence[Guess | None], theirs: Sequence[Guess | None]) -> dict[str, float] | None:
    """In accuracy, with a 95% interval. Pairs that share a query err together, so a query is the unit."""
    by_query = defaultdict(list)
    for one, other in zip(ours, theirs, strict=True):
        if one and other:
            by_query[one.query].append(one.right - other.right)
    if (queries := len(by_query)) < 2:
        return None
    pairs = sum(map(len, by_query.values()))
    mean = sum(map(sum, by_query.values())) / pairs
    spread = sum((sum(gaps) - mean * len(gaps)) ** 2 for gaps in by_query.values())
    margin = float(student.ppf(0.975, queries - 1)) * math.sqrt(spread * queries / (queries - 1)) / pairs
    return {"difference": mean, "low": mean - margin, "high": mean + margin}


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
