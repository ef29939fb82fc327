"""Which review requests are open. That is a function of the store, so no restart can lose or repeat an answer.

A request is open until its event has a label that was sent after it, and that has not been withdrawn. That of a
tie is open while the judges are evenly split.
"""

from contextlib import ExitStack
from datetime import UTC, datetime

from streamer.learning.standing import catch_up
from streamer.learning.updates import Judgment, Update, Version
from streamer.records.decisions import ReviewRequest
from streamer.records.judges import resolve
from streamer.records.pairs import digest
from streamer.records.scale import Scale
from streamer.stores.interface import Requested, Store


class ReviewRequests:
    def __init__(self, store: Store, scale: Scale, stack: ExitStack) -> None:
        self._scale = scale
        self._new_requests = stack.enter_context(store.follow_requests())
        self._label_news = stack.enter_context(store.follow_labels())
        self.requested: dict[str, Requested] = {}  # the latest for each event
        self._records: dict[str, Update] = {}
        self.refresh()

    def refresh(self) -> None:
        for requested in self._new_requests():
            self.requested[requested.request.event_id] = requested
        catch_up(self._records, self._label_news())

    def open(self, judge: str | None = None) -> list[ReviewRequest]:
        """Return them shuffled, so that any part of the audits is a fair sample, and two judges start apart."""
        requests = (request for _, request in self.requested.values() if self._is_open(request, judge))
        return sorted(requests, key=lambda request: digest(judge or "", request.event_id))

    def open_since(self, request: ReviewRequest) -> datetime:
        """Return when it was made, or when a retraction or a withdrawal last opened it again."""
        record = self._records.get(request.event_id)
        changes = (*record.judgments, record.retraction) if record else ()
        latest_ms = max((one.version.timestamp_ms for one in changes if one), default=0)
        latest_seconds = min(latest_ms / 1000, datetime.now(UTC).timestamp())  # A producer's clock may be far ahead.
        return max(request.decided_at, datetime.fromtimestamp(max(0, latest_seconds), UTC))

    def last_answered_by(self, judge: str) -> ReviewRequest | None:
        answered = [(version, key) for key in self.requested if (version := self.answers(key).get(judge))]
        return self.requested[max(answered)[1]].request if answered else None

    def answers(self, event_id: str) -> dict[str | None, Version]:
        """Return the standing labels that were sent after the request, by source."""
        requested_ms = self.requested[event_id].timestamp_ms
        return {one.source: one.version for one in self._standing(event_id) if one.version.timestamp_ms >= requested_ms}

    def _standing(self, event_id: str) -> list[Judgment]:
        return self._records[event_id].standing if event_id in self._records else []

    def _is_open(self, request: ReviewRequest, judge: str | None) -> bool:
        if request.reason != "tie":
            return not self.answers(request.event_id)
        labels = self._standing(request.event_id)
        is_split = bool(labels) and not resolve(labels, "vote", self._scale).label
        has_judged = bool(judge) and any(one.source == judge for one in labels)
        return is_split and not has_judged
