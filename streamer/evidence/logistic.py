"""Ridge logistic regression on a few named inputs, with the penalty chosen by leave-one-out error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from streamer.embedding.vectors import Floats
from streamer.records.decisions import Evidence

_FEWEST_OF_A_LABEL = 10
_PENALTIES = (300, 100, 30, 10, 3, 1)  # on standardised inputs
_ANCHOR_PENALTY = 1.0


@dataclass(frozen=True)
class Logistic:
    weights: dict[str, float]
    bias: float

    @classmethod
    def fit(cls, inputs: Sequence[Evidence], relevant: Sequence[bool], min_rows: int, anchor: str = "") -> Self | None:
        """With an `anchor`, which names a log-odds among the inputs, the model is shrunk towards that one's labels.

        The anchor's scale is all but free, since it changes no label. Every other weight is penalised, the bias too.
        """
        if len(inputs) < min_rows or min(sum(relevant), len(relevant) - sum(relevant)) < _FEWEST_OF_A_LABEL:
            return None
        names = sorted(inputs[-1])
        matrix = np.array([[row.get(name, 0.0) for name in names] for row in inputs])
        is_anchor = np.array(names) == anchor
        centre = np.where(is_anchor, 0, matrix.mean(axis=0))
        spread = np.where(is_anchor, 1, matrix.std(axis=0) + 1e-3)
        design = np.column_stack([(matrix - centre) / spread, np.ones(len(matrix))])
        free, truths = np.append(is_anchor, not anchor), np.array(relevant, dtype=float)
        fits = [fit_ridge(design, truths, np.where(free, _ANCHOR_PENALTY, penalty)) for penalty in _PENALTIES]
        best = min((losses for _, losses in fits), key=np.sum)
        # With an anchor to fall back on, take the heaviest penalty that is within a standard error of the best.
        slack = len(best) ** -0.5 if anchor else 0
        standardised = next(w for w, losses in fits if np.mean(losses - best) <= slack * np.std(losses - best))
        weights = standardised[:-1] / spread
        return cls(dict(zip(names, weights.tolist(), strict=True)), float(standardised[-1] - weights @ centre))

    def __call__(self, inputs: Evidence) -> float:
        return float(expit(self.bias + sum(w * inputs.get(name, 0.0) for name, w in self.weights.items())))


def fit_ridge(design: Floats, truths: Floats, penalties: Floats) -> tuple[Floats, Floats]:
    """The weights, by Newton's method; and each row's log loss had it been left out, by one more step of it."""
    weights = np.zeros(design.shape[1])
    for _ in range(50):
        scores = design @ weights
        errors, curvature = expit(scores) - truths, expit(scores) * expit(-scores)
        inverse = np.linalg.inv((design.T * curvature) @ design + np.diag(penalties))
        step = inverse @ (design.T @ errors + penalties * weights)
        if np.abs(step).max() < 1e-7:
            break
        weights -= step
    leverage = np.vecdot(design @ inverse, design)
    left_out = scores + errors * leverage / (1 - curvature * leverage)
    return weights, np.logaddexp(0, (1 - 2 * truths) * left_out)
