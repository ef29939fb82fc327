"""Gathers the evidence for a batch, and offers its pairs to each answerer in turn."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from streamer.embedding.vectors import Floats
from streamer.engine import answerers
from streamer.engine.answerers.answerer import Context, PairAnswer, Pass, Question
from streamer.engine.answerers.llm import CallToMake, NamedPolicy, Prompter
from streamer.engine.request import Request
from streamer.evidence.neighbourhood import neighbourhoods
from streamer.evidence.pool import Exclusion
from streamer.records.decisions import Decision
from streamer.records.pairs import Pair, in_share, normalise


class Plan(NamedTuple):
    """A question, with its answer or with the call that will get one."""

    question: Question
    step: PairAnswer | CallToMake


class Planner:
    """Finds each pair's answer among the answerers, or else writes the prompt for its call.

    `prepare` and `remember` run on the event loop. The other methods are CPU-heavy, and run on the planning thread.
    """

    def __init__(self, context: Context, rival: NamedPolicy | None = None) -> None:
        self.prompter = Prompter(context, rival)
        self._replica = context.replica
        self._neighbours = context.settings.selection.neighbours
        self._answerers = [kind(context) for kind in answerers.BEFORE_THE_LLM]

    async def prepare(self, requests: Sequence[Request], vectors: Floats) -> None:
        """Let each answerer do its heavy work, on the requests that no earlier answerer expects to answer."""
        rows = [row for row, request in enumerate(requests) if not request.rehearsal]
        for answerer in self._answerers:
            if rows:
                await answerer.prepare([requests[row] for row in rows], vectors[rows])
            rows = [row for row in rows if not answerer.expects_to_answer(requests[row])]

    def remember(self, decision: Decision) -> None:
        for answerer in self._answerers:
            answerer.remember(decision)

    def forget_answers(self) -> None:
        for answerer in self._answerers:
            answerer.forget_answers()

    def plan(self, requests: Sequence[Request], vectors: Floats, set_aside: Collection[str] = ()) -> list[Plan]:
        """Return a plan for each request. `set_aside` has the hashes of pairs that must not be demonstrations."""
        questions = self.questions(requests, vectors, set_aside)
        return [
            Plan(question, self.prompter.call_for(question) if answer is None else answer)
            for question, answer in self._offer(questions)
        ]

    def reconsider(self, plan: Plan) -> Plan:
        """Offer a pair again, after it has waited for another call about it. If nobody answers, its plan stands."""
        ((question, answer),) = self._offer([replace(plan.question, notes={})])
        return plan if answer is None else Plan(question, answer)

    def select_again(self, question: Question, set_aside: Collection[str]) -> tuple[Question, CallToMake]:
        """Choose other demonstrations, after the LLM has failed on some."""
        (again,) = self.questions([question.request], question.neighbourhood.vectors[None], set_aside)
        again = replace(again, notes=question.notes)
        return again, self.prompter.call_for(again)

    def questions(
        self, requests: Sequence[Request], vectors: Floats, set_aside: Collection[str] = ()
    ) -> list[Question]:
        """Return each request with its neighbours in the pool, its evidence, and the newest model."""
        pairs = [request.event.pair for request in requests]
        exclusions = [
            Exclusion(request.event.event_id, pair.hash, set_aside, hidden_query(pair) if request.rehearsal else None)
            for request, pair in zip(requests, pairs, strict=True)
        ]
        found = neighbourhoods(self._replica.pool, pairs, vectors, exclusions, self._neighbours)
        model = self._replica.model
        return [Question(request, one, model) for request, one in zip(requests, found, strict=True)]

    def _offer(self, questions: Sequence[Question]) -> list[tuple[Question, PairAnswer | None]]:
        """Offer the questions to each answerer in turn. Return each with its first answer, or None if it got none.

        A returned question carries the notes of the answerers that passed it on. Rehearsals are offered to nobody.
        """
        noted = list(questions)
        answers: list[PairAnswer | None] = [None] * len(questions)
        for answerer in self._answerers:
            rows = [row for row, one in enumerate(noted) if answers[row] is None and not one.request.rehearsal]
            for row, reply in zip(rows, answerer.answer([noted[row] for row in rows]), strict=True):
                if not isinstance(reply, Pass):
                    answers[row] = reply
                elif reply.notes:
                    noted[row] = replace(noted[row], notes={**noted[row].notes, **reply.notes})
        return list(zip(noted, answers, strict=True))


def hidden_query(pair: Pair) -> str | None:
    """Return the query whose labels are all hidden when this pair is rehearsed, or None to hide only the pair's own.

    Half of all pairs have their query hidden, since traffic has more new queries than a judged set does.
    """
    return normalise(pair.query) if in_share(pair.hash, "hide the query", 0.5) else None
