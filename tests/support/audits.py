"""Simulated audits of made-up rows, through the product's estimator."""

import numpy as np
from scipy.special import expit

from streamer.measuring.estimator import Audits, estimate, kish_efficiency

ROWS = 100_000
MODELS = {
    "good": lambda odds, rng: expit(odds),
    "biased": lambda odds, rng: expit(odds / 2 - 3),
    "overconfident": lambda odds, rng: 1.0 * (odds > 0),
    "useless": lambda odds, rng: rng.random(len(odds)),
}
SHARES = {"a third": -1.8, "2%": -9}  # the mean log-odds that gives each


def coverage(model, share, audits, weights=None, runs=2_000):
    """`weights` is None, `drawn` for an audit in proportion to heavy-tailed ones, or `uniform` for one that is not."""
    rng = np.random.default_rng(0)
    odds = rng.normal(SHARES[share], 4, ROWS)
    truths, predicted = 1.0 * (rng.random(ROWS) < expit(odds)), MODELS[model](odds, rng)
    sizes = (1 + rng.pareto(1.2, ROWS)) * (2 - truths) if weights else np.ones(ROWS)
    truth, mean = (np.average(values, weights=sizes) for values in (truths, predicted))
    efficiency = kish_efficiency(sizes) if weights == "uniform" else 1
    covered = 0
    for rows in rng.choice(ROWS, (runs, audits), p=sizes / sizes.sum() if weights == "drawn" else None):
        given = sizes[rows] if weights == "uniform" else np.ones(audits)
        found = estimate(mean, Audits(truths[rows], predicted[rows], given), efficiency)
        covered += found.low <= truth <= found.high
    return covered / runs
