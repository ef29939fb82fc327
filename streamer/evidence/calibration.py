"""Small logistic models that turn the LLM's answer and the evidence into an honest probability.

They are a pure function of the outcomes given, in order, so replicas at one offset agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betaincinv, logit

from streamer.evidence.grading import Grader, about_the_side, grade_inputs
from streamer.evidence.logistic import Logistic
from streamer.records.decisions import Answer, Evidence
from streamer.records.pairs import Label, centred, likelier, sign
from streamer.settings import Settings

_SUREST_LOG_ODDS = 4.6  # 99%. Chat models are often certain to twenty digits, which means no more
_BARE_LOG_ODDS = 1.5
_SKIP_FITTING_ROWS = 1_000  # ample for seven weights; the rest narrow the bound
_SKIP_MARGINS = 20
_SKIP_CONFIDENCE = 0.95


class Outcome(NamedTuple):
    """A decision beside the expert's label. Its evidence was gathered without that label."""

    relevant: bool
    evidence: Evidence
    reference: str | None  # under which the LLM answered, if it did
    answer: Evidence
    ask_chance: float = 1.0  # below 1 where a student was sure of the pair
    grade: str | None = None  # the expert's
    served_grade: str | None = None


def answer_inputs(answer: Answer) -> Evidence:
    """Log-odds of 0 stand for no probability, so an even chance is tipped towards its label."""
    side, odds = sign(answer.label), 0.0
    if answer.probability is not None:
        odds = round(float(logit(min(max(answer.probability, 1e-4), 1 - 1e-4))), 4) or side * 1e-4
    return {"llm_label": side, "llm_log_odds": odds} | grade_inputs(answer)


def _with_answer(evidence: Evidence, answer: Evidence) -> Evidence:
    """A label that came with no probability counts as a fairly sure one."""
    odds = min(max(answer["llm_log_odds"], -_SUREST_LOG_ODDS), _SUREST_LOG_ODDS)
    return {**about_the_side(evidence), "llm": odds or answer["llm_label"] * _BARE_LOG_ODDS}


@dataclass(frozen=True)
class SkipRule:
    """Where the evidence alone errs at no more than a stated rate, with 95% confidence."""

    model: Logistic
    margin: float  # the least distance from 0.5, once the threshold is centred on it
    threshold: float

    @classmethod
    def certify(cls, outcomes: Sequence[Outcome], error_rate: float, threshold: float = 0.5) -> Self | None:
        """The model is fitted to the older rows, and its margin tested on the others, which it has never seen."""
        split = min(_SKIP_FITTING_ROWS, len(outcomes) // 3)
        older, newer = outcomes[:split], outcomes[split:]
        if not (model := Logistic.fit([about_the_side(o.evidence) for o in older], [o.relevant for o in older], 0)):
            return None
        probabilities = np.array([centred(model(outcome.evidence), threshold) for outcome in newer])
        margins, wrong = np.abs(probabilities - 0.5), (probabilities >= 0.5) != [o.relevant for o in newer]
        # Clopper and Pearson's exact limit, with the allowed chance of a mistake divided among the margins tried.
        confidence = 1 - (1 - _SKIP_CONFIDENCE) / _SKIP_MARGINS
        for margin in np.quantile(margins, np.arange(_SKIP_MARGINS) / _SKIP_MARGINS, method="lower"):
            errors = wrong[margins >= margin]
            if betaincinv(errors.sum() + 1, (~errors).sum(), confidence) <= error_rate:
                return cls(model, float(margin), threshold)
        return None


@dataclass(frozen=True)
class Calibrator:
    without_llm: Logistic | None = None
    with_llm: Logistic | None = None
    skip_rule: SkipRule | None = None
    grader: Grader | None = None  # only with a scale

    @classmethod
    def fit(
        cls, outcomes: Sequence[Outcome], answered: Sequence[Outcome], sampled: Sequence[Outcome], settings: Settings
    ) -> Self:
        """`answered` are only the present LLM and prompt's, and `sampled` a fair sample of real traffic."""
        fewest, threshold = settings.calibration.min_labels, settings.calibration.threshold
        without_llm = Logistic.fit(
            [about_the_side(o.evidence) for o in outcomes], [o.relevant for o in outcomes], fewest
        )
        with_llm = skip_rule = None
        if settings.calibration.enabled:
            inputs = [_with_answer(outcome.evidence, outcome.answer) for outcome in answered]
            with_llm = Logistic.fit(inputs, [o.relevant for o in answered], fewest, anchor="llm")
        if settings.skip.error_rate and len(sampled) >= fewest:
            skip_rule = SkipRule.certify(sampled, settings.skip.error_rate, threshold)
        graded = [(o.evidence | o.answer, o.grade) for o in answered if o.grade and settings.calibration.enabled]
        grader = Grader.fit(settings.scale, graded, fewest) if settings.scale else None
        return cls(without_llm, with_llm, skip_rule, grader)

    def before_asking(self, evidence: Evidence) -> float:
        return self.without_llm(evidence) if self.without_llm else 0.5

    def instead_of_asking(self, evidence: Evidence) -> float | None:
        """None where the evidence is not enough."""
        if not (rule := self.skip_rule):
            return None
        probability = rule.model(evidence)
        return probability if abs(centred(probability, rule.threshold) - 0.5) >= rule.margin else None

    def final(self, answer: Answer, evidence: Evidence) -> float | None:
        """None until there are enough labels: then the LLM's own answer stands."""
        return self.with_llm(_with_answer(evidence, answer_inputs(answer))) if self.with_llm else None

    def verdict(self, answer: Answer, evidence: Evidence, threshold: float) -> tuple[Label, float]:
        """The final label and probability that this answer gives."""
        if (calibrated := self.final(answer, evidence)) is not None:
            return likelier(calibrated, threshold), calibrated
        stated = float(answer.label == "relevant") if answer.probability is None else answer.probability
        # An LLM that samples can name the less likely label. At the usual threshold, that is kept. But the
        # likeliest grade may be on the less likely side, with no sampling.
        return answer.label if threshold == 0.5 and not answer.grade else likelier(stated, threshold), stated
