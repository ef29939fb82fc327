"""Prediction-powered inference for a share, with an interval that holds where audits or errors are few.

The estimate is the audits' mean, moved by how far the model's mean over all rows is from its mean over the audited.
The weight of that move is the audits' own regression slope, as in PPI++ (Angelopoulos et al., 2023), so a useless model
moves nothing. The interval is Agresti and Coull's, for the number of plain audits that would be as precise.
"""

import math
from typing import NamedTuple

import numpy as np

from streamer.embedding.vectors import Floats

_Z = 1.959964
_ASSUMED_ERRORS = 1.5  # on top of those seen, since a small audit can miss the model's mistakes by chance


class Estimate(NamedTuple):
    share: float
    low: float
    high: float
    worth: float  # in audits with no model


class Audits(NamedTuple):
    irrelevant: Floats  # 1 or 0, says the expert
    predicted: Floats
    weights: Floats  # all 1, unless rows have weights that the draw took no account of


def estimate(predicted_mean: float, audits: Audits, weight_efficiency: float = 1.0) -> Estimate:
    """`weight_efficiency` is Kish's over all the rows, since a uniform audit mostly misses the heaviest."""
    truths, predicted, weights = audits
    if not weights.sum():
        return Estimate(predicted_mean, 0, 1, 0)
    weights = weights / weights.sum()
    size = min(1 / (weights @ weights), weight_efficiency * len(truths))
    share, worth = float(weights @ truths), size
    centred, shift = predicted - weights @ predicted, predicted_mean - weights @ predicted
    if size > 2 and (spread := weights @ centred**2) > 1e-12:
        slope = max(0.0, weights @ (centred * truths) / spread)
        residual = (size * weights @ (truths - share - slope * centred) ** 2 + _ASSUMED_ERRORS) / (size - 2)
        corrected = min(max(share + slope * shift, 0), 1)
        if (assisted := size * corrected * (1 - corrected) / (residual * (1 + shift**2 / spread))) > size:
            share, worth = float(corrected), assisted
    centre = (share * worth + _Z**2 / 2) / (worth + _Z**2)
    margin = _Z * math.sqrt(centre * (1 - centre) / (worth + _Z**2))
    return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin), float(worth))


def kish_efficiency(weights: Floats) -> float:
    return float(np.mean(weights) ** 2 / np.mean(weights**2)) if weights.any() else 1.0


def difference(first: Estimate, second: Estimate) -> tuple[float, float, float]:
    """The second less the first, with Newcombe's interval."""
    gap = second.share - first.share
    below = math.hypot(second.share - second.low, first.high - first.share)
    return gap, gap - below, gap + math.hypot(second.high - second.share, first.share - first.low)
