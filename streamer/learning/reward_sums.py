"""The sums behind θ, with the rewards of the present reference kept apart from the rest."""

from collections.abc import Sequence

import numpy as np

from streamer.embedding.vectors import Floats
from streamer.learning.reward import RewardRow
from streamer.selection.ridge import Ridge

# Another LLM is swayed differently. Its rewards make a good start, and soon give way.
_MOST_WEIGHT_OF_OTHERS = 50


class RewardSums:
    def __init__(self, size: int, reference: str) -> None:
        self._reference = reference
        self._all, self._own = Ridge(size), Ridge(size)

    def add(self, reward_rows: Sequence[tuple[RewardRow, int]], *, own_only: bool = False) -> None:
        """Each comes with 1 to put it in, or -1 to take it out."""
        own = [
            (reward_row, direction) for reward_row, direction in reward_rows if reward_row.reference == self._reference
        ]
        for ridge, part in ((self._all, () if own_only else reward_rows), (self._own, own)):
            if part:
                rows, rewards, directions = zip(*((one.row, one.rewards, way) for one, way in part), strict=True)
                ridge.add(np.array(rows), np.array(rewards), np.array(directions))

    def rows(self, intercept: int) -> int:
        """The intercept's feature is 1 in every row, so its square counts them."""
        return int(self._all.sums[intercept, intercept])

    def weighted(self, intercept: int) -> Floats:
        others = self._all.sums - self._own.sums
        weight = min(1, _MOST_WEIGHT_OF_OTHERS / max(1, round(others[intercept, intercept])))
        sums: Floats = self._own.sums + weight * others
        return sums

    def to_bytes(self) -> bytes:
        return self._all.sums.tobytes() + self._own.sums.tobytes()

    def load(self, data: bytes, *, with_own: bool) -> None:
        saved = np.frombuffer(data).reshape(-1, *self._all.sums.shape)
        self._all.sums += saved[0]
        if with_own:
            self._own.sums += saved[1]
