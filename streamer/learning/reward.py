"""What one record of the log contributes to the model."""

from typing import NamedTuple

from streamer.embedding.vectors import Floats, unpack
from streamer.evidence.calibration import Outcome, answer_inputs
from streamer.learning.quality import ScoredDecision
from streamer.learning.updates import Update
from streamer.records.decisions import Answer, SkipReason
from streamer.records.pairs import Label, sign
from streamer.selection.features import Features


class RewardRow(NamedTuple):
    row: Floats
    rewards: tuple[float, float]
    prompt_key: str


def rewards(answer: Answer, truth: Label) -> tuple[float, float]:
    """Continuous, then discrete. The first is the probability given to the *expert's* label."""
    matched = float(answer.label == truth)
    if answer.probability is None:
        return matched, matched
    return answer.probability if truth == "relevant" else 1 - answer.probability, matched


def skip_reason(update: Update) -> SkipReason | None:
    """Why a labelled decision earns no reward."""
    trial, pair = update.trial, update.pair
    if not trial or not pair or not update.judgment.label:
        return None
    if pair.hash != trial.pair.hash:
        return "pair_changed"
    if trial.decided_by != "llm":
        return "not_decided_by_llm"
    if trial.shown is None:
        return "demonstration_changed"
    return None if trial.shown else "no_demonstrations"


def reward_row(update: Update) -> RewardRow | None:
    trial, truth = update.trial, update.judgment.label
    if not (trial and trial.llm and trial.features and truth) or skip_reason(update):
        return None
    row = Features.with_sign(unpack(trial.features), sign(truth))
    return RewardRow(row, rewards(trial.llm, truth), trial.llm.prompt_key)


def judged(update: Update) -> tuple[Outcome, ScoredDecision] | None:
    """What a labelled decision tells the calibrator, and the accuracy figures."""
    trial, truth = update.trial, update.judgment.label
    if not (trial and truth) or trial.decided_by == "expert" or skip_reason(update) == "pair_changed":
        return None
    if trial.policy.generation != update.generation:
        return None  # its evidence is on another embedder's scale
    relevant, llm = truth == "relevant", trial.llm
    prompt_key, inputs = (llm.prompt_key, answer_inputs(llm)) if llm else (None, {})
    llm_right = llm.label == truth if llm else None
    return (
        Outcome(relevant, trial.evidence, prompt_key, inputs),
        ScoredDecision(relevant, trial.probability, trial.label == truth, llm_right, trial.locale, trial.review),
    )


def tallies(update: Update) -> list[str]:
    """The counts that this record adds one to."""
    if not update.judgment.label:
        return ["retracted"]
    if not update.trial:
        return ["seeded" if update.pair else "waiting"]
    return [skip_reason(update) or "rewarded"]
