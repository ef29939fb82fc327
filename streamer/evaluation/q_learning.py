"""Q-learning over clusters of demonstrations.

An episode chooses one prompt's demonstrations, a label at a time. Each step picks a cluster, which supplies its
nearest unused member.
The only reward comes at the end. Q is linear in the pair's embedding, with a bias for each step.
"""

import random

import numpy as np
from sklearn.cluster import KMeans

from streamer.embedding.vectors import Floats, joined
from streamer.evidence.neighbourhood import Neighbourhood
from streamer.evidence.pool import Pool
from streamer.records.pairs import LABELS
from streamer.selection.policy import Belief, Pick

CLUSTERS = 50
_EPSILON = 0.2
_RATE = 0.1


class QLearning:
    def __init__(self, pool: Pool, per_label: int, seed: int) -> None:
        self.training = True
        self._pool = pool
        self._rng = random.Random(seed)
        self._steps = LABELS[::-1] * per_label
        vectors = self._snapshot()
        clusters = min(CLUSTERS, len(np.unique(vectors, axis=0)))
        self._kmeans = KMeans(clusters, n_init=1, random_state=seed).fit(vectors)
        self._clusters = self._kmeans.labels_
        # Untrained, it prefers the nearest cluster.
        self._weights = 0.5 * self._kmeans.cluster_centers_
        self._biases = np.full((len(self._steps), clusters), 0.3)
        self._episodes: dict[str, tuple[Floats, list[tuple[int, int]]]] = {}

    def select(self, neighbourhood: Neighbourhood, belief: Belief) -> list[Pick]:
        if len(self._members) != self._pool.sizes.total():
            self._clusters = self._kmeans.predict(self._snapshot())
        state = joined(neighbourhood.vectors)
        similarities = self._vectors @ state
        unused = ~np.isin(self._hashes, [neighbourhood.exclusion.pair_hash, *neighbourhood.exclusion.set_aside]) & (
            self._ids != neighbourhood.exclusion.id
        )
        picks, actions = [], []
        for step, label in enumerate(self._steps):
            eligible = unused & (self._labels == label)
            if not (open_clusters := np.unique(self._clusters[eligible]).tolist()):
                continue
            values = self._values(state, step)
            exploring = self.training and self._rng.random() < _EPSILON
            cluster = self._rng.choice(open_clusters) if exploring else max(open_clusters, key=values.__getitem__)
            member = self._members[np.where(eligible & (self._clusters == cluster), similarities, -2).argmax()]
            unused &= self._hashes != member.pair_hash
            picks.append(Pick(member, float(values[cluster])))
            actions.append((step, cluster))
        if self.training:
            self._episodes[neighbourhood.exclusion.id] = state, actions
        # In the order of the steps their labels would alternate, and a small model just continues that pattern.
        return sorted(picks, key=lambda pick: float(joined(self._pool.vectors([pick.member]))[0] @ state))

    def learn(self, event_id: str, reward: float) -> None:
        state, actions = self._episodes.pop(event_id)
        target = reward
        for step, cluster in reversed(actions):
            error = target - self._values(state, step)[cluster]
            self._weights[cluster] += _RATE * error * state
            self._biases[step, cluster] += _RATE * error
            target = self._values(state, step).max()

    def _values(self, state: Floats, step: int) -> Floats:
        values: Floats = self._weights @ state + self._biases[step]
        return values

    def _snapshot(self) -> Floats:
        self._members = [member for label in LABELS for member in self._pool.after(-1, label, -1)]
        self._labels = np.array([member.label for member in self._members])
        self._ids = np.array([member.id for member in self._members])
        self._hashes = np.array([member.pair_hash for member in self._members])
        self._vectors = joined(self._pool.vectors(self._members))
        return self._vectors
