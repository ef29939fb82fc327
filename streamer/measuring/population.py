"""The labelled rows, a few numbers each, and the figures that they and their audits come to."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamer.errors import Stop
from streamer.files.numbers import Cells, NumberColumn
from streamer.measuring.estimator import Audits, Estimate, difference, estimate, kish_efficiency
from streamer.measuring.segments import Segments, field_of


@dataclass(frozen=True)
class Question:
    by: str | None = None  # a column or a path, with `:day`, `:week` or `:month` after a date's
    weight: str | None = None
    compare: tuple[str, str] | None = None
    date_format: str | None = None
    decimal_mark: str = ""  # of weights that could be read two ways

    @property
    def by_field(self) -> str | None:
        return self.by and field_of(self.by)


class Population:
    def __init__(
        self,
        question: Question,
        by_cells: Callable[[], Cells],
        weight_cells: Callable[[], Cells],
        other_numbers: Callable[[], Cells] = tuple,
    ) -> None:
        """The functions give whole columns. They are called only for a date or a number that could be read two ways."""
        self.question = question
        self.notes: list[str] = []
        self.is_drawn_by_weight = False
        self.unanswered = 0
        self.segments = Segments(question.by or "", question.date_format, lambda: chain.from_iterable(by_cells()))
        self._weight_column = NumberColumn(
            f"--weight {question.weight}", weight_cells, other_numbers, question.decimal_mark
        )
        self._predicted = array("d")  # each row's chance of `irrelevant`
        self._weights = array("d")
        self._known = array("b")  # whether an expert decided it
        self._segment_numbers = array("i")
        self._audited: list[tuple[int, bool, int]] = []

    def __len__(self) -> int:
        return len(self._predicted)

    def extend(self, probabilities: NDArray[np.float64], by_expert: NDArray[np.bool_], by: Any, weight: Any) -> None:
        """Add rows. `by` and `weight` are columns of their cells, if the question needs them. An empty weight is 0."""
        size = len(probabilities)
        weights = np.nan_to_num(self._weight_column.read(weight)) if self.question.weight else np.ones(size)
        if (weights < 0).any():
            raise Stop(f"--weight {self.question.weight}: {weights.min():g} is no number from 0 up. Make it 0.")
        numbers = self.segments.add(by) if self.question.by else np.zeros(size, np.int32)
        self._predicted.frombytes((1 - probabilities).tobytes())
        self._weights.frombytes(weights.tobytes())
        self._known.frombytes(by_expert.tobytes())
        self._segment_numbers.frombytes(numbers.tobytes())

    def segment_of(self, row: int) -> int:
        return self._segment_numbers[row]

    def audit_chances(self) -> NDArray[np.float64]:
        """Return what each row's chance of being drawn for an audit should be in proportion to."""
        return np.where(self._known, 0.0, self._weights)

    def audit(self, row: int, irrelevant: bool, draws: int = 1) -> None:
        """A row that an expert had decided is known already, and says nothing about the model."""
        if not self._known[row]:
            self._audited.append((row, irrelevant, draws))

    def figures(self) -> dict[str, Any]:
        if not np.asarray(self._weights).any():
            raise Stop(f"--weight {self.question.weight}: every row weighs nothing. Check that name.")
        segments = np.asarray(self._segment_numbers)
        audited = np.array(self._audited, int).reshape(-1, 3)
        overall, _ = self._figures(np.arange(len(self)), audited)
        rows = np.split(np.argsort(segments, kind="stable"), np.bincount(segments).cumsum())
        found = {
            name: self._figures(rows[number], audited[segments[audited[:, 0]] == number])
            for name, number in sorted(self.segments.numbers.items())
        }
        return {
            "schema_version": 1,
            "overall": overall,
            "segments": {name: figures for name, (figures, _) in found.items()},
            "corrected": bool(self._audited),
            "unanswered_audits": self.unanswered,
            "comparison": self._comparison({name: one for name, (_, one) in found.items()}),
        }

    def _figures(self, rows: NDArray[np.intp], audited: NDArray[np.intp]) -> tuple[dict[str, Any], Estimate]:
        predicted, weights = np.asarray(self._predicted), np.asarray(self._weights)
        known = np.asarray(self._known).view(bool)
        rest, total = rows[~known[rows]], weights[rows].sum() or 1.0
        unknown = weights[rest].sum()
        drawn, truths = np.repeat(audited[:, :2], audited[:, 2], axis=0).T
        audits = Audits(
            truths.astype(float), predicted[drawn], np.ones(len(drawn)) if self.is_drawn_by_weight else weights[drawn]
        )
        efficiency = 1.0 if self.is_drawn_by_weight else kish_efficiency(weights[rest])
        *shares, worth = estimate(weights[rest] @ predicted[rest] / (unknown or 1), audits, efficiency)
        certain = (weights[rows] * known[rows]) @ predicted[rows]
        share, low, high = (float((certain + unknown * one) / total) for one in shares)
        figures = {
            "irrelevant": share,
            "low": low if self._audited else None,
            "high": high if self._audited else None,
            "events": len(rows),
            "audited": len(audited),
            "uncorrected": float(weights[rows] @ predicted[rows] / total),
            "audits_alone": round(worth / efficiency),
        }
        return figures, Estimate(share, low, high, worth)

    def _comparison(self, found: dict[str, Estimate]) -> dict[str, Any] | None:
        if not self.question.compare:
            return None
        if missing := [name for name in self.question.compare if name not in found]:
            raise Stop(f"--compare: there is no segment '{missing[0]}'. There are: {', '.join(list(found)[:30])}.")
        first, second = self.question.compare
        gap, low, high = difference(found[first], found[second])
        bounds = {"low": low, "high": high} if self._audited else {"low": None, "high": None}
        return {"first": first, "second": second, "difference": gap, **bounds}
