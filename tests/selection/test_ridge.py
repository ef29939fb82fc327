import numpy as np
import pytest

from streamer.embedding.vectors import snap
from streamer.selection.features import Features
from streamer.selection.ridge import Ridge, solve
from streamer.settings.sections import BanditSettings

LAMBDAS = {"lambda_state": 7, "lambda_action": 0.4, "lambda_mutual": 2.5, "lambda_scalars": 0.05}


def sample(count, size, seed=0):
    rng = np.random.default_rng(seed)
    return snap(rng.normal(size=(count, size)) / 2).astype(float), snap(rng.random((count, 2))).astype(float)


@pytest.mark.parametrize("reward", ["continuous", "discrete"])
def test_the_joint_fit_and_its_confidence_equal_least_squares_on_augmented_rows(reward):
    features = Features(4)
    rows, rewards = sample(90, features.size)
    ridge = Ridge(features.size)
    ridge.add(rows, rewards, np.ones(90))
    fit = features.fit(ridge.sums, 90, BanditSettings(reward=reward, similarity_prior=0.7, **LAMBDAS))

    roots = np.diag(np.sqrt([7] * 4 + [0.4] * 4 + [2.5] * 4 + [0.05] * (features.size - 12)))
    prior = 0.7 * np.eye(features.size)[13]
    stacked = np.vstack([rows, roots])
    expected, *_ = np.linalg.lstsq(stacked, np.r_[rewards[:, int(reward == "discrete")], roots @ prior])
    assert fit.theta == pytest.approx(expected, abs=1e-10)
    probes, _ = sample(5, features.size, seed=1)
    inverse = np.linalg.inv(stacked.T @ stacked)
    assert fit.confidence(probes) == pytest.approx([np.sqrt(x @ inverse @ x) for x in probes], rel=1e-5)


def test_confidence_is_the_same_for_many_features_and_for_rows_that_share_their_state():
    features = Features(150)
    rows, rewards = sample(90, features.size)
    ridge = Ridge(features.size)
    ridge.add(rows, rewards, np.ones(90))
    fit = features.fit(ridge.sums, 90, BanditSettings(**dict.fromkeys(LAMBDAS, 2)))
    probes, _ = sample(5, features.size, seed=1)
    probes[:, features.state] = probes[0, features.state]
    inverse = np.linalg.inv(2 * np.eye(features.size) + rows.T @ rows)
    assert fit.confidence(probes) == pytest.approx([np.sqrt(x @ inverse @ x) for x in probes], rel=1e-5)


def test_the_block_fit_is_three_separate_regressions():
    features = Features(4)
    rows, rewards = sample(90, features.size)
    ridge = Ridge(features.size)
    ridge.add(rows, rewards, np.ones(90))
    settings = BanditSettings(fit="block", similarity_prior=0, **dict.fromkeys(LAMBDAS, 0.3))
    fit = features.fit(ridge.sums, 90, settings)

    blocks = np.split(rows, [4, 8], axis=1)
    inverses = [np.linalg.inv(0.3 * np.eye(x.shape[1]) + x.T @ x) for x in blocks]
    expected = [inverse @ x.T @ rewards[:, 0] for inverse, x in zip(inverses, blocks, strict=True)]
    assert fit.theta == pytest.approx(np.concatenate(expected))
    variance = sum(x[0] @ inverse @ x[0] for inverse, x in zip(inverses, blocks, strict=True))
    assert fit.confidence(rows[:1]) == pytest.approx([np.sqrt(variance)], rel=1e-5)


def test_100_000_nearly_collinear_rows_and_a_nan_leave_the_scores_of_a_fresh_solve():
    rng = np.random.default_rng(0)
    rows = snap(rng.normal(size=24) + 3e-4 * rng.normal(size=(100_000, 24))).astype(float)
    rewards = snap(rng.random((100_000, 2))).astype(float)
    ridge = Ridge(24)
    for batch in np.split(np.arange(100_000), 1_000):
        ridge.add(rows[batch], rewards[batch], np.ones(100))
    with pytest.raises(ValueError, match="NaN"):
        ridge.add(np.vstack([rows[0], np.full(24, np.nan)]), rewards[:2], np.ones(2))
    ridge.add(rows[:40_000], rewards[:40_000], -np.ones(40_000))

    fit = solve(ridge.sums, "continuous", np.zeros(24), np.full(24, 0.3), [slice(None)], 60_000)
    kept = np.vstack([rows[40_000:], np.sqrt(0.3) * np.eye(24)])
    expected, *_ = np.linalg.lstsq(kept, np.r_[rewards[40_000:, 0], np.zeros(24)])
    probes = rng.normal(size=(20, 24))
    assert probes @ fit.theta == pytest.approx(probes @ expected, abs=1e-7)
    ridge.add(rows[40_000:], rewards[40_000:], -np.ones(60_000))
    assert not ridge.sums.any()
