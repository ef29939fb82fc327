"""Which grade a pair has, once its label has settled the side.

A conditional logit over each side's grades. It starts from the LLM's own probabilities, and is shrunk towards them, so
that a rare grade does not vanish for want of labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # it loads `optimize`, which is slow to import, at first use
from scipy.special import log_softmax

from streamer.embedding.vectors import Floats
from streamer.records.decisions import Answer, Evidence, Grades
from streamer.records.pairs import LABELS, Label
from streamer.records.scale import Scale

PREFIX = "grade:"  # of the evidence that is about one grade
QUERY_LABELS = "query_labels"  # the evidence that counts the neighbours which have the pair's very query
GRADE_VOTES = ("query", "close")
_LEAST_CHANCE = 0.02  # chat models are often certain to twenty digits, which means no more
_PENALTY = 1.0
_BIAS_PENALTY = 30.0
_UNFITTED = (1.0, 0.0, 0.0)  # the LLM's log-probability, and then the votes
_WITHOUT_LLM = 2.0


def about_the_side(evidence: Evidence) -> Evidence:
    """Return the evidence that says whether a pair is relevant, which is what the regressions read."""
    return {name: value for name, value in evidence.items() if name != QUERY_LABELS and not name.startswith(PREFIX)}


def grade_inputs(answer: Answer) -> Evidence:
    chances = answer.grade_probabilities or ({answer.grade: 1.0} if answer.grade else {})
    return {f"{PREFIX}llm:{grade}": round(chance, 4) for grade, chance in chances.items()}


def _design(scale: Scale, inputs: Evidence) -> Floats:
    """A row for each grade."""
    rows = [[inputs.get(f"{PREFIX}{name}:{grade}", 0.0) for name in ("llm", *GRADE_VOTES)] for grade in scale.grades]
    design = np.column_stack([rows, np.eye(len(rows))])
    design[:, 0] = np.log(design[:, 0] + _LEAST_CHANCE)
    return design


@dataclass(frozen=True)
class Grader:
    scale: Scale
    weights: tuple[float, ...] | None = None

    @classmethod
    def fit(cls, scale: Scale, graded: Sequence[tuple[Evidence, str]], min_rows: int) -> Self:
        """Each row has the evidence with the LLM's `grade_inputs`, and the expert's grade."""
        if len(graded) < min_rows:
            return cls(scale)
        designs = np.array([_design(scale, inputs) for inputs, _ in graded])
        truths = np.array([[other == grade for other in scale.grades] for _, grade in graded])
        rivals = np.array([[scale.side(other) == scale.side(grade) for other in scale.grades] for _, grade in graded])
        prior = np.append(_UNFITTED, np.zeros(len(scale.grades)))
        penalties = np.repeat([_PENALTY, _BIAS_PENALTY], [len(_UNFITTED), len(scale.grades)])

        def loss(weights: Floats) -> tuple[float, Floats]:
            logs, change = log_softmax(np.where(rivals, designs @ weights, -np.inf), axis=1), weights - prior
            gradient = np.einsum("rg,rgw->w", np.exp(logs) - truths, designs) + penalties * change
            return float(-logs[truths].sum() + penalties @ change**2 / 2), gradient

        return cls(scale, tuple(scipy.optimize.minimize(loss, prior, jac=True, method="L-BFGS-B").x.tolist()))

    def odds(self, evidence: Evidence, answer: Answer | None) -> Grades:
        """Their ratios count, and only within a side."""
        design = _design(self.scale, evidence | grade_inputs(answer) if answer else evidence)
        if not answer:
            values = np.exp(_WITHOUT_LLM * design[:, 1 : len(_UNFITTED)].sum(axis=1))
        elif self.weights:
            values = np.exp(design @ self.weights)
        else:
            values = np.array(
                [(answer.grade_probabilities or {answer.grade or "": 1}).get(g, 0) for g in self.scale.grades]
            )
        return dict(zip(self.scale.grades, values.tolist(), strict=True))

    def grade(self, label: Label, probability: float, odds: Grades) -> tuple[str, Grades]:
        """The likeliest on the label's side; and each one's probability, which add up to that of their side."""
        chances: Grades = {}
        for side, chance in zip(LABELS, (probability, 1 - probability), strict=True):
            own = {grade: odds.get(grade, 0) + 1e-12 for grade in self.scale.on(side)}
            chances |= {grade: chance * value / sum(own.values()) for grade, value in own.items()}
        likeliest = max(self.scale.on(label), key=lambda grade: odds.get(grade, 0))
        return likeliest, {grade: round(chances[grade], 6) for grade in self.scale.grades}
