"""Chooses, for each event that reaches the student, between its label and a call."""

from collections.abc import Sequence
from typing import NamedTuple

from streamer.embedding.vectors import Floats
from streamer.records.decisions import Evidence, QueryKind, StudentStamp
from streamer.records.pairs import Pair, in_share
from streamer.student.certificate import Certificate
from streamer.student.model import Signals, Student
from streamer.student.rules import Rule, rule_inputs

_SLACK = 1.1  # or the allowance would hold steady traffic back by chance
_FULL_ALLOWANCE = 10  # skips at the limit of doubt. Below it, that limit falls in proportion
_RECENT_EVENTS = 100
_LEAST_DOUBT = 1e-3


class Opinion(NamedTuple):
    certificate: Certificate
    signals: Signals | None = None


class Serving(NamedTuple):
    """A certificate, with the student that it names if that one may answer."""

    certificate: Certificate
    student: Student | None = None

    def opinions(self, pairs: Sequence[Pair], vectors: Floats) -> list[Opinion]:
        if not (self.student and self.certificate.assessment.rules and pairs):
            return [Opinion(self.certificate)] * len(pairs)
        return [Opinion(self.certificate, signals) for signals in self.student.signals(pairs, vectors)]


class Router:
    """For one thread.

    A bound holds for traffic like the checks. Traffic with more borderline pairs would break it, and that shows in the
    student's own doubts long before checks can show it. So each event adds the certified doubt to an allowance, and
    each sure one spends its own. In such traffic doubts are understated too, so events add less in proportion. All this
    only ever makes the student answer less.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._allowances: dict[QueryKind, float] = {}
        self._hardness: dict[QueryKind, float] = {}  # recent events' mean doubt, as a multiple of the checks'

    def route(self, decision_id: str, opinion: Opinion, evidence: Evidence) -> tuple[StudentStamp, float | None]:
        """The stamp, and the final probability if the LLM need not be asked."""
        certificate, signals = opinion
        label = probability = None
        if signals and (rule := certificate.assessment.rules.get(signals.kind)):
            label, doubt, probability = rule.judge(rule_inputs(signals, evidence), self._threshold)
            if not self._affords(signals.kind, rule, doubt):
                label = probability = None
        stamp = StudentStamp(
            version=certificate.student if signals else None,
            query=signals.kind if signals else None,
            label=label,
            ask_chance=certificate.check_chance if label else 1,
            check=in_share(decision_id, "check", certificate.check_chance),
            period=certificate.period,
        )
        return stamp, None if stamp.check else probability

    def _affords(self, kind: QueryKind, rule: Rule, doubt: float) -> bool:
        hardness = self._hardness.get(kind, 1.0)
        self._hardness[kind] = hardness + (doubt / max(rule.mean_doubt, _LEAST_DOUBT) - hardness) / _RECENT_EVENTS
        full = _FULL_ALLOWANCE * rule.limit
        allowance = min(self._allowances.get(kind, full) + _SLACK * rule.doubt_per_event / max(1, hardness), 2 * full)
        sure = doubt < min(rule.limit, allowance / _FULL_ALLOWANCE)
        self._allowances[kind] = allowance - doubt * sure
        return sure
