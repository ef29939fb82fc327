"""Small logistic models that turn the LLM's answer and the evidence into an honest probability.

They are a pure function of the outcomes given, in order, so replicas at one offset agree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logit

from streamer.events import Answer, Evidence, sign
from streamer.settings import Settings
from streamer.vectors import Floats

_FEWEST_OF_A_LABEL = 10
_ONE_SIDED_95 = 1.645


class Outcome(NamedTuple):
    """A decision beside the expert's label. Its evidence was gathered without that label."""

    relevant: bool
    evidence: Evidence
    voice: str | None  # the LLM and prompt that answered, if one was asked
    answer: Evidence


def voice(model: str, prompt_version: str) -> str:
    return f"{model} {prompt_version}"


def answer_inputs(answer: Answer) -> Evidence:
    # Chat models are often certain to twenty digits, which means no more than certain to four.
    odds = 0 if answer.probability is None else logit(min(max(answer.probability, 1e-4), 1 - 1e-4))
    return {"llm_label": sign(answer.label), "llm_log_odds": round(float(odds), 4)}


@dataclass(frozen=True)
class Logistic:
    weights: dict[str, float]
    bias: float
    fitted: Floats  # its probabilities for the rows that it was fitted to

    @classmethod
    def fit(cls, inputs: Sequence[Evidence], relevant: Sequence[bool], min_rows: int) -> Self | None:
        if len(inputs) < min_rows or min(sum(relevant), len(relevant) - sum(relevant)) < _FEWEST_OF_A_LABEL:
            return None
        from sklearn.linear_model import LogisticRegression  # takes a second, which short commands need not pay

        names = sorted(inputs[-1])
        matrix = np.array([[row.get(name, 0.0) for name in names] for row in inputs])
        centre, spread = matrix.mean(axis=0), matrix.std(axis=0) + 1e-3
        model = LogisticRegression(C=0.3, solver="newton-cholesky").fit((matrix - centre) / spread, relevant)
        weights = model.coef_[0] / spread
        bias = float(model.intercept_[0] - weights @ centre)
        return cls(dict(zip(names, weights.tolist(), strict=True)), bias, expit(matrix @ weights + bias))

    def __call__(self, inputs: Evidence) -> float:
        return float(expit(self.bias + sum(w * inputs.get(name, 0.0) for name, w in self.weights.items())))


@dataclass(frozen=True)
class Calibrator:
    without_llm: Logistic | None = None
    with_llm: Logistic | None = None
    skip_margin: float = math.inf

    @classmethod
    def fit(cls, outcomes: Sequence[Outcome], current_voice: str, settings: Settings) -> Self:
        fewest = settings.calibration.min_labels
        truths = [outcome.relevant for outcome in outcomes]
        without_llm = Logistic.fit([outcome.evidence for outcome in outcomes], truths, fewest)
        # Another model or prompt has another bias, so its answers say nothing about this one's.
        ours = [o for o in outcomes if o.voice == current_voice and settings.calibration.enabled]
        with_llm = Logistic.fit([o.evidence | o.answer for o in ours], [o.relevant for o in ours], fewest)
        if without_llm and settings.skip.error_rate:
            return cls(without_llm, with_llm, _safe_margin(without_llm.fitted, truths, settings.skip.error_rate))
        return cls(without_llm, with_llm)

    def before_asking(self, evidence: Evidence) -> float:
        return self.without_llm(evidence) if self.without_llm else 0.5

    def is_enough(self, probability: float) -> bool:
        return abs(probability - 0.5) >= self.skip_margin

    def final(self, answer: Answer, evidence: Evidence) -> float | None:
        """None until there are enough labels: then the LLM's own answer stands."""
        return self.with_llm(evidence | answer_inputs(answer)) if self.with_llm else None


def _safe_margin(probabilities: Floats, truths: Sequence[bool], error_rate: float) -> float:
    """The least distance from 0.5 beyond which the error rate is within bounds, by Wilson's upper limit."""
    margins = np.abs(probabilities - 0.5)
    surest_first = np.argsort(-margins, kind="stable")
    count = np.arange(1, len(margins) + 1)
    rate = np.cumsum(((probabilities >= 0.5) != np.array(truths))[surest_first]) / count
    z2 = _ONE_SIDED_95**2
    upper = (rate + z2 / (2 * count) + np.sqrt(z2 * (rate * (1 - rate) + z2 / (4 * count)) / count)) / (1 + z2 / count)
    within = np.flatnonzero(upper <= error_rate)
    return float(margins[surest_first[within[-1]]]) if len(within) else math.inf
