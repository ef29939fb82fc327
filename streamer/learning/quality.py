"""How recent decisions compare with the experts' labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

from streamer.evidence.reliability import calibration_error
from streamer.records.decisions import ReviewReason

OTHER_LOCALES = "other"
_MOST_LOCALES = 20
_LOCALE = re.compile(r"[\w .@(),/-]{1,40}")  # it becomes a metric's label, so other text counts as `other`
_FEWEST_AUDITED = 50


class ScoredDecision(NamedTuple):
    relevant: bool  # by the expert's label
    probability: float
    final_right: bool
    llm_right: bool | None
    locale: str | None
    review: ReviewReason | None
    ask_chance: float = 1.0  # below 1 where a student was sure of the pair
    grade: str | None = None
    served_grade: str | None = None


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _llm_accuracy(sample: Sequence[ScoredDecision]) -> float | None:
    """A student leaves the LLM the hard pairs, so each check counts for all the pairs that it stands for."""
    asked = [(scored.llm_right, 1 / scored.ask_chance) for scored in sample if scored.llm_right is not None]
    return fmean(*zip(*asked, strict=True)) if asked else None


@dataclass(frozen=True)
class Quality:
    sample: str  # `audit` or `all`
    labels: int
    final_accuracy: float | None
    llm_accuracy: float | None
    calibration_error: float | None
    by_locale: dict[str, float | None]
    grade_accuracy: float | None

    @classmethod
    def of(cls, decisions: Sequence[ScoredDecision]) -> Self:
        """From the audit sample once there is one, and never from labels asked for as uncertain."""
        audited = [scored for scored in decisions if scored.review == "audit"]
        enough = len(audited) >= _FEWEST_AUDITED
        sample = audited if enough else [scored for scored in decisions if scored.review != "uncertain"]
        named = Counter(v.locale for v in sample if v.locale and _LOCALE.fullmatch(v.locale))
        common = {locale for locale, _ in named.most_common(_MOST_LOCALES)}
        locales: dict[str, list[bool]] = defaultdict(list, {OTHER_LOCALES: []})
        for scored in sample:
            locales[scored.locale if scored.locale in common else OTHER_LOCALES].append(scored.final_right)
        return cls(
            sample="audit" if enough else "all",
            labels=len(sample),
            final_accuracy=_mean([scored.final_right for scored in sample]),
            llm_accuracy=_llm_accuracy(sample),
            calibration_error=calibration_error((scored.probability, scored.relevant) for scored in sample),
            by_locale={locale: _mean(rights) for locale, rights in locales.items()},
            grade_accuracy=_mean([one.grade == one.served_grade for one in sample if one.grade and one.served_grade]),
        )
