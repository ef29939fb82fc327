"""What one record of the log contributes to the model."""

from collections.abc import Iterator
from typing import NamedTuple

from streamer.embedding.vectors import Floats, unpack
from streamer.evidence.calibration import Outcome, answer_inputs
from streamer.learning.quality import ScoredDecision
from streamer.learning.updates import Rehearsal, Trial, Update
from streamer.records.decisions import Answer, SkipReason
from streamer.records.judges import agreement_tallies, under
from streamer.records.pairs import Label, sign
from streamer.records.scale import Scale
from streamer.selection.features import Features


class RewardRow(NamedTuple):
    """One training example for the bandit: a prompt's features, and the continuous and discrete rewards it earned."""

    row: Floats
    rewards: tuple[float, float]
    reference: str | None


def rewards(answer: Answer, truth: Label) -> tuple[float, float]:
    """Return the continuous reward, which is the probability given to the expert's label, and the discrete one."""
    matched = float(answer.label == truth)
    if answer.probability is None:
        return matched, matched
    probability_of_truth = answer.probability if truth == "relevant" else 1 - answer.probability
    return probability_of_truth, matched


def skip_reason(update: Update) -> SkipReason | None:
    """Return why a labelled decision earns no reward, if it earns none."""
    trial = update.trial
    pair = update.pair
    if not trial or not pair or not update.judgment.label:
        return None
    if pair.hash != trial.pair.hash:
        return "pair_changed"
    if _has_scale_changed(update, trial.policy.scale_split_key):
        return "scale_changed"
    if trial.decided_by != "llm":
        return "not_decided_by_llm"
    if trial.shown is None:
        return "demonstration_changed"
    return None if trial.shown else "no_demonstrations"


def _has_scale_changed(update: Update, split_key_then: str | None) -> bool:
    """Return whether the scale's split into relevant and irrelevant grades has changed since an answer was given."""
    return split_key_then not in (None, update.scale_split_key)


def valid_rehearsals(update: Update) -> list[Rehearsal]:
    """Return the rehearsals that still count.

    A rehearsal stops counting if the record loses its label, or if its pair or the scale changes. It also gives way to
    a real decision that tells the model as much: any decision replaces a rehearsal that has only evidence, and the
    LLM's decision replaces a rehearsal under the same reference. A decision reviewed as uncertain replaces neither.
    """
    pair = update.pair
    if not (update.rehearsals and update.judgment.label and pair):
        return []
    is_fair = update.trial and update.trial.review != "uncertain"
    real = judged(update) if is_fair else None
    replaced_references: tuple[str | None, ...] = ()
    if real:
        real_outcome, _ = real
        replaced_references = (None, real_outcome.reference)
    return [
        one
        for one in update.rehearsals
        if one.pair_hash == pair.hash
        and one.reference not in replaced_references
        and not _has_scale_changed(update, one.scale_split_key)
    ]


def reward_rows(update: Update) -> list[RewardRow]:
    """Return what the bandit learns from this record: a row for its decision, and one for each rehearsal."""
    truth = update.judgment.label
    trial = None if skip_reason(update) else update.trial
    return [
        RewardRow(Features.with_sign(unpack(one.features), sign(truth)), rewards(one.llm, truth), one.reference)
        for one in (trial, *valid_rehearsals(update))
        if one and one.llm and one.features and truth
    ]


def outcome_of(update: Update, asked: Trial | Rehearsal) -> Outcome:
    return Outcome(
        relevant=update.judgment.label == "relevant",
        evidence=asked.evidence,
        reference=asked.reference if asked.llm else None,
        answer=answer_inputs(asked.llm) if asked.llm else {},
        ask_chance=_ask_chance(update, asked),
        grade=update.judgment.grade,
        served_grade=asked.grade if isinstance(asked, Trial) else None,
    )


def _ask_chance(update: Update, asked: Trial | Rehearsal) -> float:
    """Return the chance that the student left this pair to the LLM.

    The rehearsal of a student's decision stands in for the call that was skipped, so it has that call's chance. For any
    other rehearsal the chance is 1.
    """
    stamp = update.trial and update.trial.student
    if not stamp or (isinstance(asked, Rehearsal) and stamp.check):
        return 1.0
    return stamp.ask_chance


def scored_trial(update: Update) -> Trial | None:
    """Return the record's decision if it can be scored against the experts' label.

    It cannot if it only repeated an expert's label, or if the pair or the scale has changed since.
    """
    trial = update.trial
    pair = update.pair
    if not (trial and pair) or trial.decided_by == "expert" or trial.pair.hash != pair.hash:
        return None
    return None if _has_scale_changed(update, trial.policy.scale_split_key) else trial


def judged(update: Update) -> tuple[Outcome, ScoredDecision] | None:
    """Return a labelled decision as an outcome for the calibrator, and as a score for the accuracy figures."""
    trial = scored_trial(update)
    truth = update.judgment.label
    if not (trial and truth):
        return None
    if trial.policy.generation != update.generation:
        return None  # Its evidence came from another embedder, and cannot be compared with this one's.
    outcome = outcome_of(update, trial)
    final_right = trial.label == truth
    llm_right = trial.llm.label == truth if trial.llm else None
    scored = ScoredDecision(outcome.relevant, trial.probability, final_right, llm_right, trial.locale, trial.review)
    return outcome, scored


def tallies(update: Update) -> list[str]:
    """Return the names of the counts that this record adds one to."""
    if not update.judgment.label:
        return ["tied" if update.is_tied else "retracted"]
    rehearsed = ["rehearsed"] if any(one.llm for one in valid_rehearsals(update)) else []
    if not update.trial:
        return ["seeded" if update.pair else "waiting", *rehearsed]
    return [skip_reason(update) or "rewarded", *rehearsed]


def judge_tallies(record: Update, scale: Scale) -> Iterator[tuple[str, int]]:
    """Return what this record adds to the counts of how often judges agree, with each other and with the model."""
    trial = scored_trial(record)
    model_label = trial.label if trial and trial.review != "uncertain" else None
    return agreement_tallies([under(scale, one) for one in record.standing], model_label)
