"""What an evaluation's figures come to: which policy to deploy, what each part adds, and what it costs."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from statistics import fmean
from typing import Any, get_args

from streamer.errors import Usage
from streamer.evaluation.cases import Case
from streamer.evaluation.experiment import Run
from streamer.evaluation.grades import grade_figures, judge_figures
from streamer.evaluation.guesses import answers_of
from streamer.evaluation.scores import Guess, accuracy_interval, of_irrelevant, paired_difference
from streamer.llm.cost import cost_of
from streamer.records.pairs import likelier
from streamer.settings import Settings
from streamer.settings.sections import PolicyName

_THRESHOLDS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_NEGLIGIBLE = 0.01
_WORTH_FINDING = 0.02
_POWER = (1.96 + 0.84) / 1.96  # how much wider than an interval's margin a gain must be, to show 4 times in 5
_CONFIDENT = 0.75
_MOST_DISAGREEMENTS = 50


class Verdict:
    def __init__(self, test: Sequence[Case], runs: Mapping[str, Run], settings: Settings) -> None:
        self._test, self._runs, self._settings = test, runs, settings
        self._answers = {name: answers_of(zip(test, run.test, strict=True)) for name, run in runs.items()}
        self.policy, self._reason = self._choose()

    def figures(self) -> dict[str, Any]:
        final = [guess for guess in self._answers[self.policy]["final"] if guess]
        calibration = self._gain((self.policy, "final"), (self.policy, "llm"))
        harms = calibration and calibration["high"] < 0 and self._settings.calibration.threshold == 0.5
        return {
            "policy": self.policy,
            "reason": self._reason,
            "accuracy": accuracy_interval(final),
            "irrelevant": of_irrelevant(final),
            "unanswered": sum(guess.label is None for guess in final),
            "gains": {
                "demonstrations": self._gain(("knn", "llm"), ("none", "llm")),
                "bandit": self._gain(("bandit", "llm"), ("knn", "llm")),
                "calibration": calibration if self._runs[self.policy].calibrated else None,
            },
            "calibrate": self._settings.calibration.enabled and not harms,
            "million_pairs": million_pairs(self._runs[self.policy], self._settings),
            "thresholds": [self._at(threshold, final) for threshold in _THRESHOLDS],
            "disagreements": self._disagreements(final),
            "grades": grade_figures(self._test, self._runs[self.policy].test, self._settings.scale),
            "judges": judge_figures(self._test, self._runs[self.policy].test),
        }

    def against(self, other: Run, settings: Settings) -> dict[str, Any]:
        """Another configuration's accuracy on the same pairs, less that of the chosen policy."""
        ours, theirs = self._answers[self.policy], answers_of(zip(self._test, other.test, strict=True))
        return {
            "accuracy": accuracy_interval([guess for guess in theirs["final"] if guess]),
            **{answer: _sized(theirs[answer], ours[answer]) for answer in ("llm", "final")},
            "million_pairs": million_pairs(other, settings),
        }

    def _choose(self) -> tuple[str, str | None]:
        """The configured policy, unless another is shown to be better, or no demonstrations to be as good."""
        deployable = [name for name in self._runs if name in get_args(PolicyName)] or list(self._runs)[:1]
        chosen = self._settings.selection.policy if self._settings.selection.policy in deployable else deployable[-1]
        gains = {name: gain for name in deployable if (gain := self._gain((name, "final"), (chosen, "final")))}
        if better := [name for name, gain in gains.items() if gain["low"] > 0]:
            return max(better, key=lambda name: gains[name]["difference"]), f"its final answers beat {chosen}'s"
        enough = len(self._test) >= 3 / _NEGLIGIBLE  # by the rule of three: fewer can all agree by chance
        if enough and chosen != "none" and "none" in gains and gains["none"]["low"] > -_NEGLIGIBLE:
            return "none", "prompts with no examples do as well, and cost less"
        return chosen, None

    def _gain(self, ours: tuple[str, str], theirs: tuple[str, str]) -> dict[str, Any] | None:
        if ours[0] not in self._answers or theirs[0] not in self._answers:
            return None
        return _sized(self._answers[ours[0]][ours[1]], self._answers[theirs[0]][theirs[1]])

    def _at(self, threshold: float, final: Sequence[Guess]) -> dict[str, float | None]:
        moved = [g if g.probability is None else g._replace(label=likelier(g.probability, threshold)) for g in final]
        return {"threshold": threshold, "accuracy": fmean(guess.right for guess in moved), **of_irrelevant(moved)}

    def _disagreements(self, final: Sequence[Guess]) -> list[dict[str, Any]]:
        found = [
            {
                "event_id": case.given_id,
                "query": case.event.pair.query,
                "ad": case.event.pair.ad,
                "expert": case.grade or case.truth,
                "reason": decision.llm.reason if decision and decision.llm else None,
                "confidence": 1 - guess.probability if case.truth == "relevant" else guess.probability,
            }
            for case, guess, decision in zip(self._test, final, self._runs[self.policy].test, strict=True)
            if not guess.right and guess.probability is not None and abs(guess.probability - 0.5) >= _CONFIDENT - 0.5
        ]
        return sorted(found, key=itemgetter("confidence"), reverse=True)[:_MOST_DISAGREEMENTS]


def _sized(ours: Sequence[Guess | None], theirs: Sequence[Guess | None]) -> dict[str, Any] | None:
    """A paired difference, what it shows, and if nothing, how many scored pairs would show one of its size."""
    if not (gap := paired_difference(ours, theirs)):
        return None
    margin = gap["high"] - gap["difference"]
    if gap["low"] > 0 or gap["high"] < 0:
        return gap | {"finding": "gain" if gap["low"] > 0 else "loss"}
    if max(gap["high"], -gap["low"]) <= _NEGLIGIBLE:
        return gap | {"finding": "none"}
    needed = len(ours) * (_POWER * margin / max(abs(gap["difference"]), min(margin, _WORTH_FINDING))) ** 2
    return gap | {"finding": "unclear", "pairs_needed": int(float(f"{needed:.2g}"))}


def million_pairs(run: Run, settings: Settings) -> dict[str, Any]:
    usages = [decision.llm.usage for decision in run.test if decision and decision.llm] or [Usage()]
    scale = 1e6 / len(run.test)
    usage = Usage(*(round(scale * sum(counts)) for counts in zip(*usages, strict=True)))._replace(cached_tokens=0)
    return cost_of(settings, round(scale * len(usages)), usage)._asdict()
