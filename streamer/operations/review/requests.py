"""Which review requests are open. It is a function of two topics, so no restart can lose or repeat an answer.

A request is open until its event has a label that was sent after it, and that has not been withdrawn.
"""

from collections import defaultdict
from contextlib import ExitStack, suppress
from typing import NamedTuple

from streamer.kafka.labels import parse_labels
from streamer.kafka.reader import Incoming
from streamer.kafka.topics import Topics
from streamer.learning.updates import Version
from streamer.records.decisions import ReviewRequest
from streamer.records.events import ExpertLabel
from streamer.records.scale import Scale


class Requested(NamedTuple):
    timestamp_ms: int
    request: ReviewRequest


class ReviewRequests:
    def __init__(self, topics: Topics, scale: Scale, stack: ExitStack) -> None:
        self._topics, self._scale = topics, scale
        self._readers = [stack.enter_context(topics.reading(one, "review")) for one in (topics.reviews, topics.labels)]
        self.requested: dict[str, Requested] = {}  # the latest for each event
        self._labels: dict[str, dict[str | None, Version]] = defaultdict(dict)
        self.refresh()

    def refresh(self) -> None:
        reviews, labels = self._readers
        for reader, topic in ((reviews, self._topics.reviews), (labels, self._topics.labels)):
            for record in reader.read_past(self._topics.ends(topic)):
                if reader is reviews:
                    self._add_request(record)
                    continue
                for version, (label, _) in parse_labels([record], self._scale)[0].items():
                    self._add_label(version, label)

    def open(self, judge: str | None = None) -> list[ReviewRequest]:
        """Oldest first. A tie is not for a judge who is part of it."""
        return [
            request
            for _, request in self.requested.values()
            if not self._answers(request.event_id)
            and not (judge and request.reason == "tie" and judge in self._labels.get(request.event_id, ()))
        ]

    def last_answered_by(self, judge: str) -> ReviewRequest | None:
        answered = [(version, key) for key in self.requested if (version := self._answers(key).get(judge))]
        return self.requested[max(answered)[1]].request if answered else None

    def _answers(self, event_id: str) -> dict[str | None, Version]:
        since = self.requested[event_id].timestamp_ms
        return {source: one for source, one in self._labels.get(event_id, {}).items() if one.timestamp_ms >= since}

    def _add_request(self, record: Incoming) -> None:
        with suppress(ValueError):
            request = ReviewRequest.model_validate_json(record.value or b"")
            self.requested[request.event_id] = Requested(record.timestamp_ms, request)

    def _add_label(self, version: Version, label: ExpertLabel) -> None:
        if label.label:
            self._labels[label.event_id][label.source] = version
        elif label.withdraw:
            self._labels[label.event_id].pop(label.source, None)
        else:
            self._labels.pop(label.event_id, None)
