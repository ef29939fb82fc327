"""Small logistic models that turn the LLM's answer and the evidence into an honest probability.

They are a pure function of the outcomes given, in order, so replicas at one offset agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betaincinv, expit, logit

from streamer.records.decisions import Answer, Evidence
from streamer.records.pairs import sign
from streamer.settings import Settings

_FEWEST_OF_A_LABEL = 10
_SKIP_FITTING_ROWS = 1_000  # ample for seven weights; the rest narrow the bound
_SKIP_MARGINS = 20
_SKIP_CONFIDENCE = 0.95


class Outcome(NamedTuple):
    """A decision beside the expert's label. Its evidence was gathered without that label."""

    relevant: bool
    evidence: Evidence
    prompt_key: str | None  # the LLM and prompt that answered, if one was asked
    answer: Evidence


def answer_inputs(answer: Answer) -> Evidence:
    # Chat models are often certain to twenty digits, which means no more than certain to four.
    odds = 0 if answer.probability is None else logit(min(max(answer.probability, 1e-4), 1 - 1e-4))
    return {"llm_label": sign(answer.label), "llm_log_odds": round(float(odds), 4)}


@dataclass(frozen=True)
class Logistic:
    weights: dict[str, float]
    bias: float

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
        return cls(dict(zip(names, weights.tolist(), strict=True)), bias)

    def __call__(self, inputs: Evidence) -> float:
        return float(expit(self.bias + sum(w * inputs.get(name, 0.0) for name, w in self.weights.items())))


@dataclass(frozen=True)
class SkipRule:
    """Where the evidence alone errs at no more than a stated rate, with 95% confidence."""

    model: Logistic
    margin: float  # the least distance from 0.5

    @classmethod
    def certify(cls, outcomes: Sequence[Outcome], error_rate: float) -> Self | None:
        """The model is fitted to the older rows, and its margin tested on the others, which it has never seen."""
        split = min(_SKIP_FITTING_ROWS, len(outcomes) // 3)
        older, newer = outcomes[:split], outcomes[split:]
        if not (model := Logistic.fit([o.evidence for o in older], [o.relevant for o in older], 0)):
            return None
        probabilities = np.array([model(outcome.evidence) for outcome in newer])
        margins, wrong = np.abs(probabilities - 0.5), (probabilities >= 0.5) != [o.relevant for o in newer]
        # Clopper and Pearson's exact limit, with the allowed chance of a mistake divided among the margins tried.
        confidence = 1 - (1 - _SKIP_CONFIDENCE) / _SKIP_MARGINS
        for margin in np.quantile(margins, np.arange(_SKIP_MARGINS) / _SKIP_MARGINS, method="lower"):
            errors = wrong[margins >= margin]
            if betaincinv(errors.sum() + 1, (~errors).sum(), confidence) <= error_rate:
                return cls(model, float(margin))
        return None


@dataclass(frozen=True)
class Calibrator:
    without_llm: Logistic | None = None
    with_llm: Logistic | None = None
    skip_rule: SkipRule | None = None

    @classmethod
    def fit(cls, outcomes: Sequence[Outcome], sampled: Sequence[Outcome], prompt_key: str, settings: Settings) -> Self:
        """`sampled` are those of the outcomes that are a fair sample of traffic."""
        fewest = settings.calibration.min_labels
        truths = [outcome.relevant for outcome in outcomes]
        without_llm = Logistic.fit([outcome.evidence for outcome in outcomes], truths, fewest)
        # Another model or prompt has another bias, so its answers say nothing about this one's.
        ours = [o for o in outcomes if o.prompt_key == prompt_key and settings.calibration.enabled]
        with_llm = Logistic.fit([o.evidence | o.answer for o in ours], [o.relevant for o in ours], fewest)
        if without_llm and settings.skip.error_rate:
            return cls(without_llm, with_llm, SkipRule.certify(sampled, settings.skip.error_rate))
        return cls(without_llm, with_llm)

    def before_asking(self, evidence: Evidence) -> float:
        return self.without_llm(evidence) if self.without_llm else 0.5

    def instead_of_asking(self, evidence: Evidence) -> float | None:
        """None where the evidence is not enough."""
        if not self.skip_rule:
            return None
        probability = self.skip_rule.model(evidence)
        return probability if abs(probability - 0.5) >= self.skip_rule.margin else None

    def final(self, answer: Answer, evidence: Evidence) -> float | None:
        """None until there are enough labels: then the LLM's own answer stands."""
        return self.with_llm(evidence | answer_inputs(answer)) if self.with_llm else None
