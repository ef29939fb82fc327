"""Scores policies, and another configuration, on judged pairs, and writes the report."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from streamer.embedding.embedder import make_embedder
from streamer.engine.account import Account, OnBilledProgress
from streamer.engine.process import tune_process
from streamer.errors import Stop
from streamer.evaluation.cases import Split
from streamer.evaluation.experiment import LEARN_FROM_ANSWERS, NEED_TRIALS, POLICIES, Contender, Run, run
from streamer.evaluation.output import FILES, keep_earlier, write_pairs, write_report, write_settings
from streamer.evaluation.report import Report
from streamer.evaluation.student import StudentTrial
from streamer.evaluation.verdict import Verdict
from streamer.files.writing import explaining
from streamer.llm.cost import Cost, assumptions, sample_prompts
from streamer.settings import Settings, read_tables
from streamer.student import network
from streamer.student.failures import Failures
from streamer.student.store import StudentStore


class Evaluation:
    def __init__(self, settings: Settings, splits: Sequence[Split], policies: str, compare: Path | None = None) -> None:
        self._settings = settings
        self._splits = splits
        self._test = [case for split in splits for case in split.test]
        usable = [name for name in POLICIES if name not in NEED_TRIALS or not splits[0].rehearsed]
        names = usable if policies == "all" else dict.fromkeys(name.strip() for name in policies.split(","))
        self._contenders = [Contender.named(name, settings) for name in names]
        for contender in self._contenders:
            if contender.policy not in usable:
                lack = "needs --train" if contender.policy in POLICIES else "is unknown"
                raise Stop(f"--policies: '{contender.policy}' {lack}. Choose from {', '.join(usable)}.")
            if not all(split.from_source(contender.source).pool for split in splits):
                sources = (
                    ", ".join(sorted({v.source for case in splits[0].pool for v in case.votes if v.source})) or "none"
                )
                raise Stop(f"--policies: the pool has no labels for {contender.name}. Its sources: {sources}.")
        self._compare = compare
        self._changes = read_tables(compare) if compare else {}
        if compare and settings.changed(**self._changes) == settings:
            raise Stop(f"--compare: {compare} changes no setting.")
        self._embedder = lru_cache(1)(make_embedder)
        self._done = count(1)
        self._total = sum(c.decisions(s) for c in self._contenders + self._other("knn") for s in self._splits)

    async def costs(self, cache: Path) -> tuple[dict[str, Cost], str]:
        """Return the most that each policy can cost, given the answers that are cached, and what that assumes."""
        costs = {}
        async with Account(self._settings, cache if cache.exists() else None) as account:
            for contender in [*self._contenders, *self._other(self._contenders[-1].name)]:
                settings = contender.settings
                calls = contender.most_calls(self._splits)
                if account.has_answers():
                    caller = account.counting_caller(settings, is_learning=contender.policy in LEARN_FROM_ANSWERS)
                    for split in self._splits:
                        await run(contender, split, self._embedder(settings.embedder), caller)
                    calls = min(calls, caller.calls)
                costs[contender.name] = contender.cost(self._splits, calls, account.reply_tokens(settings))
            total = sum(cost.calls for cost in costs.values())
            return costs, assumptions(self._settings, total, account.reply_tokens(self._settings))

    def sample_prompt(self) -> str:
        judged = [case.judged for case in self._splits[0].pool]
        return sample_prompts(self._contenders[-1].settings, [self._test[0].event.pair], judged)[0].text

    async def write(self, out: Path, cache: Path, on_progress: OnBilledProgress) -> dict[str, Any]:
        """Return the report, with this run's `bill`, and the folder that an `earlier` report was copied to."""
        async with Account(self._settings, cache) as account:
            runs = {contender.name: await self._run(contender, account, on_progress) for contender in self._contenders}
            verdict, comparison = Verdict(self._test, runs, self._settings), None
            for other in self._other(verdict.policy):
                runs = {**runs, other.name: await self._run(other, account, on_progress)}
                comparison = {"name": other.name, **verdict.against(runs[other.name], other.settings)}
            student = self._student_curve(runs[verdict.policy], account, on_progress)
        report = Report(self._splits, self._settings).figures(runs)
        report |= {"verdict": verdict.figures(), "comparison": comparison, "student": student}
        with explaining(out):
            earlier = keep_earlier(out)
            write_report(out, report)
            write_pairs(out, self._test, runs)
            write_settings(out, self._settings, report["verdict"])
        return report | {"bill": account.bill(), "earlier": earlier}

    def _student_curve(self, run: Run, account: Account, on_progress: OnBilledProgress) -> list[dict[str, float]]:
        """Return no points if no student is wanted, or if it fails: the rest of the report does not need it."""
        settings = self._settings
        if not settings.trains_student:
            return []
        store = StudentStore(account.db, settings, network.make_architecture(settings))
        trial = StudentTrial(
            settings,
            self._embedder(settings.embedder),
            store,
            lambda done, total: on_progress("training", done, total, account.bill()),
        )
        answered = [(case, one) for case, one in zip(self._test, run.test, strict=True) if one and one.llm]
        # Experts judge little of a deployment's traffic, so the scored pairs teach only the LLM's answers.
        scored = {case.event.pair.hash for case in self._test}
        judged = [case for case in self._splits[0].known if case.event.pair.hash not in scored]
        with Failures().contained("trying a student for the report"):
            return trial.curve(answered, judged)
        return []

    def _other(self, policy: str) -> list[Contender]:
        """Return the compared configuration, if any. It wins over the environment, or the two could be the same."""
        if not self._compare:
            return []
        policy = self._changes.get("selection", {}).get("policy", policy)
        return [replace(Contender.named(policy, self._settings.changed(**self._changes)), name=self._compare.name)]

    async def _run(self, contender: Contender, account: Account, on_progress: OnBilledProgress) -> Run:
        def advance() -> None:
            on_progress("decisions", min(next(self._done), self._total), self._total, account.bill())

        embedder, caller = self._embedder(contender.settings.embedder), account.caller(contender.settings)
        tune_process()
        return Run.of_all([await run(contender, split, embedder, caller, advance) for split in self._splits])


def check_apart(out: Path, inputs: Iterable[Path | None]) -> None:
    if clash := {path.resolve() for path in inputs if path} & {(out / name).resolve() for name in FILES[:3]}:
        raise Stop(f"the report would take the place of {min(clash)}. Choose another --out.")
