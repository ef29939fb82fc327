"""What one record of the log contributes to the model."""

from typing import NamedTuple

from streamer.embedding.vectors import Floats, unpack
from streamer.evidence.calibration import Outcome, answer_inputs
from streamer.learning.quality import ScoredDecision
from streamer.learning.updates import Rehearsal, Trial, Update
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
    if trial.policy.line not in (None, update.line):
        return "scale_changed"
    if trial.decided_by != "llm":
        return "not_decided_by_llm"
    if trial.shown is None:
        return "demonstration_changed"
    return None if trial.shown else "no_demonstrations"


def valid_rehearsal(update: Update) -> Rehearsal | None:
    """It lapses with its label, pair or scale, and gives way to a real decision by the same LLM and prompt."""
    rehearsal, trial = update.rehearsal, update.trial
    if not (rehearsal and update.judgment.label and update.pair and update.pair.hash == rehearsal.pair_hash):
        return None
    if rehearsal.line not in (None, update.line):
        return None
    real = trial and trial.review != "uncertain" and judged(update)
    return None if real and rehearsal.prompt_key in (None, real[0].prompt_key) else rehearsal


def reward_rows(update: Update) -> list[RewardRow]:
    trial, truth = None if skip_reason(update) else update.trial, update.judgment.label
    return [
        RewardRow(Features.with_sign(unpack(one.features), sign(truth)), rewards(one.llm, truth), one.llm.prompt_key)
        for one in (trial, valid_rehearsal(update))
        if one and one.llm and one.features and truth
    ]


def outcome_of(update: Update, asked: Trial | Rehearsal) -> Outcome:
    relevant, llm = update.judgment.label == "relevant", asked.llm
    stamp = update.trial and update.trial.student
    # A rehearsal takes the place of the call that a student spared, and otherwise was no matter of chance.
    chance = stamp.ask_chance if stamp and (asked is update.trial or not stamp.check) else 1.0
    key, answer = (llm.prompt_key, answer_inputs(llm)) if llm else (None, {})
    served = asked.grade if isinstance(asked, Trial) else None
    return Outcome(relevant, asked.evidence, key, answer, chance, update.judgment.grade, served)


def scored_trial(update: Update) -> Trial | None:
    """The decision, if it was the model's own and was about what the experts judged."""
    trial, pair = update.trial, update.pair
    if not (trial and pair) or trial.decided_by == "expert" or trial.pair.hash != pair.hash:
        return None
    return trial if trial.policy.line in (None, update.line) else None


def judged(update: Update) -> tuple[Outcome, ScoredDecision] | None:
    """What a labelled decision tells the calibrator, and the accuracy figures."""
    trial, truth = scored_trial(update), update.judgment.label
    if not (trial and truth):
        return None
    if trial.policy.generation != update.generation:
        return None  # its evidence is on another embedder's scale
    outcome, llm_right = outcome_of(update, trial), trial.llm.label == truth if trial.llm else None
    right = trial.label == truth
    return outcome, ScoredDecision(outcome.relevant, trial.probability, right, llm_right, trial.locale, trial.review)


def tallies(update: Update) -> list[str]:
    """The counts that this record adds one to."""
    if not update.judgment.label:
        return ["tied" if update.is_tied else "retracted"]
    rehearsed = ["rehearsed"] if (rehearsal := valid_rehearsal(update)) and rehearsal.llm else []
    if not update.trial:
        return ["seeded" if update.pair else "waiting", *rehearsed]
    return [skip_reason(update) or "rewarded", *rehearsed]
