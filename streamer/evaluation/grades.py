"""How good a run's grades are, and how its labels compare with each judge's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import metrics

from streamer.evaluation.cases import Case
from streamer.records.decisions import Decision
from streamer.records.judges import agreement, agreement_tallies
from streamer.records.scale import Scale


def grade_figures(test: Sequence[Case], decisions: Sequence[Decision | None], scale: Scale) -> dict[str, Any] | None:
    """Return the scores of the pairs that got an answer, and have an expert's grade on this scale."""
    graded = [
        (case.grade, decision)
        for case, decision in zip(test, decisions, strict=True)
        if decision and case.grade and case.grade in scale.grades
    ]
    if not graded:
        return None
    return {
        "grades": scale.grades,
        "final": grade_scores([(truth, one.grade) for truth, one in graded], scale),
        "llm": grade_scores([(truth, one.llm.grade) for truth, one in graded if one.llm], scale),
    }


def grade_scores(pairs: Sequence[tuple[str, str | None]], scale: Scale) -> dict[str, Any] | None:
    """Score (expert's, given) grades. The confusion matrix has a row for each expert's grade. Kappa is quadratic."""
    if not pairs:
        return None
    truths, given = zip(*pairs, strict=True)
    grades = list(scale.grades)
    varied = len({*truths, *given}) > 1
    return {
        "pairs": len(pairs),
        "accuracy": float(np.mean([truth == one for truth, one in pairs])),
        "macro_f1": float(metrics.f1_score(truths, given, average="macro", zero_division=0)),
        "weighted_kappa": float(metrics.cohen_kappa_score(truths, given, labels=grades, weights="quadratic"))
        if varied
        else None,
        "confusion": metrics.confusion_matrix(truths, given, labels=grades).tolist(),
    }


def judge_figures(test: Sequence[Case], decisions: Sequence[Decision | None]) -> dict[str, Any]:
    tallies: Counter[str] = Counter()
    for case, decision in zip(test, decisions, strict=True):
        tallies.update(dict(agreement_tallies(case.votes, decision.label if decision else None)))
    return agreement(tallies)
