"""Which review requests are open. It is a function of two topics, so no restart can lose or repeat an answer.

A request is open until its event has a label that was sent after it, and that has not been withdrawn. That of a
tie is open while the judges are evenly split.
"""

from collections import defaultdict
from contextlib import ExitStack, suppress
from typing import NamedTuple

from streamer.kafka.labels import LabelReader, keep_standing
from streamer.kafka.topics import Topics
from streamer.learning.updates import Version
from streamer.records.decisions import ReviewRequest
from streamer.records.pairs import Label, digest


class Requested(NamedTuple):
    timestamp_ms: int
    request: ReviewRequest


class Given(NamedTuple):
    version: Version
    label: Label | None


class ReviewRequests:
    def __init__(self, topics: Topics, stack: ExitStack) -> None:
        self._topics = topics
        self._request_reader = stack.enter_context(topics.reading(topics.reviews, "review"))
        self._label_reader = LabelReader(topics, "review", stack, resume=False)
        self.requested: dict[str, Requested] = {}  # the latest for each event
        self._labels: dict[str, dict[str | None, Given]] = defaultdict(dict)
        self.refresh()

    def refresh(self) -> None:
        for record in self._request_reader.read_past(self._topics.ends(self._topics.reviews)):
            with suppress(ValueError):
                request = ReviewRequest.model_validate_json(record.value or b"")
                self.requested[request.event_id] = Requested(record.timestamp_ms, request)
        for version, label, _ in self._label_reader.read_to_end():
            keep_standing(self._labels[label.event_id], label, Given(version, label.label))

    def open(self, judge: str | None = None) -> list[ReviewRequest]:
        """Shuffled, so that any part of the audits is a fair sample, and two judges start in different places."""
        requests = (request for _, request in self.requested.values() if self._is_open(request, judge))
        return sorted(requests, key=lambda request: digest(judge or "", request.event_id))

    def last_answered_by(self, judge: str) -> ReviewRequest | None:
        answered = [(version, key) for key in self.requested if (version := self.answers(key).get(judge))]
        return self.requested[max(answered)[1]].request if answered else None

    def answers(self, event_id: str) -> dict[str | None, Version]:
        since, labels = self.requested[event_id].timestamp_ms, self._labels.get(event_id, {})
        return {source: one.version for source, one in labels.items() if one.version.timestamp_ms >= since}

    def _is_open(self, request: ReviewRequest, judge: str | None) -> bool:
        if request.reason != "tie":
            return not self.answers(request.event_id)
        labels = self._labels.get(request.event_id, {})
        is_split = 0 < len(labels) == 2 * sum(one.label == "relevant" for one in labels.values())
        return is_split and not (judge and judge in labels)
