"""From an event to its decision, apart from the LLM call in the middle. The worker and `evaluate` share this."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import structlog
from cachetools import TTLCache

from streamer.errors import SetAside
from streamer.events import (
    Answer,
    DecidedBy,
    Decision,
    Demonstration,
    Event,
    Evidence,
    PolicyStamp,
    in_share,
    likelier,
)
from streamer.labeling.caller import Caller
from streamer.labeling.prompt import Prompt, wording_for
from streamer.labeling.review import Reviewer
from streamer.learning.replica import Model, Replica
from streamer.selection.baselines import Nearest
from streamer.selection.catalogue import make_policy
from streamer.selection.policy import Belief, Pick, Policy
from streamer.selection.situation import Situation, survey
from streamer.settings import Settings
from streamer.vectors import Floats

log = structlog.get_logger()

_SET_ASIDE_SECONDS = 86_400
_SELECTIONS = 3  # for one event, before it is asked with no demonstrations


@dataclass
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
    prompt: Prompt | None = None
    answer: Answer | None = None
    probability: float = 0.5  # stands where there is no answer


class Decider:
    """Not thread-safe, though the replica may change under it."""

    def __init__(self, settings: Settings, replica: Replica, policy: tuple[str, Policy] | None = None) -> None:
        self._settings = settings
        self._replica = replica
        self._wording = wording_for(settings)
        self._name, self._policy = policy or (settings.selection.policy, make_policy(settings, replica.pool))
        self._control = Nearest(settings.selection.per_label)
        self._reviewer = Reviewer(settings.review)
        self._recent: TTLCache[str, tuple[str, Answer]] = TTLCache(
            settings.skip.cache_size, settings.skip.cache_seconds
        )
        self._set_aside: TTLCache[str, str] = TTLCache(10_000, _SET_ASIDE_SECONDS)
        self.set_aside: dict[str, str] = {}  # ids by pair hash: a copy, which other threads may read

    def plan(self, events: Sequence[Event], decision_ids: Sequence[str], vectors: Iterable[Floats]) -> list[Plan]:
        selection, pool = self._settings.selection, self._replica.pool
        if len(self._set_aside) != len(self.set_aside):
            self.set_aside = dict(self._set_aside)
        with pool.lock:
            count = max(selection.shortlist, selection.per_label)
            situations = survey(pool, events, np.array(list(vectors)), count, self.set_aside.keys())
            return list(map(self._plan, events, decision_ids, situations))

    async def ask(self, plan: Plan, caller: Caller, on_suspicion: Callable[[], None] = lambda: None) -> Plan:
        """The plan with its answer: another plan, if the LLM fails on this one's demonstrations. Raises Reject."""
        selections = 1
        while plan.prompt and not plan.answer:
            try:
                plan.answer = await caller.ask(plan.prompt, on_suspicion)
            except SetAside as error:
                self._put_aside(plan, error)
                if (selections := selections + 1) > _SELECTIONS:
                    plan.picks, plan.prompt = (), self._wording.prompt(plan.event.pair)
                else:
                    (plan,) = self.plan([plan.event], [plan.decision_id], [plan.vectors])
        return plan

    def _put_aside(self, plan: Plan, error: SetAside) -> None:
        for member, *_ in plan.picks:
            if member.pair_hash in error.pair_hashes and member.pair_hash not in self._set_aside:
                self._set_aside[member.pair_hash] = member.id
                log.warning("setting aside a demonstration that the LLM fails on", id=member.id, reason=error.reason)
        self.set_aside = dict(self._set_aside)

    def _plan(self, event: Event, decision_id: str, situation: Situation) -> Plan:
        model, skip = self._replica.model, self._settings.skip
        plan = Plan(event, decision_id, situation.vectors, situation.evidence, model, self._name)
        plan.probability = model.calibrator.before_asking(situation.evidence)
        sure = model.calibrator.instead_of_asking(situation.evidence)
        if skip.expert_pairs and (known := self._replica.pool.find(event.pair.hash)):
            plan.decided_by, plan.probability = "expert", float(known.label == "relevant")
        elif self.reuse_answer(plan):
            pass
        elif sure is not None and not in_share(event.event_id, "check", skip.check_share):
            plan.decided_by, plan.probability = "pool", sure
        else:
            policy = self._arm(plan) if self._name == "bandit" else self._policy
            plan.picks = policy.select(situation, Belief(model.fit, 2 * plan.probability - 1, plan.explored))
            plan.prompt = self._wording.prompt(event.pair, [(p.member.pair, p.member.label) for p in plan.picks])
        return plan

    def _arm(self, plan: Plan) -> Policy:
        event_id, comparison, share = plan.event.event_id, plan.model.comparison, self._settings.control.share
        exploring = in_share(event_id, "explore", self._settings.bandit.explore_share)
        if share:
            plan.round = comparison.round
            # In a fallback the bandit keeps a share even if it never explores, or it could not show a recovery.
            on_trial = exploring or in_share(event_id, "trial", share)
            if in_share(event_id, "control", share) or (comparison.fallback and not on_trial):
                plan.policy = "knn"
                return self._control
        # With no reward yet, the confidence term is no more than a feature's length.
        plan.explored = exploring and plan.model.fit.rows > 0
        return self._policy

    def reuse_answer(self, plan: Plan) -> bool:
        """Turn the plan into a repeat of a recent answer, if there is one."""
        first_id, answer = self._recent.get(plan.event.pair.hash, (plan.decision_id, None))
        # The same decision again means that the first was never committed: it is no repeat, and can earn a reward.
        if first_id == plan.decision_id:
            return False
        plan.decided_by, plan.answer, plan.prompt, plan.picks, plan.explored = "cache", answer, None, (), False
        plan.policy, plan.round = self._name, None
        return True

    def conclude(self, plan: Plan, now: datetime) -> Decision:
        probability, label, answer = plan.probability, likelier(plan.probability), plan.answer
        doubted = None
        if answer:
            if plan.decided_by == "llm":
                self._recent[plan.event.pair.hash] = plan.decision_id, answer
            if (calibrated := plan.model.calibrator.final(answer, plan.evidence)) is not None:
                probability, label = calibrated, likelier(calibrated)
            else:
                label = answer.label
                probability = float(label == "relevant") if answer.probability is None else answer.probability
                if answer.probability is None:  # a bare label is in doubt where the evidence is against it
                    doubted = (probability + _rough_probability(plan)) / 2
        review = None
        if plan.decided_by != "expert":
            # A repeat may be audited, but its doubt is the first decision's.
            doubted = 1 if plan.decided_by == "cache" else probability if doubted is None else doubted
            review = self._reviewer.reason(plan.event.event_id, doubted, now.timestamp())
        return Decision(
            **{name: getattr(plan.event, name) for name in Event.model_fields},
            decision_id=plan.decision_id,
            decided_at=now,
            label=label,
            probability=probability,
            decided_by=plan.decided_by,
            llm=answer,
            demonstrations=[
                Demonstration(id=m.id, pair_hash=m.pair_hash, label=m.label, score=round(score, 4))
                for m, score, _ in plan.picks
            ],
            evidence=plan.evidence,
            policy=PolicyStamp(
                name=plan.policy,
                generation=self._replica.generation,
                version=plan.model.version,
                explored=plan.explored,
                round=plan.round,
            ),
            review=review,
        )


def _rough_probability(plan: Plan) -> float:
    """From the evidence alone. Before a model of it is fitted, the neighbours' votes are good enough to rank by."""
    if plan.model.calibrator.without_llm:
        return plan.probability
    return (1 + math.tanh(plan.evidence["close_vote"] + 5 * plan.evidence["neighbour_vote"])) / 2
