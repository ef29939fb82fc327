"""The first step of a decision: gather the evidence, and choose whether to ask the LLM and with what prompt."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streamer.embedding.embedder import Embedder
from streamer.embedding.vectors import Floats
from streamer.evidence.neighbourhood import Neighbourhood, neighbourhoods
from streamer.evidence.pool import Exclusion
from streamer.learning.replica import Model, Replica
from streamer.llm.prompt import Prompt, wording_for
from streamer.records.decisions import Answer, DecidedBy, Evidence, Grades, StudentStamp
from streamer.records.events import Event
from streamer.records.pairs import Pair, in_share, normalise
from streamer.selection.baselines import Nearest
from streamer.selection.catalogue import make_policy
from streamer.selection.policy import Belief, Pick, Policy
from streamer.settings import Settings
from streamer.student.router import Opinion, Router


class Subject(NamedTuple):
    """An event that is ready to be planned."""

    event: Event
    decision_id: str
    vectors: Floats
    recent: Answer | None = None  # to the same pair, which spares a call
    rehearsal: bool = False
    opinion: Opinion | None = None  # only where a student is being trained


@dataclass(frozen=True)
class Plan:
    """How one event gets its label. With a prompt, `answer` is still to come."""

    event: Event
    decision_id: str
    vectors: Floats
    evidence: Evidence
    model: Model
    policy: str
    decided_by: DecidedBy = "llm"
    explored: bool = False
    round: int | None = None
    picks: Sequence[Pick] = ()
    prompt: Prompt | None = None  # only where `decided_by` is `llm`
    answer: Answer | None = None
    probability: float = 0.5  # the final one, where the LLM is not asked
    student: StudentStamp | None = None
    grade_odds: Grades | None = None  # where an expert or the student has a view


class Planner:
    """CPU-heavy, and for one thread. The replica may change under it."""

    def __init__(self, settings: Settings, replica: Replica, policy: tuple[str, Policy] | None = None) -> None:
        self._settings = settings
        self._replica = replica
        self._wording = wording_for(settings)
        self._name, self._policy = policy or (settings.selection.policy, make_policy(settings, replica.pool))
        self._router = Router(settings.calibration.threshold)
        self._control = Nearest(settings.selection.per_label)

    def plan(self, subjects: Sequence[Subject], set_aside: Collection[str] = ()) -> list[Plan]:
        """`set_aside` are the hashes of pairs not to show."""
        pairs, vectors = [one.event.pair for one in subjects], np.array([one.vectors for one in subjects])
        exclusions = [
            Exclusion(one.event.event_id, pair.hash, set_aside, hidden_query(pair) if one.rehearsal else None)
            for one, pair in zip(subjects, pairs, strict=True)
        ]
        found = neighbourhoods(self._replica.pool, pairs, vectors, exclusions, self._settings.selection.neighbours)
        return list(map(self._plan, subjects, found))

    def as_repeat(self, plan: Plan, answer: Answer) -> Plan:
        return Plan(
            plan.event, plan.decision_id, plan.vectors, plan.evidence, plan.model, self._name, "cache", answer=answer
        )

    def without_demonstrations(self, plan: Plan) -> Plan:
        return replace(plan, picks=(), prompt=self._wording.prompt(plan.event.pair))

    def _plan(self, subject: Subject, neighbourhood: Neighbourhood) -> Plan:
        event, decision_id, vectors, recent, rehearsal, opinion = subject
        model, skip, evidence = self._replica.model, self._settings.skip, neighbourhood.evidence
        prior = model.calibrator.before_asking(evidence)
        plan = Plan(event, decision_id, vectors, evidence, model, self._name, probability=prior)
        if rehearsal:
            return self._with_prompt(replace(plan, explored=self._explores(plan)), neighbourhood)
        if skip.expert_pairs and (known := self._replica.pool.find(event.pair.hash)):
            odds = {known.grade: 1.0} if known.grade else None
            return replace(plan, decided_by="expert", probability=float(known.label == "relevant"), grade_odds=odds)
        if recent:
            return self.as_repeat(plan, recent)
        sure = model.calibrator.instead_of_asking(evidence)
        if sure is not None and not in_share(event.event_id, "check", skip.check_share):
            return replace(plan, decided_by="pool", probability=sure)
        if opinion:
            stamp, probability = self._router.route(decision_id, opinion, evidence)
            plan = replace(plan, student=stamp)
            if probability is not None and opinion.signals:
                odds = dict(zip(self._settings.scale.grades, opinion.signals.grades, strict=True))
                return replace(plan, decided_by="student", probability=probability, grade_odds=odds)
        return self._with_prompt(self._with_arm(plan) if self._name == "bandit" else plan, neighbourhood)

    def _with_arm(self, plan: Plan) -> Plan:
        event_id, comparison, share = plan.event.event_id, plan.model.comparison, self._settings.control.share
        # In a fallback the bandit keeps a share even if it never explores, or it could not show a recovery.
        on_trial = self._explores(plan) or in_share(event_id, "trial", share)
        if share and (in_share(event_id, "control", share) or (comparison.fallback and not on_trial)):
            return replace(plan, policy="knn", round=comparison.round)
        return replace(plan, explored=self._explores(plan), round=comparison.round if share else None)

    def _explores(self, plan: Plan) -> bool:
        """Not before the first reward: until then the confidence term is no more than a feature's length."""
        return plan.model.fit.rows > 0 and in_share(plan.event.event_id, "explore", self._settings.bandit.explore_share)

    def _with_prompt(self, plan: Plan, neighbourhood: Neighbourhood) -> Plan:
        policy = self._policy if plan.policy == self._name else self._control
        picks = policy.select(neighbourhood, Belief(plan.model.fit, 2 * plan.probability - 1, plan.explored))
        shown = [pick.member.judged for pick in picks]
        return replace(plan, picks=picks, prompt=self._wording.prompt(plan.event.pair, shown))


def hidden_query(pair: Pair) -> str | None:
    """Half of all rehearsals see no label of their query, since traffic has more new queries than a judged set."""
    return normalise(pair.query) if in_share(pair.hash, "hide the query", 0.5) else None


def subjects_of(events: Sequence[Event], embedder: Embedder) -> list[Subject]:
    vectors = embedder.embed([event.pair for event in events])
    return [Subject(event, event.event_id, row) for event, row in zip(events, vectors, strict=True)]
