"""Chooses the decisions that an expert should see. It is told the time, and does no I/O."""

import bisect
from collections import deque

from streamer.learning.updates import Update
from streamer.records.decisions import PolicyStamp, ReviewReason, ReviewRequest
from streamer.records.events import Ad
from streamer.records.pairs import in_share
from streamer.settings.sections import ReviewSettings

_HOUR = 3_600
_RECENT = 5_000
_SURE_ENOUGH = 0.4  # from 0.5; surer labels are not worth an expert's time, however much budget is left


class Reviewer:
    def __init__(self, settings: ReviewSettings) -> None:
        self._settings = settings
        self._recent: deque[tuple[float, float]] = deque()
        self._margins: list[float] = []
        self._requested: deque[float] = deque()

    def reason(self, event_id: str, probability: float, now: float) -> ReviewReason | None:
        """The audit comes first and looks at nothing but the id, so that it stays uniform."""
        if in_share(event_id, "audit", self._settings.audit_share):
            return "audit"
        margin = abs(probability - 0.5)
        self._remember(margin, now)
        while self._requested and self._requested[0] <= now - _HOUR:
            self._requested.popleft()
        budget = self._settings.uncertain_per_hour
        # A minute at least, or the first events after a start would all miss out.
        affordable = budget * max(60, now - self._recent[0][0]) / _HOUR
        rank = bisect.bisect_left(self._margins, margin) + 1
        if margin >= _SURE_ENOUGH or rank > max(1, affordable) or len(self._requested) >= budget:
            return None
        self._requested.append(now)
        return "uncertain"

    def _remember(self, margin: float, now: float) -> None:
        self._recent.append((now, margin))
        bisect.insort(self._margins, margin)
        while len(self._recent) > _RECENT or self._recent[0][0] <= now - _HOUR:
            del self._margins[bisect.bisect_left(self._margins, self._recent.popleft()[1])]


def tie_request(record: Update) -> ReviewRequest:
    """It has the form of a decision, with the latest judge's label."""
    pair = record.pair
    assert pair
    return ReviewRequest(
        event_id=record.event_id,
        query=pair.query,
        ad=Ad(title=pair.ad),
        locale=record.trial and record.trial.locale,
        decision_id=record.trial.decision_id if record.trial else "none",
        decided_at=record.judgment.version.labeled_at,
        label=record.standing[-1].label,
        probability=0.5,
        decided_by="expert",
        llm=None,
        demonstrations=[],
        evidence={},
        policy=PolicyStamp(name="none", generation=record.generation, version=0, explored=False),
        review="tie",
        reason="tie",
    )
