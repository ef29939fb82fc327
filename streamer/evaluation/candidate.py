"""Settings that could be recommended, together with the answers that they gave."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, get_args

from streamer.errors import Usage
from streamer.evaluation.cases import Case
from streamer.evaluation.experiment import Contender, Run
from streamer.evaluation.guesses import answers_of, guess_of
from streamer.evaluation.scores import Guess
from streamer.evidence.calibration import Calibrator
from streamer.evidence.grading import Grader
from streamer.llm.cost import cost_of
from streamer.records.decisions import Decision
from streamer.settings import Settings
from streamer.settings.sections import PolicyName


@dataclass(frozen=True)
class Candidate:
    """One configuration, and its run on the scored pairs."""

    name: str  # of its row in the report, and of its columns in `pairs.csv`
    policy: str  # as `--policies` spells it
    settings: Settings  # as they would be deployed
    test: Sequence[Case]
    run: Run
    with_calibration: "Candidate | None" = None  # the candidate that this was made from, by turning calibration off

    @classmethod
    def of(cls, contender: Contender, test: Sequence[Case], run: Run) -> Self:
        policy = f"{contender.policy}@{contender.source}" if contender.source else contender.policy
        return cls(contender.name, policy, contender.deployed, test, run)

    @property
    def is_deployable(self) -> bool:
        """Whether a worker can run its policy. The others exist only in `evaluate`."""
        return self.policy in get_args(PolicyName)

    @cached_property
    def final(self) -> list[Guess]:
        return [guess_of(case, decision) for case, decision in zip(self.test, self.run.test, strict=True)]

    @cached_property
    def llm(self) -> Sequence[Guess | None]:
        """The LLM's own answers, with None where it was not asked."""
        return answers_of(zip(self.test, self.run.test, strict=True))["llm"]

    @property
    def unanswered(self) -> int:
        return sum(decision is None for decision in self.run.test)

    def without_calibration(self) -> Self:
        """Return this candidate with `calibration.enabled = false`. Its prompts are the same, so nothing is asked."""
        settings = self.settings.changed(calibration={"enabled": False})
        decisions = [decision and _uncalibrated(decision, settings) for decision in self.run.test]
        run = replace(self.run, test=decisions, calibrated=False)
        return replace(self, name=f"{self.name}-uncalibrated", settings=settings, run=run, with_calibration=self)

    def million_pairs(self) -> dict[str, Any]:
        """Return the cost of a million pairs. A pair with no answer is priced as an average call, and not as free."""
        usages = [decision.llm.usage for decision in self.run.test if decision and decision.llm]
        calls = 1e6 * (len(usages) + self.unanswered) / len(self.test)
        if not usages:
            cost = cost_of(self.settings, round(calls), Usage())
            return (cost._replace(price=None) if calls else cost)._asdict()
        prompt_tokens = calls * sum(usage.prompt_tokens for usage in usages) / len(usages)
        completion_tokens = calls * sum(usage.completion_tokens for usage in usages) / len(usages)
        return cost_of(self.settings, round(calls), Usage(round(prompt_tokens), round(completion_tokens)))._asdict()


def _uncalibrated(decision: Decision, settings: Settings) -> Decision:
    """Return the decision that the engine makes of the same answer when no calibrator is fitted."""
    if not decision.llm:
        return decision
    label, probability = Calibrator().verdict(decision.llm, decision.evidence, settings.calibration.threshold)
    changes: dict[str, Any] = {"label": label, "probability": probability, "calibrated": False}
    if settings.scale:
        grader = Grader(settings.scale)
        grade, chances = grader.grade(label, probability, grader.odds(decision.evidence, decision.llm))
        changes |= {"grade": grade, "grade_probabilities": chances}
    return decision.model_copy(update=changes)
