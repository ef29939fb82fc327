import random

import numpy as np
import pytest
from scipy.stats import ttest_rel

from streamer.evaluation.scores import Guess, accuracy_interval, paired_difference, score

R, N = "relevant", "irrelevant"


def test_figures_worked_by_hand():
    rows = [
        (R, R, 0.95),
        (R, R, 0.91),
        (R, R, 0.65),
        (R, N, 0.25),
        (N, N, 0.21),
        (N, R, 0.92),
        (N, N, 0.05),
        (R, None, None),
    ]
    assert score([Guess(*row, "q") for row in rows]) == pytest.approx(
        {
            "pairs": 8,
            "accuracy": 5 / 8,
            "balanced_accuracy": (3 / 5 + 2 / 3) / 2,
            "precision": 3 / 4,
            "recall": 3 / 5,
            "f1": 2 / 3,
            "tpr": 3 / 5,
            "tnr": 2 / 3,
            "auc": 9 / 12,
            "kappa": (5 / 8 - 1 / 2) / (1 / 2),
            "calibration_error": ((2.78 - 2) + (1 - 0.65) + (1 - 0.46) + 0.05) / 7,
            "completion_rate": 7 / 8,
        }
    )


def test_undefined_figures_are_none():
    assert set(score([]).values()) == {0, None}
    figures = score([Guess(R, R, None, "q")])
    assert (figures["accuracy"], figures["auc"], figures["tnr"], figures["calibration_error"]) == (1, None, None, None)


def test_the_interval_is_the_paired_t_tests_and_copies_of_a_query_do_not_narrow_it():
    rng = random.Random(0)
    ours, theirs = ([Guess(R, rng.choice([R, R, N]), None, str(n)) for n in range(80)] for _ in range(2))
    rights = [np.array([guess.right for guess in side], dtype=float) for side in (ours, theirs)]
    gap = paired_difference(ours, theirs)
    assert (gap["low"], gap["high"]) == pytest.approx(tuple(ttest_rel(*rights).confidence_interval()))
    assert paired_difference(ours * 5, theirs * 5) == pytest.approx(gap)


@pytest.mark.parametrize(("queries", "ads", "accuracy"), [(30, 1, 0.95), (300, 1, 0.8), (20, 15, 0.8)])
def test_the_accuracys_interval_covers_the_truth_where_a_querys_pairs_err_together(queries, ads, accuracy):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(500):
        rights = rng.random((queries, ads)) < rng.beta(3 * accuracy, 3 - 3 * accuracy, (queries, 1))
        interval = accuracy_interval(
            [Guess(R, [N, R][int(right)], None, q) for q, row in enumerate(rights) for right in row]
        )
        covered += interval["low"] <= accuracy <= interval["high"]
    assert covered >= 0.93 * 500
