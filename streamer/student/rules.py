"""For one kind of query: how a student's signals make a label, and how sure of it the student must be."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from streamer.evidence.grading import about_the_side
from streamer.evidence.logistic import Logistic, fit_ridge
from streamer.records.decisions import Evidence, QueryKind
from streamer.records.events import Record
from streamer.records.pairs import Label, likelier
from streamer.student.bounds import widest_cut
from streamer.student.model import Signals
from streamer.student.votes import Keys

CONFIDENCE = 0.975  # for each kind, so that both hold together at 95%
_FEWEST_NEW_QUERIES = 30
_OF_THE_PAIR_ALONE = ("cosine", "overlap")
_SIDE_MARGIN = 1e-4


def rule_inputs(signals: Signals, evidence: Evidence) -> Evidence:
    """A query that only stands in for a new one may have experts' labels, so new ones go without those."""
    return signals.values | (
        about_the_side(evidence) if signals.kind == "met" else {n: evidence[n] for n in _OF_THE_PAIR_ALONE}
    )


class Rule(Record):
    combiner: Logistic  # gives the chance that the reference is `relevant`. The smaller side of that is the doubt
    limit: float  # of the doubt
    doubt_per_event: float  # what the sure pairs' doubts came to, over all the checks
    mean_doubt: float
    mean_probabilities: tuple[float, float]  # of the references that were irrelevant, and relevant
    checks: int
    sure_share: float
    disagreement: float
    bound: float

    def judge(self, inputs: Evidence, threshold: float) -> tuple[Label, float, float]:
        """The label, the doubt, and the probability that the reference is expected to have."""
        chance, (low, high) = self.combiner(inputs), self.mean_probabilities
        expected = low + chance * (high - low)
        on_its_side = max(expected, threshold) if chance >= 0.5 else min(expected, threshold * (1 - _SIDE_MARGIN))
        return likelier(chance), min(chance, 1 - chance), on_its_side


class Validation:
    """Checks of one kind that the network was not trained on, each scored by a combiner that was fitted without it."""

    def __init__(
        self, kind: QueryKind, inputs: Sequence[Evidence], references: Sequence[tuple[Label, float]], queries: Keys
    ) -> None:
        names = sorted(inputs[-1])
        design = np.array([[*(row.get(name, 0.0) for name in names), 1] for row in inputs])
        relevant = np.array([label == "relevant" for label, _ in references], float)
        weights, losses = fit_ridge(design, relevant, np.ones(design.shape[1]))
        self._combiner = Logistic(dict(zip(names, weights[:-1].tolist(), strict=True)), float(weights[-1]))
        agreeing = np.exp(-losses)
        self.doubts, self.wrong = np.minimum(agreeing, 1 - agreeing), agreeing <= 0.5
        self._references = references
        # The next event of a query that was met is one more draw from these queries. That of a new one is not.
        self._clusters = np.unique(queries, return_inverse=True)[1] if kind == "new" else None

    def rule(self, promise: float) -> Rule | None:
        if self._clusters is not None and self._clusters.max() + 1 < _FEWEST_NEW_QUERIES:
            return None
        if not (cut := widest_cut(self.doubts, self.wrong, promise, CONFIDENCE, self._clusters)):
            return None
        sure = self.doubts < cut.limit
        return Rule(
            combiner=self._combiner,
            limit=min(cut.limit, 0.5),
            doubt_per_event=float((self.doubts * sure).mean()),
            mean_doubt=float(self.doubts.mean()),
            mean_probabilities=(self._mean_probability("irrelevant"), self._mean_probability("relevant")),
            checks=len(sure),
            sure_share=float(sure.mean()),
            disagreement=cut.disagreement,
            bound=cut.bound,
        )

    def _mean_probability(self, side: Label) -> float:
        return fmean([probability for label, probability in self._references if label == side] or [side == "relevant"])
