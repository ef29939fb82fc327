"""Lets the student label the pairs that it is sure of, and stamps every pair that reaches it."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from streamer.embedding.vectors import Floats
from streamer.engine.answerers.answerer import Answerer, Context, Pass, Question, Verdict
from streamer.engine.request import Request
from streamer.records.decisions import Grades, StudentStamp
from streamer.records.pairs import centred, likelier
from streamer.student.router import Opinion, Router


class StudentAnswer(NamedTuple):
    stamp: StudentStamp
    probability: float
    grade_odds: Grades

    def verdict(self, question: Question, threshold: float) -> Verdict:
        return Verdict(
            "student",
            likelier(self.probability, threshold),
            self.probability,
            calibrated=question.model.is_calibrated,
            review_probability=centred(self.probability, threshold),
            grade_odds=self.grade_odds,
            notes={"student": self.stamp},
        )


class StudentAnswerer(Answerer):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._router = Router(context.settings.calibration.threshold)
        self._opinions: WeakKeyDictionary[Request, Opinion] = WeakKeyDictionary()

    async def prepare(self, requests: Sequence[Request], vectors: Floats) -> None:
        if not self.context.students:
            return
        serving = await self.context.students(requests)
        started = time.monotonic()
        opinions = await asyncio.to_thread(serving.opinions, [request.event.pair for request in requests], vectors)
        self.context.observe("student", time.monotonic() - started, len(requests))
        self._opinions.update(zip(requests, opinions, strict=True))

    def answer(self, questions: Sequence[Question]) -> list[StudentAnswer | Pass]:
        return [self._answer(question) for question in questions]

    def _answer(self, question: Question) -> StudentAnswer | Pass:
        opinion = self._opinions.pop(question.request, None)  # so a pair that is offered again is not routed again
        if not opinion:
            return Pass()
        stamp, probability = self._router.route(question.request.decision_id, opinion, question.evidence)
        if probability is None or not opinion.signals:
            return Pass({"student": stamp})
        grade_odds = dict(zip(self.context.settings.scale.grades, opinion.signals.grades, strict=True))
        return StudentAnswer(stamp, probability, grade_odds)
