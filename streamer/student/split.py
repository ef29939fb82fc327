"""Which of the LLM's answers a student is trained on, and which are kept to certify it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from streamer.evidence.calibration import Calibrator
from streamer.records.decisions import Answer, Decision, Evidence
from streamer.records.pairs import Label, Pair, digest, normalise

_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 3_000
_WITHHELD_SHARE = 0.15
_MOST_WITHHELD_CHECKS = 1_500


class Answered(NamedTuple):
    """A pair that the LLM was asked about."""

    decision_id: str
    pair: Pair
    answer: Answer
    evidence: Evidence
    log_offset: int  # The evidence comes from the experts' labels up to this offset.
    checked_in: str | None  # the period, if it was a check

    @classmethod
    def of(cls, decision: Decision) -> Self | None:
        """Return None for a decision that made no call."""
        if decision.decided_by != "llm" or not decision.llm:
            return None
        stamp = decision.student
        period = stamp.period if stamp and stamp.check else None
        return cls(
            decision.decision_id, decision.pair, decision.llm, decision.evidence, decision.policy.version, period
        )

    @property
    def query(self) -> str:
        return normalise(self.pair.query)

    def reference(self, calibrator: Calibrator, threshold: float) -> tuple[Label, float]:
        """Return the label and the probability that this answer gives under that calibrator."""
        return calibrator.verdict(self.answer, self.evidence, threshold)


def held_out(rows: Sequence[Answered], period: str) -> set[str]:
    """Return the ids of the latest checks. The network is not trained on them, so they can certify it."""
    latest_first = [row.decision_id for row in reversed(rows) if row.checked_in == period]
    return set(latest_first[: min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(rows)))])


def withheld_queries(rows: Sequence[Answered], period: str) -> set[str]:
    """Return queries that the network must never see, so that their checks can stand in for those of new queries."""
    sizes = Counter(row.query for row in rows)
    checks = Counter(row.query for row in rows if row.checked_in == period)
    rows_to_spare = _WITHHELD_SHARE * len(rows)
    checks_wanted = _MOST_WITHHELD_CHECKS
    withheld = set()
    for query in sorted(checks, key=digest):
        if sizes[query] <= rows_to_spare and checks_wanted > 0:
            withheld.add(query)
            rows_to_spare -= sizes[query]
            checks_wanted -= checks[query]
    return withheld
