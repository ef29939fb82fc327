"""Takes each policy through the same pool, trials and test pairs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from streamer.decider import Decider
from streamer.embedding.embedder import Embedder
from streamer.evaluation.bench import Asker, Bench, Case
from streamer.evaluation.q_learning import QLearning
from streamer.events import Decision
from streamer.labeling.backend import Backend
from streamer.labeling.prompt import Prompt
from streamer.learning.reward import rewards
from streamer.selection.policy import Policy
from streamer.selection.ridge import REWARDS
from streamer.settings import PolicyName, Settings

POLICIES = ("none", "static", "random", "bm25", "knn", "epr-knn", "epr-llm", "q-learning", "bandit")
_TRIALS_PER_REFIT = 20
_TEST_BATCH = 500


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
    split, bench = contender.view(split), Bench(contender.settings(settings), embedder)
    asker = Asker(backend, settings, on_answer)
    bench.teach(split.pool)
    if rival := await trained_rival(contender.policy, bench, asker, split):
        bench.decider = Decider(bench.settings, bench.replica, (contender.policy, rival))
    trials = []
    for batch in _batches(_repeated(split.trials, split.epochs), _TRIALS_PER_REFIT):
        decisions = await bench.decide(batch, asker)
        bench.teach(batch, decisions)
        trials += list(zip(batch, decisions, strict=True))
        for case, decision in trials[-len(batch) :]:
            if isinstance(rival, QLearning) and decision and decision.llm:
                rival.learn(decision.event_id, rewards(decision.llm, case.truth)[REWARDS.index(settings.bandit.reward)])
    bench.teach(split.late_pool)
    # Nothing is learned from the test pairs, so there is nothing to explore for.
    if isinstance(rival, QLearning):
        rival.training = False
    if not rival:
        bench.decider = Decider(bench.settings.changed(bandit={"explore_share": 0}), bench.replica)
    test = [decision for batch in _batches(split.test, _TEST_BATCH) for decision in await bench.decide(batch, asker)]
    alone = bench.replica.model.calibrator.without_llm
    return Run(trials, test, [alone(plan.evidence) for plan in bench.plan(split.test)] if alone else None)


def sample_prompts(contender: Contender, split: Split, settings: Settings, embedder: Embedder) -> list[Prompt]:
    """Prompts of the size that a run would send, from a part of the pool. KNN stands in for the trained policies."""
    bench = Bench(contender.settings(settings), embedder)
    bench.teach(contender.view(split).pool[:2_000])
    return [plan.prompt for plan in bench.plan(split.test[:50]) if plan.prompt]


async def trained_rival(name: str, bench: Bench, asker: Asker, split: Split) -> Policy | None:
    if name == "q-learning":
        return QLearning(bench.replica.pool, bench.settings.selection.per_label, bench.settings.selection.seed)
    if not name.startswith("epr"):
        return None
    from streamer.evaluation import epr  # imports torch

    if name == "epr-knn":
        return epr.from_neighbours(bench, split.pool)
    return await epr.from_feedback(bench, asker, split.pool, calls=len(split.trials))


def _repeated(cases: Sequence[Case], epochs: int) -> list[Case]:
    """A pair comes again under a new id, so that its earlier trial still counts."""
    again = [
        case._replace(event=case.event.model_copy(update={"event_id": f"{case.event.event_id}#{epoch}"}))
        for epoch in range(1, epochs)
        for case in cases
    ]
    return [*cases, *again]


def _batches(cases: Sequence[Case], size: int) -> Iterator[Sequence[Case]]:
    return (cases[start : start + size] for start in range(0, len(cases), size))
