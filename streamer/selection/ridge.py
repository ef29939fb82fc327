"""Ridge regression over sums that rows can join and leave.

Invariant: rows and rewards are fixed-point (see `embedding.vectors`), so the sums are exact, and depend only on
which rows are in them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np
from scipy.linalg import cho_solve, cholesky
from scipy.linalg.lapack import strtri

from streamer.embedding.vectors import Floats, snap
from streamer.settings.sections import Reward

REWARDS: tuple[Reward, ...] = get_args(Reward)
_STRIP = 128  # features. Common embedders have a multiple of it


@dataclass(frozen=True)
class Fit:
    theta: Floats
    factor: Floats  # lower Cholesky factor of A, in float32: half the time, and ample for a bonus
    rows: int

    def confidence(self, features: Floats) -> Floats:
        """√(xᵀA⁻¹x) for each row."""
        features, whitened = features.astype(np.float32, copy=False), np.zeros(features.shape, np.float32)
        for first, strip in self._whitening.items():
            columns = features[:, first : first + _STRIP]
            # A pair's candidates all have the same state, so one row stands for them there.
            whitened[:, first:] += (columns[:1] if (columns == columns[:1]).all() else columns) @ strip
        widths: Floats = np.sqrt(np.vecdot(whitened, whitened))
        return widths

    @cached_property
    def _whitening(self) -> dict[int, Floats]:
        """The factor's inverse, transposed, in strips that leave out its zeros. Unlike a solve, it frees the GIL."""
        inverse = strtri(self.factor, lower=True)[0].T
        return {first: inverse[first : first + _STRIP, first:].copy() for first in range(0, len(inverse), _STRIP)}


class Ridge:
    """Holds Σ x [x, r]ᵀ with a column for each kind of reward, so that no setting outdates a checkpoint."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.sums: Floats = np.zeros((size, size + len(REWARDS)))

    def add(self, rows: Floats, rewards: Floats, signs: Floats) -> None:
        """Rows with sign -1 are taken out. Raises ValueError, and changes nothing, on NaN."""
        both = snap(np.hstack([rows, rewards])).astype(np.float64)
        self.sums += (both[:, : self.size] * signs[:, None]).T @ both


def solve(sums: Floats, reward: Reward, prior: Floats, penalties: Floats, blocks: Sequence[slice], rows: int) -> Fit:
    """θ = θ₀ + A⁻¹ Σ x (r − x·θ₀), where A = diag(λ) + Σ x xᵀ with nothing outside the blocks."""
    size = len(prior)
    gram, moment = sums[:, :size], sums[:, size + REWARDS.index(reward)]
    matrix = np.diag(penalties)
    for block in blocks:
        matrix[block, block] += gram[block, block]
    factor = cholesky(matrix, lower=True, check_finite=False)
    theta = prior + cho_solve((factor, True), moment - gram @ prior, check_finite=False)
    return Fit(theta, factor.astype(np.float32, order="F"), rows)
