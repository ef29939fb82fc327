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
# A locale becomes a metric's label, so one that does not match this is counted under `other`.
_LOCALE = re.compile(r"[\w .@(),/-]{1,40}")
_FEWEST_AUDITED = 50


class ScoredDecision(NamedTuple):
    """A decision, marked right or wrong by the expert's label."""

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
    """Assuming that each pair went to the LLM with its `ask_chance`, estimate the LLM's accuracy over all pairs.

    A student answers most easy pairs itself, so a plain mean would understate it. Each answer is therefore weighted by
    the inverse of that chance.
    """
    asked = [(scored.llm_right, 1 / scored.ask_chance) for scored in sample if scored.llm_right is not None]
    return fmean(*zip(*asked, strict=True)) if asked else None


@dataclass(frozen=True)
class Quality:
    """The accuracy figures of recent labelled decisions."""

    sample: str  # `audit` or `all`
    labels: int
    final_accuracy: float | None
    llm_accuracy: float | None
    calibration_error: float | None
    by_locale: dict[str, float | None]
    grade_accuracy: float | None

    @classmethod
    def of(cls, decisions: Sequence[ScoredDecision]) -> Self:
        """Work out the figures, assuming that the sample is representative of traffic.

        Audits are drawn uniformly, so they are the sample once there are enough of them. Until then it is every
        decision except those that were reviewed as uncertain, which are harder than most.
        """
        audited = [scored for scored in decisions if scored.review == "audit"]
        has_enough_audits = len(audited) >= _FEWEST_AUDITED
        sample = audited if has_enough_audits else [scored for scored in decisions if scored.review != "uncertain"]
        locale_counts = Counter(one.locale for one in sample if one.locale and _LOCALE.fullmatch(one.locale))
        common = {locale for locale, _ in locale_counts.most_common(_MOST_LOCALES)}
        locales: dict[str, list[bool]] = defaultdict(list, {OTHER_LOCALES: []})
        for scored in sample:
            locales[scored.locale if scored.locale in common else OTHER_LOCALES].append(scored.final_right)
        return cls(
            sample="audit" if has_enough_audits else "all",
            labels=len(sample),
            final_accuracy=_mean([scored.final_right for scored in sample]),
            llm_accuracy=_llm_accuracy(sample),
            calibration_error=calibration_error((scored.probability, scored.relevant) for scored in sample),
            by_locale={locale: _mean(rights) for locale, rights in locales.items()},
            grade_accuracy=_mean([one.grade == one.served_grade for one in sample if one.grade and one.served_grade]),
        )
