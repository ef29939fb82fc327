"""The trainer's heavy work: it trains a student, and assesses one on the checks. For one thread.

A student learns from the reference, which is the LLM's logged answer under today's calibrator, and from experts'
labels. It never learns from its own answers.
"""

import random
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from more_itertools import batched
from numpy.typing import NDArray
from scipy.special import expit

from streamer.embedding.embedder import Embedder
from streamer.embedding.vectors import Floats, pack, unpack
from streamer.learning.replica import Replica
from streamer.records.decisions import QueryKind
from streamer.records.pairs import LABELS, JudgedPair, Label, Pair, centred, likelier, normalise
from streamer.records.scale import Scale
from streamer.settings import Settings
from streamer.student.certificate import FORECAST_PROMISES, Agreement, Assessment
from streamer.student.model import LOGIT, Signals, Student, pack_student
from streamer.student.network import Architecture, Example, OnStep
from streamer.student.rules import Validation, rule_inputs
from streamer.student.split import Answered, held_out, withheld_queries
from streamer.student.votes import Voters, keys_of, query_keys

_EXPERT_WEIGHT = 2.0
_EXPERT_SHARE = 0.25  # of the window, at most
_MOST_CHECKS = 4_000  # of each kind. More would hardly narrow the bound, and old ones hide a slow drift
_EMBED_BATCH = 512


class Task(NamedTuple):
    rows: Sequence[Answered]  # oldest first
    period: str
    student: Student | None  # to assess. With none, one is trained first


class Product(NamedTuple):
    period: str
    student: Student
    assessment: Assessment
    packed: bytes | None  # if the student is new


def expert_example(judged: JudgedPair, scale: Scale) -> Example:
    grades = tuple(float(grade == judged.grade) for grade in scale.grades)
    return Example(judged.pair, float(judged.label == "relevant"), _EXPERT_WEIGHT, grades)


class Training:
    def __init__(self, settings: Settings, replica: Replica, embedder: Embedder, architecture: Architecture) -> None:
        self._settings, self._replica, self._embedder, self._architecture = settings, replica, embedder, architecture
        self._vectors: dict[Pair, bytes] = {}

    def perform(self, task: Task, on_step: OnStep = lambda done, total: None) -> Product:
        self._vectors = {row.pair: self._vectors[row.pair] for row in task.rows if row.pair in self._vectors}
        student, packed = task.student, None
        if not student:
            packed = self._train(task.rows, task.period, on_step)
            student = Student(packed, self._architecture)
        checks = [row for row in task.rows if row.checked_in == task.period]
        return Product(task.period, student, self._assess(student, checks), packed)

    def _train(self, rows: Sequence[Answered], period: str, on_step: OnStep) -> bytes:
        kept_ids, kept_queries = held_out(rows, period), withheld_queries(rows, period)
        answers = list(map(self._example, rows))
        judged = self._judged(unless={row.pair.hash for row in rows if row.decision_id in kept_ids})
        spent = {
            row.decision_id: one for row, one in zip(rows, answers, strict=True) if row.decision_id not in kept_ids
        }
        examples = [one for one in (*spent.values(), *judged) if normalise(one.pair.query) not in kept_queries]
        pairs, threshold = [one.pair for one in answers + judged], self._settings.calibration.threshold
        voters = Voters(
            keys_of([*(row.decision_id for row in rows), *(f"judged {one.pair.hash}" for one in judged)]),
            query_keys(pairs),
            self._embed(pairs).swapaxes(0, 1),
            np.array([2 * centred(one.target, threshold) - 1 for one in answers + judged]),
        )
        weights = self._architecture.train(examples, on_step)
        return pack_student(weights, voters, keys_of(spent), np.unique(query_keys(one.pair for one in examples)))

    def _judged(self, unless: set[str]) -> list[Example]:
        """A sample of the pool, with each label in its own proportion."""
        pool, rng = self._replica.pool, random.Random(0)
        sizes = pool.sizes
        share = min(1, _EXPERT_SHARE * self._settings.student.window / max(1, sizes.total()))
        members = (member for label in LABELS for member in pool.sample(label, round(share * sizes[label]), rng))
        return [
            expert_example(member.judged, self._settings.scale) for member in members if member.pair_hash not in unless
        ]

    def _example(self, row: Answered) -> Example:
        label, probability = self._reference(row)
        if not (grader := self._replica.model.calibrator.grader):
            return Example(row.pair, probability)
        _, chances = grader.grade(label, probability, grader.odds(row.evidence, row.answer))
        return Example(row.pair, probability, grades=tuple(chances.values()))

    def _assess(self, student: Student, checks: Sequence[Answered]) -> Assessment:
        ids, queries = keys_of(row.decision_id for row in checks), query_keys(row.pair for row in checks)
        unspent, met = ~np.isin(ids, student.spent_ids), student.has_met(queries, ids)
        usable: dict[QueryKind, NDArray[np.bool_]] = {
            "met": unspent & met,
            "new": ~np.isin(queries, student.trained_queries),
        }
        validations, agreement = {}, {}
        for kind, mask in usable.items():
            if rows := [checks[n] for n in np.flatnonzero(mask)[-_MOST_CHECKS:]]:
                validations[kind], agreement[kind] = self._validate(student, kind, rows)
        met_share = float(met[unspent].mean()) if unspent.any() else 0.0
        shares, skip = {"met": met_share, "new": 1 - met_share}, self._settings.skip

        def would_save(promise: float) -> float:
            sure = (shares[kind] * rule.sure_share for kind, one in validations.items() if (rule := one.rule(promise)))
            return (1 - skip.check_share) * sum(sure)

        rules = {kind: one.rule(skip.disagreement) for kind, one in validations.items() if skip.disagreement}
        return Assessment(
            rules={kind: rule for kind, rule in rules.items() if rule},
            forecast={str(promise): would_save(promise) for promise in FORECAST_PROMISES},
            agreement=agreement,
        )

    def _validate(self, student: Student, kind: QueryKind, rows: Sequence[Answered]) -> tuple[Validation, Agreement]:
        pairs, references = [row.pair for row in rows], list(map(self._reference, rows))
        ids, queries = keys_of(row.decision_id for row in rows), query_keys(pairs)
        values = student.values(pairs, self._embed(pairs), ids, queries if kind == "new" else None)
        inputs = [rule_inputs(Signals(kind, one), row.evidence) for one, row in zip(values, rows, strict=True)]
        alone = (likelier(expit(one[LOGIT]), self._settings.calibration.threshold) for one in values)
        share = fmean(label == reference for label, (reference, _) in zip(alone, references, strict=True))
        return Validation(kind, inputs, references, queries), Agreement(checks=len(rows), share=share)

    def _reference(self, row: Answered) -> tuple[Label, float]:
        return self._replica.model.calibrator.verdict(row.answer, row.evidence, self._settings.calibration.threshold)

    def _embed(self, pairs: Sequence[Pair]) -> Floats:
        for batch in batched(dict.fromkeys(pair for pair in pairs if pair not in self._vectors), _EMBED_BATCH):
            self._vectors.update(zip(batch, map(pack, self._embedder.embed(batch)), strict=True))
        return unpack(b"".join(self._vectors[pair] for pair in pairs)).reshape(len(pairs), 2, -1)
