"""How recent decisions compare with the experts' labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from streamer.events import ReviewReason

OTHER_LOCALES = "other"
_MOST_LOCALES = 20
_LOCALE = re.compile(r"[\w .@(),/-]{1,40}")  # it becomes a metric's label, so other text counts as `other`
_FEWEST_AUDITED = 50
_BINS = 10


class Verdict(NamedTuple):
    relevant: bool  # says the expert
    probability: float
    final_right: bool
    llm_right: bool | None
    locale: str | None
    review: ReviewReason | None


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


@dataclass(frozen=True)
class Quality:
    sample: str  # `audit` or `all`
    labels: int
    final_accuracy: float | None
    llm_accuracy: float | None
    calibration_error: float | None
    by_locale: dict[str, float | None]

    @classmethod
    def of(cls, verdicts: Sequence[Verdict]) -> Self:
        """From the audit sample once there is one, and never from labels asked for as uncertain."""
        audited = [verdict for verdict in verdicts if verdict.review == "audit"]
        enough = len(audited) >= _FEWEST_AUDITED
        sample = audited if enough else [verdict for verdict in verdicts if verdict.review != "uncertain"]
        named = Counter(v.locale for v in sample if v.locale and _LOCALE.fullmatch(v.locale))
        common = {locale for locale, _ in named.most_common(_MOST_LOCALES)}
        locales: dict[str, list[bool]] = defaultdict(list, {OTHER_LOCALES: []})
        gaps = [0.0] * _BINS
        for verdict in sample:
            locales[verdict.locale if verdict.locale in common else OTHER_LOCALES].append(verdict.final_right)
            gaps[min(int(verdict.probability * _BINS), _BINS - 1)] += verdict.probability - verdict.relevant
        return cls(
            sample="audit" if enough else "all",
            labels=len(sample),
            final_accuracy=_mean([verdict.final_right for verdict in sample]),
            llm_accuracy=_mean([verdict.llm_right for verdict in sample if verdict.llm_right is not None]),
            calibration_error=sum(map(abs, gaps)) / len(sample) if sample else None,
            by_locale={locale: _mean(rights) for locale, rights in locales.items()},
        )
