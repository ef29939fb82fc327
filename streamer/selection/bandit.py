"""ICL-Bandit: one linear model of the reward for all demonstrations, scored with a confidence bound."""

import numpy as np

from streamer.events import LABELS
from streamer.selection.features import Features
from streamer.selection.policy import Belief, Pick, best_last
from streamer.selection.pool import Member, Pool, distinct
from streamer.selection.situation import Candidates, Situation
from streamer.settings import BanditSettings


class Bandit:
    def __init__(self, pool: Pool, per_label: int, settings: BanditSettings) -> None:
        self._pool = pool
        self._per_label = per_label
        self._settings = settings
        self._features = Features(pool.dimension)

    def select(self, situation: Situation, belief: Belief) -> list[Pick]:
        members, candidates = situation.shortlist, situation.candidates
        if self._settings.pool_wide:
            members = distinct(members + self._best_of_pool(situation, belief), situation.own)
            candidates = Candidates.of(members, self._pool)
        rows = self._features.rows(situation.vectors, situation.evidence, candidates, belief.lean)
        bonuses = np.zeros(len(rows))
        if belief.explore and members:
            bonuses += self._settings.alpha * belief.fit.confidence(rows)
        scores = rows @ belief.fit.theta + bonuses
        return best_last(map(Pick, members, scores.tolist(), bonuses.tolist()), self._per_label)

    def _best_of_pool(self, situation: Situation, belief: Belief) -> list[Member]:
        direction = self._features.best_direction(belief.fit.theta, situation.vectors)[None]
        return [
            member
            for label in LABELS
            for member in self._pool.nearest(label, direction, [situation.own], self._per_label)[0]
        ]
