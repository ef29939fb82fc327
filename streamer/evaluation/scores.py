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
