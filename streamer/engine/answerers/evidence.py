"""Labels a pair by its evidence alone, where experts' labels show that to be within `skip.error_rate`."""

from collections.abc import Sequence
from typing import NamedTuple

from streamer.engine.answerers.answerer import Answerer, Pass, Question, Verdict
from streamer.records.pairs import centred, in_share, likelier


class EvidenceAnswer(NamedTuple):
    probability: float

    def verdict(self, question: Question, threshold: float) -> Verdict:
        return Verdict(
            "pool",
            likelier(self.probability, threshold),
            self.probability,
            calibrated=True,
            review_probability=centred(self.probability, threshold),
        )


class EvidenceAlone(Answerer):
    def answer(self, questions: Sequence[Question]) -> list[EvidenceAnswer | Pass]:
        return [self._answer(question) for question in questions]

    def _answer(self, question: Question) -> EvidenceAnswer | Pass:
        probability = question.model.calibrator.instead_of_asking(question.evidence)
        if probability is None:
            return Pass()
        # Some sure pairs are asked anyway, or the calibrator would never meet one.
        is_check = in_share(question.event.event_id, "check", self.context.settings.skip.check_share)
        return Pass() if is_check else EvidenceAnswer(probability)
