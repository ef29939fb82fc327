"""Reuses the LLM's answer for a pair that this process asked about a short while ago."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import TTLCache

from streamer.engine.answerers.answerer import Answerer, Context, Pass, Question, Verdict
from streamer.engine.request import Request
from streamer.records.decisions import Answer, Decision


class RecentAnswer(NamedTuple):
    answer: Answer
    decision_id: str  # of the decision that paid for it

    def verdict(self, question: Question, threshold: float) -> Verdict:
        model = question.model
        label, probability = model.calibrator.verdict(self.answer, question.evidence, threshold)
        # A repeat may be audited, but only the first decision is reviewed as uncertain.
        return Verdict("cache", label, probability, model.is_calibrated, review_probability=1, llm=self.answer)


class RecentAnswers(Answerer):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        skip = context.settings.skip
        self._by_pair: TTLCache[str, RecentAnswer] = TTLCache(skip.cache_size, skip.cache_seconds)
        self._lock = threading.Lock()

    def answer(self, questions: Sequence[Question]) -> list[RecentAnswer | Pass]:
        return [self._find(question.request) or Pass() for question in questions]

    def expects_to_answer(self, request: Request) -> bool:
        return self._find(request) is not None

    def remember(self, decision: Decision) -> None:
        if decision.decided_by == "llm" and decision.llm:
            with self._lock:
                self._by_pair[decision.pair.hash] = RecentAnswer(decision.llm, decision.decision_id)

    def forget_answers(self) -> None:
        with self._lock:
            self._by_pair.clear()

    def _find(self, request: Request) -> RecentAnswer | None:
        with self._lock:
            recent = self._by_pair.get(request.event.pair.hash)
        # The same decision again means that the first was never committed. It is asked anew, and can earn a reward.
        return None if recent and recent.decision_id == request.decision_id else recent
