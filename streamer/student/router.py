"""Chooses, for each pair that reaches the student, between the student's label and a call."""

from collections.abc import Sequence
from typing import NamedTuple

from streamer.embedding.vectors import Floats
from streamer.records.decisions import Evidence, QueryKind, StudentStamp
from streamer.records.pairs import Pair, in_share
from streamer.student.certificate import Certificate
from streamer.student.certification import Guess, Rule, rule_inputs
from streamer.student.failures import Failures
from streamer.student.model import Signals, Student

_SLACK = 1.1  # With no slack, the allowance would hold steady traffic back by chance.
# The allowance counts as full when it holds this many times the rule's limit of doubt. While it holds less, the limit
# is lowered in proportion, so that what is left is spent on the surest pairs.
_FULL_ALLOWANCE = 10
_RECENT_EVENTS = 100
_LEAST_DOUBT = 1e-3


class Serving(NamedTuple):
    """A certificate, with the student that it names if that student may answer."""

    certificate: Certificate
    student: Student | None
    failures: Failures  # where the student's errors are reported

    def signals(self, pairs: Sequence[Pair], vectors: Floats) -> Sequence[Signals | None]:
        """Return the student's signals for each pair, or None for each if it may not answer or it fails."""
        if self.student and self.certificate.assessment.rules:
            with self.failures.contained("running the student"):
                return self.student.signals(pairs, vectors)
        return [None] * len(pairs)


def stamp_without_student(certificate: Certificate, *, check: bool) -> StudentStamp:
    """Return the stamp of a pair that is asked with no opinion from a student."""
    return StudentStamp(version=None, query=None, label=None, ask_chance=1, check=check, period=certificate.period)


class Router:
    """Applies a certificate's rules, and makes the student answer less when traffic is harder than the checks were.

    More borderline pairs would break the bound, and they show in the student's own doubts long before checks can show
    them. So the router keeps an allowance of doubt. Every pair adds the certified level and a tenth more, and every
    pair that the student is sure of spends its own doubt. Doubts are understated in harder traffic, so there each pair
    adds less. It is for one thread.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._allowances: dict[QueryKind, float] = {}
        self._hardness: dict[QueryKind, float] = {}  # recent pairs' mean doubt, as a multiple of the checks'

    def route(
        self, decision_id: str, certificate: Certificate, signals: Signals, evidence: Evidence
    ) -> tuple[StudentStamp, float | None]:
        """Return the stamp, and the final probability if the LLM need not be asked."""
        guess = self._sure_guess(certificate, signals, evidence)
        stamp = StudentStamp(
            version=certificate.student,
            query=signals.kind,
            label=guess.label if guess else None,
            ask_chance=certificate.check_chance if guess else 1,
            check=in_share(decision_id, "check", certificate.check_chance),
            period=certificate.period,
        )
        return stamp, guess.probability if guess and not stamp.check else None

    def _sure_guess(self, certificate: Certificate, signals: Signals, evidence: Evidence) -> Guess | None:
        rule = certificate.assessment.rules.get(signals.kind)
        if not rule:
            return None
        guess = rule.guess(rule_inputs(signals, evidence), self._threshold)
        return guess if self._spend(signals.kind, rule, guess.doubt) else None

    def _spend(self, kind: QueryKind, rule: Rule, doubt: float) -> bool:
        """Take the doubt from the allowance if that can afford it, and return whether it could."""
        hardness = self._hardness.get(kind, 1.0)
        self._hardness[kind] = hardness + (doubt / max(rule.mean_doubt, _LEAST_DOUBT) - hardness) / _RECENT_EVENTS
        full = _FULL_ALLOWANCE * rule.limit
        earned = _SLACK * rule.doubt_per_event / max(1, hardness)
        allowance = min(self._allowances.get(kind, full) + earned, 2 * full)
        is_sure = doubt < min(rule.limit, allowance / _FULL_ALLOWANCE)
        self._allowances[kind] = allowance - doubt if is_sure else allowance
        return is_sure
