"""The last answerer. It writes the prompt for each pair that the others passed on, and the pipeline makes the call."""

import math
from typing import NamedTuple

from streamer.engine.answerers.answerer import Context, Question, Selection, Verdict
from streamer.llm.prompt import Prompt, wording_for
from streamer.records.decisions import Answer
from streamer.records.pairs import centred, in_share
from streamer.selection.baselines import Nearest
from streamer.selection.catalogue import make_policy
from streamer.selection.policy import Belief, Policy

NamedPolicy = tuple[str, Policy]


class CallToMake(NamedTuple):
    prompt: Prompt
    selection: Selection


class LlmAnswer(NamedTuple):
    answer: Answer
    selection: Selection

    def verdict(self, question: Question, threshold: float) -> Verdict:
        model = question.model
        label, probability = model.calibrator.verdict(self.answer, question.evidence, threshold)
        review_probability = centred(probability, threshold)
        if self.answer.probability is None and not model.is_calibrated:
            # A label with no probability is uncertain if the evidence is against it.
            review_probability = (probability + _from_evidence(question)) / 2
        return Verdict(
            "llm",
            label,
            probability,
            model.is_calibrated,
            review_probability,
            llm=self.answer,
            selection=self.selection,
        )


def _from_evidence(question: Question) -> float:
    """Before a model of the evidence is fitted, the neighbours' votes are good enough to rank by."""
    calibrator, evidence = question.model.calibrator, question.evidence
    if calibrator.without_llm:
        return calibrator.before_asking(evidence)
    return (1 + math.tanh(evidence["close_vote"] + 5 * evidence["neighbour_vote"])) / 2


class Prompter:
    """Chooses a pair's demonstrations, by the configured policy or by the control's. It is for one thread."""

    def __init__(self, context: Context, rival: NamedPolicy | None = None) -> None:
        """An evaluation can give a `rival` to take the configured policy's place."""
        settings = context.settings
        self.policy_name, self._policy = rival or (
            settings.selection.policy,
            make_policy(settings, context.replica.pool),
        )
        self._settings = settings
        self._wording = wording_for(settings)
        self._control = Nearest(settings.selection.per_label)

    def call_for(self, question: Question) -> CallToMake:
        selection = self._arm(question)
        policy = self._policy if selection.policy == self.policy_name else self._control
        expected_sign = 2 * question.model.calibrator.before_asking(question.evidence) - 1
        picks = policy.select(question.neighbourhood, Belief(question.model.fit, expected_sign, selection.explored))
        prompt = self._wording.prompt(question.event.pair, [pick.member.judged for pick in picks])
        return CallToMake(prompt, selection._replace(picks=picks))

    def without_demonstrations(self, question: Question) -> CallToMake:
        return CallToMake(self._wording.prompt(question.event.pair), self._arm(question))

    def _arm(self, question: Question) -> Selection:
        """Choose between the bandit and its control, and whether to explore."""
        explores = self._explores(question)
        if question.request.rehearsal:
            return Selection(self.policy_name, explores)
        if self.policy_name != "bandit":
            return Selection(self.policy_name)
        share = self._settings.control.share
        if not share:
            return Selection("bandit", explores)
        event_id, comparison = question.event.event_id, question.model.comparison
        # During a fallback the bandit still serves the exploring events and another share, so that it can recover.
        is_on_trial = explores or in_share(event_id, "trial", share)
        if in_share(event_id, "control", share) or (comparison.fallback and not is_on_trial):
            return Selection("knn", round=comparison.round)
        return Selection("bandit", explores, comparison.round)

    def _explores(self, question: Question) -> bool:
        """Not before the first reward: until then the confidence term is no more than a feature's length."""
        has_rewards = question.model.fit.rows > 0
        return has_rewards and in_share(question.event.event_id, "explore", self._settings.bandit.explore_share)
