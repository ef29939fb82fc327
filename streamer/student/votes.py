"""What the answered pairs nearest to a pair say about it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamer.embedding.vectors import Floats
from streamer.records.pairs import Pair, digest, normalise

Keys = NDArray[np.uint64]

_NEIGHBOURS = 32
_BATCH = 64
_FAR = 2  # of the 3 that twice the queries' cosine and the ads' come to for the same pair
# How fast a neighbour's weight falls as its query and its ad differ, and the weight of having no opinion.
_VOTES = {"same_query": (10, 0, 1), "close": (10, 4, 0.1), "same_ad": (3, 10, 0.05)}
NAMES = (*(f"{name}_answers" for name in _VOTES), "nearest_answer")


def keys_of(texts: Iterable[str]) -> Keys:
    """A published student holds hashes, and no user's text."""
    return np.array([int(digest(text), 16) for text in texts], np.uint64)


def query_keys(pairs: Iterable[Pair]) -> Keys:
    return keys_of(normalise(pair.query) for pair in pairs)


@dataclass(frozen=True)
class Voters:
    ids: Keys
    queries: Keys
    vectors: Floats  # all the queries', and then all the ads'
    sides: Floats  # from -1, surely irrelevant, to 1

    def votes(self, vectors: Floats, own_ids: Keys | None = None, own_queries: Keys | None = None) -> Floats:
        """A row of `NAMES` for each pair. Voters that have the pair's own id, or its own query, are left out."""
        rows: list[Floats] = [np.empty((0, len(NAMES)))]
        for batch in (slice(first, first + _BATCH) for first in range(0, len(vectors), _BATCH)):
            queries, ads = vectors[batch].swapaxes(0, 1) @ self.vectors.swapaxes(1, 2)
            for own, theirs in ((own_ids, self.ids), (own_queries, self.queries)):
                if own is not None:
                    queries[own[batch, None] == theirs] = -9
            count = min(_NEIGHBOURS, len(self.ids))
            nearest = np.argpartition(2 * queries + ads, -count)[:, -count:]
            similarities = (np.take_along_axis(part, nearest, 1) for part in (queries, ads))
            rows.append(self._weigh(self.sides[nearest], *similarities))
        return np.concatenate(rows)

    def _weigh(self, sides: Floats, queries: Floats, ads: Floats) -> Floats:
        votes = []
        for by_query, by_ad, prior in _VOTES.values():
            weights = np.exp(by_query * (queries - 1) + by_ad * (ads - 1))
            votes.append(np.vecdot(weights, sides) / (weights.sum(axis=1) + prior))
        relevant, irrelevant = (
            np.max(2 * queries + ads, 1, where=side, initial=_FAR) for side in (sides > 0, sides <= 0)
        )
        return np.column_stack([*votes, 5 * (relevant - irrelevant)])
