"""The labelled rows, a few numbers each, and the figures that they and their audits come to."""

import math
import re
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from streamer.errors import Reject, Stop
from streamer.files.cells import field_value
from streamer.files.dates import read_date
from streamer.files.rows import is_filled
from streamer.measuring.estimator import Audits, Estimate, difference, estimate, kish_efficiency
from streamer.records.paths import ABSENT

MOST_SEGMENTS = 100_000
NO_SEGMENT = "(none)"
_DATES = TypeAdapter(datetime)  # which reads Unix time
_COMMAS_GROUP = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_COMMA_IS_POINT = re.compile(r"(\d*|[1-9]\d{0,2}(\.\d{3})+),\d+")
_PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}


@dataclass(frozen=True)
class Question:
    by: str | None = None  # a column or a path, with `:day`, `:week` or `:month` after a date's
    weight: str | None = None
    compare: tuple[str, str] | None = None
    date_format: str | None = None

    @property
    def by_field(self) -> str | None:
        name, _, period = (self.by or "").rpartition(":")
        return name if period in _PERIODS else self.by

    def segment(self, value: Any) -> str:
        if value is ABSENT or not is_filled(value):
            return NO_SEGMENT
        if self.by == self.by_field:
            return str(field_value("segment", [value]))
        try:
            moment = value if isinstance(value, date) else _read_date(str(value).strip(), self.date_format)
        except Reject as error:
            raise Stop(f"--by {self.by}{str(error).removeprefix('labeled_at')}.") from None
        in_utc = moment.astimezone(UTC) if isinstance(moment, datetime) and moment.tzinfo else moment
        return in_utc.strftime(_PERIODS[(self.by or "").rpartition(":")[2]])


def _read_date(text: str, date_format: str | None) -> datetime:
    if not date_format and text[4:5] == "-":
        with suppress(ValueError):  # many times faster
            return datetime.fromisoformat(text)
    return _DATES.validate_python(read_date(text, date_format))


class Population:
    def __init__(self, question: Question) -> None:
        self.question = question
        self.notes: list[str] = []
        self.is_drawn_by_weight = False
        self.unanswered = 0
        self.predicted, self.weights = array("d"), array("d")  # the chance of `irrelevant`
        self.known, self.segments = array("b"), array("i")
        self.names: dict[str, int] = {}
        self._audited: list[tuple[int, bool, int]] = []

    def __len__(self) -> int:
        return len(self.predicted)

    def add(self, probability: float, by_expert: bool, segment: str, weight: float) -> None:
        self.predicted.append(1 - probability)
        self.weights.append(weight)
        self.known.append(by_expert)
        self.segments.append(self.names.setdefault(segment, len(self.names)))
        if len(self.names) > MOST_SEGMENTS:
            raise Stop(f"--by {self.question.by} makes over {MOST_SEGMENTS:,} segments. Choose a coarser column.")

    def audit(self, row: int, irrelevant: bool, draws: int = 1) -> None:
        """A row that an expert had decided is known already, and says nothing about the model."""
        if not self.known[row]:
            self._audited.append((row, irrelevant, draws))

    def figures(self) -> dict[str, Any]:
        if not any(self.weights):
            raise Stop(f"--weight {self.question.weight}: every row weighs nothing. Check that name.")
        segments = np.array(self.segments)
        self._columns = np.array(self.predicted), np.array(self.weights), np.array(self.known, bool)
        audited = np.array(self._audited, int).reshape(-1, 3)
        overall, _ = self._figures(np.arange(len(self)), audited)
        rows = np.split(np.argsort(segments, kind="stable"), np.bincount(segments).cumsum())
        found = {
            name: self._figures(rows[number], audited[segments[audited[:, 0]] == number])
            for name, number in sorted(self.names.items())
            if self.question.by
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
        predicted, weights, known = self._columns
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


def weight_reader(name: str) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        """An empty cell weighs nothing."""
        if value is ABSENT or not is_filled(value):
            return 0.0
        with suppress(ValueError, TypeError):
            if 0 <= (weight := float(_with_a_point(value) if isinstance(value, str) else value)) < math.inf:
                return weight
        raise Stop(f"--weight {name}: '{str(value)[:40]}' is ambiguous, or no number from 0 up. Write it as 1234.5.")

    return read


def _with_a_point(number: str) -> str:
    """2,533.27 and 2.533,27 are clear. 2,533 is not, and is left to fail."""
    if "," not in number:
        return number
    grouped, decimal = (bool(form.fullmatch(number.strip())) for form in (_COMMAS_GROUP, _COMMA_IS_POINT))
    if grouped == decimal:
        return number
    return number.replace(",", "") if grouped else number.replace(".", "").replace(",", ".")
