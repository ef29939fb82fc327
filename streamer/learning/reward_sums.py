"""The sums that the bandit's weights, θ, are solved from.

Invariants:
- `_all` sums the rewards of every reference, and `_own` those of the present one. The other references' sums are the
  difference.
- The sums are exact, so removing a row undoes adding it.
"""

from collections.abc import Sequence

import numpy as np

from streamer.embedding.vectors import Floats
from streamer.learning.reward import RewardRow
from streamer.selection.ridge import Ridge

# Demonstrations affect another LLM or prompt differently. So the other references' rewards, taken together, weigh no
# more than this many of the present one's. They give the bandit a start, and are soon outweighed.
_MOST_WEIGHT_OF_OTHERS = 50


class RewardSums:
    def __init__(self, size: int, reference: str) -> None:
        self._reference = reference
        self._all = Ridge(size)
        self._own = Ridge(size)

    def add(self, reward_rows: Sequence[tuple[RewardRow, int]], *, own_only: bool = False) -> None:
        """Add or remove rows. Each comes with a direction: 1 adds it, and -1 removes it.

        Use `own_only` for rows that the sums over every reference already hold.
        """
        if not own_only:
            _add_to(self._all, reward_rows)
        _add_to(self._own, [(one, direction) for one, direction in reward_rows if one.reference == self._reference])

    def rows(self, intercept: int) -> int:
        """Return the number of rows. The intercept's feature is 1 in each, so the sum of its squares counts them."""
        return int(self._all.sums[intercept, intercept])

    def weighted(self, intercept: int) -> Floats:
        """Return the sums to solve: the present reference's in full, and the others' scaled down."""
        others = self._all.sums - self._own.sums
        other_rows = round(others[intercept, intercept])
        weight = min(1, _MOST_WEIGHT_OF_OTHERS / max(1, other_rows))
        sums: Floats = self._own.sums + weight * others
        return sums

    def to_bytes(self) -> bytes:
        return self._all.sums.tobytes() + self._own.sums.tobytes()

    def load(self, data: bytes, *, with_own: bool) -> None:
        """Add the sums that `to_bytes` saved. Set `with_own` only if they were saved under the present reference."""
        saved = np.frombuffer(data).reshape(-1, *self._all.sums.shape)
        self._all.sums += saved[0]
        if with_own:
            self._own.sums += saved[1]


def _add_to(ridge: Ridge, reward_rows: Sequence[tuple[RewardRow, int]]) -> None:
    if not reward_rows:
        return
    rows = np.array([one.row for one, _ in reward_rows])
    rewards = np.array([one.rewards for one, _ in reward_rows])
    directions = np.array([direction for _, direction in reward_rows])
    ridge.add(rows, rewards, directions)
