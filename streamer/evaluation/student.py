"""What each promise would trade: students are trained on some queries' answers, and tried on the others'.

That is the harder case, in which every query is new and a student has had few answers to learn from.
"""

from collections.abc import Sequence

import numpy as np
from more_itertools import divide

from streamer.embedding.embedder import Embedder
from streamer.evaluation.cases import Case
from streamer.records.decisions import Decision, Evidence
from streamer.records.pairs import digest
from streamer.settings import Settings
from streamer.student.certification import Validation, rule_inputs
from streamer.student.model import Material, Signals, Student, train_student
from streamer.student.network import Architecture, Example, OnStep
from streamer.student.training import expert_example
from streamer.student.votes import query_hashes

PROMISES = (0.02, 0.05, 0.1, 0.15, 0.2)
_FOLDS = 3


class StudentTrial:
    def __init__(self, settings: Settings, embedder: Embedder, architecture: Architecture, on_step: OnStep) -> None:
        self._settings = settings
        self._embedder = embedder
        self._architecture = architecture
        self._on_step = on_step

    def curve(self, answered: Sequence[tuple[Case, Decision]], judged: Sequence[Case]) -> list[dict[str, float]]:
        """Return a point for asking every time, and then one for each promise. Return none for too few queries."""
        queries = sorted({case.query for case, _ in answered}, key=digest)
        if len(queries) < _FOLDS:
            return []
        rows: list[tuple[Case, Decision]] = []
        inputs: list[Evidence] = []
        for fold in map(set, divide(_FOLDS, queries)):
            tried = [row for row in answered if row[0].query in fold]
            rows += tried
            others = [decision for case, decision in answered if case.query not in fold]
            inputs += self._inputs(
                [decision for _, decision in tried], others, [c for c in judged if c.query not in fold]
            )
        references = [(decision.label, decision.probability) for _, decision in rows]
        validation = Validation("new", inputs, references, query_hashes(decision.pair for _, decision in rows))
        right = np.array([decision.label == case.truth for case, decision in rows])

        def point(promise: float) -> dict[str, float]:
            rule = validation.rule(promise)
            skipped = (validation.doubts < (rule.limit if rule else 0)) * (1 - self._settings.skip.check_share)
            differing = skipped * validation.wrong
            return {
                "promise": promise,
                "call_share": float(1 - skipped.mean()),
                "disagreement": float(differing.mean()),
                "accuracy": float(np.where(right, 1 - differing, differing).mean()),
            }

        return list(map(point, (0.0, *PROMISES)))

    def _inputs(self, tried: Sequence[Decision], others: Sequence[Decision], judged: Sequence[Case]) -> list[Evidence]:
        examples = [
            Example(d.pair, d.probability, grades=tuple((d.grade_probabilities or {}).values())) for d in others
        ]
        examples += [expert_example(case.judged, self._settings.scale) for case in judged]
        del examples[self._settings.student.window :]
        known = [example.pair for example in examples]
        material = Material(examples, examples, (pair.hash for pair in known), self._embedder.embed(known))
        packed = train_student(material, self._architecture, self._settings.calibration.threshold, self._on_step)
        pairs = [decision.pair for decision in tried]
        values = Student(packed, self._architecture).values(pairs, self._embedder.embed(pairs))
        return [rule_inputs(Signals("new", one), d.evidence) for one, d in zip(values, tried, strict=True)]
