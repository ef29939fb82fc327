"""The bandit's fair rival: it uses the evidence as the bandit does, and learns nothing from rewards."""

from dataclasses import dataclass

from streamer.evidence.neighbourhood import Neighbourhood
from streamer.records.pairs import sign
from streamer.selection.baselines import Nearest
from streamer.selection.policy import Belief, Pick


@dataclass(frozen=True)
class OrderedByEvidence:
    """KNN's demonstrations, with those of the label that the evidence favours next to the question."""

    per_label: int

    def select(self, neighbourhood: Neighbourhood, belief: Belief) -> list[Pick]:
        picks = Nearest(self.per_label).select(neighbourhood, belief)
        return sorted(picks, key=lambda pick: sign(pick.member.label) * belief.expected_sign)
