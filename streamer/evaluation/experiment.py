"""Takes each policy through the same pool, trials and test pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import get_args

from more_itertools import batched

from streamer.embedding.embedder import Embedder
from streamer.engine.memory_log import MemoryLog
from streamer.engine.pipeline import Pipeline
from streamer.engine.planner import Plan, Planner
from streamer.evaluation.cases import Case
from streamer.evaluation.q_learning import QLearning
from streamer.evidence.pool import Pool
from streamer.learning.reward import rewards
from streamer.llm.backend import Backend
from streamer.llm.caller import PATIENCE_SECONDS, Caller
from streamer.llm.prompt import Prompt
from streamer.records.decisions import Decision
from streamer.selection.policy import Policy
from streamer.selection.ridge import REWARDS
from streamer.settings import PolicyName, Settings

POLICIES = ("none", "static", "random", "bm25", "knn", "epr-knn", "epr-llm", "q-learning", "bandit")
_TRIALS_PER_REFIT = 20


@dataclass(frozen=True)
class Split:
    pool: Sequence[Case]
    trials: Sequence[Case]  # labelled, then learned from, in order
    late_pool: Sequence[Case]  # the rest of the training file, which joins the pool with no LLM call
    test: Sequence[Case]
    epochs: int = 1

    def from_source(self, source: str | None) -> "Split":
        def only(cases: Sequence[Case]) -> list[Case]:
            return [case for case in cases if source in (None, case.source)]

        return Split(only(self.pool), only(self.trials), only(self.late_pool), self.test, self.epochs)


@dataclass(frozen=True)
class Run:
    trials: list[tuple[Case, Decision | None]]
    test: list[Decision | None]
    without_llm: list[float] | None  # each test pair's probability from the evidence alone


@dataclass(frozen=True)
class Contender:
    """A policy, perhaps limited to the labels of one source: `knn`, or `knn@crowd`."""

    name: str

    @property
    def policy(self) -> str:
        return self.name.partition("@")[0]

    def view(self, split: Split) -> Split:
        return split.from_source(self.name.partition("@")[2] or None)

    def calls(self, split: Split) -> int:
        own = self.view(split)
        feedback = len(own.trials) if self.policy == "epr-llm" else 0
        return feedback + len(own.trials) * own.epochs + len(own.test)

    def settings(self, base: Settings) -> Settings:
        """Repeated and known pairs go to the LLM too, or they would hide how the policies differ."""
        policy = self.policy if self.policy in get_args(PolicyName) else "knn"
        skip = {"expert_pairs": False, "cache_seconds": 0}
        return base.changed(selection={"policy": policy}, skip=skip, control={"share": 0})


async def run(
    contender: Contender,
    split: Split,
    settings: Settings,
    embedder: Embedder,
    backend: Backend,
    on_answer: Callable[[], None] = lambda: None,
) -> Run:
    split, settings = contender.view(split), contender.settings(settings)
    log, caller = MemoryLog(settings, embedder), Caller(backend, settings, patience=PATIENCE_SECONDS)
    log.learn(case.label for case in split.pool)
    rival = await trained_rival(contender.policy, split, settings, log.replica.pool, embedder, caller)

    async def decide(cases: Sequence[Case], settings: Settings) -> list[Decision | None]:
        """None stands for an event that would have gone to `dead-letters`."""
        planner = Planner(settings, log.replica, (contender.policy, rival) if rival else None)
        outcomes = await Pipeline(settings, embedder, planner, caller).decide([c.event for c in cases], on_answer)
        return [outcome if isinstance(outcome, Decision) else None for outcome in outcomes]

    trials = []
    for batch in batched(_repeated(split.trials, split.epochs), _TRIALS_PER_REFIT):
        decisions = await decide(batch, settings)
        log.learn((case.label for case in batch), filter(None, decisions))
        trials += list(zip(batch, decisions, strict=True))
        for case, decision in trials[-len(batch) :]:
            if isinstance(rival, QLearning) and decision and decision.llm:
                rival.learn(decision.event_id, rewards(decision.llm, case.truth)[REWARDS.index(settings.bandit.reward)])
    log.learn(case.label for case in split.late_pool)
    # Nothing is learned from the test pairs, so there is nothing to explore for.
    if isinstance(rival, QLearning):
        rival.training = False
    test = await decide(split.test, settings.changed(bandit={"explore_share": 0}))
    alone = log.replica.model.calibrator.without_llm
    plans = plans_for(split.test, settings, log, embedder)
    return Run(trials, test, [alone(plan.evidence) for plan in plans] if alone else None)


def plans_for(cases: Sequence[Case], settings: Settings, log: MemoryLog, embedder: Embedder) -> list[Plan]:
    events = [case.event for case in cases]
    vectors = embedder.embed([event.pair for event in events])
    return Planner(settings, log.replica).plan(events, [event.event_id for event in events], vectors)


def sample_prompts(contender: Contender, split: Split, settings: Settings, embedder: Embedder) -> list[Prompt]:
    """Prompts of the size that a run would send, from a part of the pool. KNN stands in for the trained policies."""
    log = MemoryLog(settings := contender.settings(settings), embedder)
    log.learn(case.label for case in contender.view(split).pool[:2_000])
    return [plan.prompt for plan in plans_for(split.test[:50], settings, log, embedder) if plan.prompt]


async def trained_rival(
    name: str, split: Split, settings: Settings, pool: Pool, embedder: Embedder, caller: Caller
) -> Policy | None:
    if name == "q-learning":
        return QLearning(pool, settings.selection.per_label, settings.selection.seed)
    if not name.startswith("epr"):
        return None
    from streamer.evaluation.epr import EprTrainer  # imports torch

    trainer = EprTrainer(settings, pool, embedder)
    if name == "epr-knn":
        return trainer.from_neighbours(split.pool)
    return await trainer.from_feedback(split.pool, caller, calls=len(split.trials))


def _repeated(cases: Sequence[Case], epochs: int) -> list[Case]:
    """A pair comes again under a new id, so that its earlier trial still counts."""
    again = [
        case._replace(event=case.event.model_copy(update={"event_id": f"{case.event.event_id}#{epoch}"}))
        for epoch in range(1, epochs)
        for case in cases
    ]
    return [*cases, *again]
