"""Which of the LLM's answers a student is trained on, and which are kept to certify it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from streamer.records.decisions import Answer, Evidence
from streamer.records.pairs import Pair, digest, normalise

_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 3_000
_WITHHELD_SHARE = 0.15
_MOST_WITHHELD = 1_500


class Answered(NamedTuple):
    decision_id: str
    pair: Pair
    answer: Answer
    evidence: Evidence
    checked_in: str | None  # the period, if it was a check

    @property
    def query(self) -> str:
        return normalise(self.pair.query)


def held_out(rows: Sequence[Answered], period: str) -> set[str]:
    """The ids of the latest checks, which are a uniform sample of the traffic."""
    checks = [row.decision_id for row in reversed(rows) if row.checked_in == period]
    return set(checks[: min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(rows)))])


def withheld_queries(rows: Sequence[Answered], period: str) -> set[str]:
    """Queries that the network never sees, so that their checks can stand in for those of new queries."""
    sizes = Counter(row.query for row in rows)
    checks = Counter(row.query for row in rows if row.checked_in == period)
    room, wanted, withheld = _WITHHELD_SHARE * len(rows), _MOST_WITHHELD, set()
    for query in sorted(checks, key=digest):
        if sizes[query] <= room and wanted > 0:
            withheld.add(query)
            room, wanted = room - sizes[query], wanted - checks[query]
    return withheld
