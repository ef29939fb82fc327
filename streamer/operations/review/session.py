"""One judge's work on the review page. Each method is atomic, and returns what the page should show next."""

import threading
from typing import Any

from streamer.errors import Reject
from streamer.llm.prompt import wording_for
from streamer.operations.review.requests import ReviewRequests
from streamer.records.decisions import ReviewRequest
from streamer.records.events import ExpertLabel
from streamer.records.pairs import LABELS
from streamer.records.parsing import graded, validate
from streamer.settings import Settings
from streamer.stores.interface import Store

_KEYS = "1234567890"


class ReviewSession:
    def __init__(self, settings: Settings, store: Store, requests: ReviewRequests, judge: str) -> None:
        self._settings = settings
        self._store = store
        self._requests = requests
        self._judge = judge
        self._places: dict[str, int] = {}  # Skipped events go behind the rest, which have 0, and undone ones ahead.
        self._moves = 0
        self._lock = threading.RLock()

    def state(self) -> dict[str, Any]:
        """Return what the page shows. It never holds the model's answer for a pair that is still to be judged."""
        with self._lock:
            self._requests.refresh()
            left = self._requests.open(self._judge)
            shown = min(left, key=lambda request: self._places.get(request.event_id, 0), default=None)
            last = self._requests.last_answered_by(self._judge)
        return {
            "judge": self._judge,
            "guidelines": wording_for(self._settings).instruction,
            "choices": self._choices(),
            "left": len(left),
            "pair": shown and {"id": shown.event_id, "query": shown.query, "ad": shown.ad.paired_with("").plain.ad},
            "last": last
            and {
                "id": last.event_id,
                "query": last.query,
                "model": None if last.reason == "tie" else last.grade or last.label,
            },
        }

    def answer(self, event_id: str, choice: str, reason: str | None) -> dict[str, Any]:
        """A repeat, as from a second tab or a retried request, sends nothing."""
        with self._lock:
            self._requests.refresh()
            request = self._request(event_id)
            if self._judge not in self._requests.answers(event_id):
                fields = request.model_dump(include={"event_id", "query", "ad", "locale", "decision_id"})
                fields |= {
                    "grade" if self._settings.scale else "label": choice,
                    "reason": reason,
                    "source": self._judge,
                }
                self._store.add_labels([validate(ExpertLabel, graded(fields, self._settings.scale))])
            return self.state()

    def skip(self, event_id: str) -> dict[str, Any]:
        with self._lock:
            self._move(event_id, 1)
            return self.state()

    def undo(self, event_id: str) -> dict[str, Any]:
        with self._lock:
            self._requests.refresh()
            last = self._requests.last_answered_by(self._judge)
            if last and last.event_id == event_id:
                self._store.add_labels([ExpertLabel(event_id=event_id, label=None, source=self._judge, withdraw=True)])
                self._move(event_id, -1)
            return self.state()

    def _request(self, event_id: str) -> ReviewRequest:
        if event_id not in self._requests.requested:
            raise Reject("invalid", "no review of that event was requested")
        return self._requests.requested[event_id].request

    def _move(self, event_id: str, direction: int) -> None:
        self._moves += 1
        self._places[self._request(event_id).event_id] = direction * self._moves

    def _choices(self) -> list[dict[str, str | None]]:
        """List the answers, each with its key. Grades that are digits are their own keys."""
        scale = self._settings.scale
        names = scale.grades or LABELS
        keys = names if all(len(name) == 1 and name in _KEYS for name in names) else _KEYS
        return [{"name": n, "key": key, "meaning": scale.meaning(n)} for n, key in zip(names, keys, strict=False)]
