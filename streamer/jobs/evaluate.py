"""Scores policies, and another configuration, on judged pairs, and writes the report."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from streamer.embedding.embedder import make_embedder
from streamer.engine.account import Account, OnBilledProgress
from streamer.engine.process import tune_process
from streamer.errors import Stop
from streamer.evaluation.candidate import Candidate
from streamer.evaluation.cases import Split
from streamer.evaluation.comparison import changed_settings, comparison_figures
from streamer.evaluation.deployment import Deployment
from streamer.evaluation.experiment import LEARN_FROM_ANSWERS, NEED_TRIALS, POLICIES, Contender, Run, run
from streamer.evaluation.output import FILES, keep_earlier, write_pairs, write_report
from streamer.evaluation.recommendation import recommend_policy, with_better_calibration
from streamer.evaluation.report import Report
from streamer.evaluation.student import StudentTrial
from streamer.evaluation.verdict import verdict_figures
from streamer.files.writing import explaining
from streamer.llm.cost import Cost, assumptions, sample_prompts
from streamer.settings import Settings, read_tables
from streamer.student import network
from streamer.student.failures import Failures
from streamer.student.store import StudentStore


class Written(NamedTuple):
    """What an evaluation wrote, and what it spent."""

    report: dict[str, Any]
    deployment: Deployment
    bill: str
    earlier: Path | None  # the folder that an earlier report was copied to


class Evaluation:
    """The policies and the `--compare` file of one `evaluate` command, with the pairs to score them on."""

    def __init__(self, settings: Settings, splits: Sequence[Split], policies: str, compare: Path | None = None) -> None:
        self._settings = settings
        self._splits = splits
        self._test = [case for split in splits for case in split.test]
        self._contenders = _contenders(policies, settings, splits)
        self._compare = compare
        self._changes = read_tables(compare) if compare else {}
        self._changed = settings.changed(**self._changes)
        if compare and not changed_settings(settings, self._changed):
            raise Stop(f"--compare: {compare} changes no setting.")
        self._embedder = lru_cache(1)(make_embedder)
        self._done = count(1)
        everyone = self._contenders + self._rivals("knn")
        self._total = sum(contender.decisions(split) for contender in everyone for split in splits)

    async def costs(self, cache: Path) -> tuple[dict[str, Cost], str]:
        """Return the most that each policy can cost, given the answers that are cached, and what that assumes."""
        costs = {}
        async with Account(self._settings, cache if cache.exists() else None) as account:
            for contender in [*self._contenders, *self._rivals(self._contenders[-1].name)]:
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

    async def write(self, out: Path, cache: Path, on_progress: OnBilledProgress) -> Written:
        """Run every contender, choose the one to recommend, and write the report's files."""
        async with Account(self._settings, cache) as account:
            policies = [await self._run(contender, account, on_progress) for contender in self._contenders]
            recommendation = recommend_policy(policies, self._settings.selection.policy)
            usual = recommendation.candidate
            candidates = [*policies, usual]
            comparison = None
            for contender in self._rivals(usual.policy):
                as_given = await self._run(contender, account, on_progress)
                is_about_calibration = "enabled" in self._changes.get("calibration", {})
                rival = as_given if is_about_calibration else with_better_calibration(as_given)
                candidates += [as_given, rival]
                recommendation = recommendation.challenged_by(rival)
                comparison = {
                    "name": contender.name,
                    "recommended": recommendation.candidate is rival,
                    "changes": changed_settings((usual.with_calibration or usual).settings, as_given.settings),
                    **comparison_figures(rival, usual),
                }
            student = self._student_curve(recommendation.candidate, account, on_progress)
        rows = list({candidate.name: candidate for candidate in candidates}.values())
        deployment = Deployment.of(recommendation.candidate.settings)
        verdict = verdict_figures(recommendation, policies) | {"deploy_notes": deployment.notes}
        report = Report(self._splits, self._settings).figures(rows)
        report |= {"verdict": verdict, "comparison": comparison, "student": student}
        with explaining(out):
            earlier = keep_earlier(out)
            write_report(out, report)
            write_pairs(out, self._test, rows)
            (out / "deploy.toml").write_text(deployment.as_toml(), encoding="utf-8")
        return Written(report, deployment, account.bill(), earlier)

    def _student_curve(
        self, teacher: Candidate, account: Account, on_progress: OnBilledProgress
    ) -> list[dict[str, float]]:
        """Return what a student would trade. It is empty if none is wanted, or if training fails."""
        settings = teacher.settings
        if not settings.trains_student:
            return []
        store = StudentStore(account.db, settings, network.make_architecture(settings))
        trial = StudentTrial(
            settings,
            self._embedder(settings.embedder),
            store,
            lambda done, total: on_progress("training", done, total, account.bill()),
        )
        answered = [(case, one) for case, one in zip(self._test, teacher.run.test, strict=True) if one and one.llm]
        # Experts judge little of a deployment's traffic, so the scored pairs teach only the LLM's answers.
        scored = {case.event.pair.hash for case in self._test}
        judged = [case for case in self._splits[0].known if case.event.pair.hash not in scored]
        with Failures().contained("trying a student for the report"):
            return trial.curve(answered, judged)
        return []

    def _rivals(self, policy: str) -> list[Contender]:
        """Return the `--compare` file's contender, if there is a file. It has this policy, unless the file names one.

        The file wins over the environment, or the two configurations could be the same.
        """
        if not self._compare:
            return []
        policy = self._changes.get("selection", {}).get("policy", policy)
        name = self._compare.name
        if name in ("majority", "no-llm", *POLICIES, *(contender.name for contender in self._contenders)):
            name = f"./{name}"
        return [replace(Contender.named(policy, self._changed), name=name)]

    async def _run(self, contender: Contender, account: Account, on_progress: OnBilledProgress) -> Candidate:
        def advance() -> None:
            on_progress("decisions", min(next(self._done), self._total), self._total, account.bill())

        embedder = self._embedder(contender.settings.embedder)
        caller = account.caller(contender.settings)
        tune_process()
        runs = [await run(contender, split, embedder, caller, advance) for split in self._splits]
        return Candidate.of(contender, self._test, Run.of_all(runs))


def _contenders(policies: str, settings: Settings, splits: Sequence[Split]) -> list[Contender]:
    """Return the contenders that `--policies` names. Stop if one cannot be run on these splits."""
    usable = [name for name in POLICIES if name not in NEED_TRIALS or not splits[0].rehearsed]
    names = usable if policies == "all" else dict.fromkeys(name.strip() for name in policies.split(","))
    contenders = [Contender.named(name, settings) for name in names]
    for contender in contenders:
        if contender.policy not in usable:
            lack = "needs --train" if contender.policy in POLICIES else "is unknown"
            raise Stop(f"--policies: '{contender.policy}' {lack}. Choose from {', '.join(usable)}.")
        if not all(split.from_source(contender.source).pool for split in splits):
            sources = {vote.source for case in splits[0].pool for vote in case.votes if vote.source}
            listed = ", ".join(sorted(sources)) or "none"
            raise Stop(f"--policies: the pool has no labels for {contender.name}. Its sources: {listed}.")
    return contenders


def check_apart(out: Path, inputs: Iterable[Path | None]) -> None:
    """Stop if the report would overwrite an input. `deploy.toml` may be replaced, since it is often the `--config`."""
    written = {(out / name).resolve() for name in FILES if name != "deploy.toml"}
    clash = written & {path.resolve() for path in inputs if path}
    if clash:
        raise Stop(f"the report would take the place of {min(clash)}. Choose another --out.")
