"""How good a set of answers is. `relevant` is the positive class."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student
from sklearn import metrics

from streamer.evidence.reliability import calibration_error
from streamer.records.pairs import Label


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
    ranked = [(truth, probability) for probability, truth in rated(guesses)]
    return scores | {
        "accuracy": _ratio(tp + tn, len(guesses)),
        "balanced_accuracy": float(metrics.balanced_accuracy_score(truths, said)) if both else None,
        "precision": _ratio(tp, tp + fp),
        "recall": _ratio(tp, tp + fn),
        "f1": _ratio(2 * tp, 2 * tp + fp + fn),
        "tpr": _ratio(tp, tp + fn),
        "tnr": _ratio(tn, tn + fp),
        "auc": float(metrics.roc_auc_score(*zip(*ranked, strict=True))) if len({t for t, _ in ranked}) == 2 else None,
        "kappa": float(metrics.cohen_kappa_score(truths, said)) if both else None,
        "calibration_error": calibration_error(rated(guesses)),
        "completion_rate": _ratio(sum(guess.label is not None for guess in guesses), len(guesses)),
    }


def rated(guesses: Sequence[Guess]) -> list[tuple[float, bool]]:
    return [(guess.probability, guess.truth == "relevant") for guess in guesses if guess.probability is not None]


def of_irrelevant(guesses: Sequence[Guess]) -> dict[str, float | None]:
    flagged = [guess for guess in guesses if guess.label == "irrelevant"]
    caught = sum(guess.right for guess in flagged)
    return {
        "precision": _ratio(caught, len(flagged)),
        "recall": _ratio(caught, sum(guess.truth == "irrelevant" for guess in guesses)),
        "flagged": _ratio(len(flagged), len(guesses)),
    }


def accuracy_interval(guesses: Sequence[Guess]) -> dict[str, float]:
    """Wilson's, at 95%, for as many independent pairs as these are worth: pairs that share a query err together."""
    by_query = defaultdict(list)
    for guess in guesses:
        by_query[guess.query].append(int(guess.right))
    accuracy, error = _clustered_mean(list(by_query.values()))
    worth = min(len(guesses), accuracy * (1 - accuracy) / error**2) if error else len(by_query)
    spread = float(student.ppf(0.975, max(1, len(by_query) - 1))) ** 2 / worth
    centre, margin = accuracy + spread / 2, math.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4)
    return {"estimate": accuracy, "low": (centre - margin) / (1 + spread), "high": (centre + margin) / (1 + spread)}


def _clustered_mean(clusters: Sequence[Sequence[int]]) -> tuple[float, float]:
    """And its standard error."""
    size = sum(map(len, clusters))
    mean = sum(map(sum, clusters)) / size
    spread = sum((sum(values) - mean * len(values)) ** 2 for values in clusters)
    return mean, math.sqrt(spread * len(clusters) / max(1, len(clusters) - 1)) / size


def paired_difference(ours: Sequence[Guess | None], theirs: Sequence[Guess | None]) -> dict[str, float] | None:
    """In accuracy, with a 95% interval. Pairs that share a query err together, so a query is the unit."""
    by_query = defaultdict(list)
    for one, other in zip(ours, theirs, strict=True):
        if one and other:
            by_query[one.query].append(one.right - other.right)
    if (queries := len(by_query)) < 2:
        return None
    mean, error = _clustered_mean(list(by_query.values()))
    margin = float(student.ppf(0.975, queries - 1)) * error
    return {"difference": mean, "low": mean - margin, "high": mean + margin}


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
