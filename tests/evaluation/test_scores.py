import pytest

from streamer.evaluation.scores import Guess, score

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
            "irrelevant_precision": 2 / 3,
            "auc": 9 / 12,
            "kappa": (5 / 8 - 29 / 64) / (1 - 29 / 64),
            "calibration_error": ((2.78 - 2) + (1 - 0.65) + (1 - 0.46) + 0.05) / 7,
            "completion_rate": 7 / 8,
        }
    )


def test_undefined_figures_are_none():
    assert set(score([]).values()) == {0, None}
    figures = score([Guess(R, R, None, "q")])
    assert (figures["accuracy"], figures["auc"], figures["tnr"], figures["calibration_error"]) == (1, None, None, None)


def test_an_unanswered_pair_was_given_neither_label():
    figures = score(
        [Guess(R, R, 0.9, "q"), Guess(N, N, 0.1, "q"), Guess(N, None, None, "q"), Guess(R, None, None, "q")]
    )
    assert (figures["precision"], figures["irrelevant_precision"]) == (1, 1)
    assert (figures["accuracy"], figures["recall"], figures["tnr"]) == (0.5, 0.5, 0.5)
