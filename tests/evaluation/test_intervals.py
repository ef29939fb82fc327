import numpy as np
import pytest

from streamer.evaluation.intervals import accuracy_interval, gain, paired_difference
from streamer.evaluation.scores import Guess

RUNS = 300


def guesses(rights):
    """`rights` has a row for each query."""
    return [
        Guess("relevant", "relevant" if right else "irrelevant", None, str(query))
        for query, row in enumerate(rights.tolist())
        for right in row
    ]


def difference_coverage(queries, ads, wins, losses, together, runs=RUNS):
    """A pair is won or lost with these chances. A share `together` of the queries has one outcome for all its pairs."""
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(runs):
        outcomes = rng.choice([1, -1, 0], (queries, ads), p=[wins, losses, 1 - wins - losses])
        outcomes = np.where(rng.random((queries, 1)) < together, outcomes[:, :1], outcomes)
        gap = paired_difference(guesses(outcomes >= 0), guesses(outcomes <= 0))
        assert -1 <= gap["low"] <= gap["difference"] <= gap["high"] <= 1
        covered += gap["low"] <= wins - losses <= gap["high"]
    return covered / runs


@pytest.mark.parametrize(
    ("queries", "ads", "wins", "losses", "together"),
    [(24, 1, 0.04, 0, 0), (24, 1, 0.2, 0.1, 0), (150, 1, 0.01, 0, 0), (20, 8, 0.08, 0, 1), (40, 10, 0.08, 0, 0.5)],
)
def test_a_differences_interval_covers_in_small_clustered_and_agreeing_samples(queries, ads, wins, losses, together):
    assert difference_coverage(queries, ads, wins, losses, together) >= 0.93


def test_a_differences_interval_covers_where_queries_differ_in_size():
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(RUNS):
        sizes = rng.geometric(0.25, 100)
        ours = np.repeat(guesses(np.ones((100, 1), dtype=bool)), sizes, axis=0)
        theirs = np.repeat(guesses(rng.random((100, 1)) > 0.08), sizes, axis=0)
        gap = paired_difference([Guess(*row) for row in ours], [Guess(*row) for row in theirs])
        covered += gap["low"] <= 0.08 <= gap["high"]
    assert covered >= 0.93 * RUNS


def test_copies_of_a_query_do_not_narrow_a_difference():
    ours, theirs = map(guesses, np.random.default_rng(0).random((2, 80, 1)) < 0.7)
    assert paired_difference(ours * 5, theirs * 5) == pytest.approx(paired_difference(ours, theirs))


@pytest.mark.parametrize(("queries", "finding"), [(24, "unclear"), (300, "none")])
def test_full_agreement_shows_no_difference_only_in_a_large_sample(queries, finding):
    same = guesses(np.ones((queries, 1), dtype=bool))
    assert gain(same, same)["finding"] == finding


@pytest.mark.parametrize(("queries", "ads", "accuracy"), [(30, 1, 0.95), (300, 1, 0.8), (20, 15, 0.8)])
def test_the_accuracys_interval_covers_the_truth_where_a_querys_pairs_err_together(queries, ads, accuracy):
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(500):
        rights = rng.random((queries, ads)) < rng.beta(3 * accuracy, 3 - 3 * accuracy, (queries, 1))
        interval = accuracy_interval(guesses(rights))
        covered += interval["low"] <= accuracy <= interval["high"]
    assert covered >= 0.93 * 500
