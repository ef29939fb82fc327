"""Lays out a report's line charts. The page draws them as SVG, so their text and colours are the browser's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

Points = Sequence[Mapping[str, float]]

# The edges of the plotting area, within the 360 by 250 of the page's SVG.
FRAME = {"left": 44, "right": 340, "top": 24, "bottom": 204}
_MOST_STEPS = 5
_NOTE_WIDTH = 28
_LEAST_ACCURACY_SPAN = 0.1  # On a shorter axis, a few pairs' difference would look like a cliff.


@dataclass(frozen=True)
class Axis:
    """One key of the points, and the range of its values that is drawn."""

    key: str
    title: str
    ticks: Sequence[float] = (0, 0.25, 0.5, 0.75, 1)
    is_share: bool = True

    @classmethod
    def of_accuracy(cls, lines: Mapping[str, Points]) -> Self:
        values = [point["accuracy"] for points in lines.values() for point in points] or [0, 1]
        padding = max(0, _LEAST_ACCURACY_SPAN - (max(values) - min(values))) / 2
        return cls("accuracy", "accuracy", _round_ticks(max(0, min(values) - padding), min(1, max(values) + padding)))

    @classmethod
    def of_trials(cls, lines: Mapping[str, Points]) -> Self:
        most = max((point["trials"] for points in lines.values() for point in points), default=1)
        return cls("trials", "trials", _round_ticks(0, most), is_share=False)

    def place(self, value: float, start: float, end: float) -> float:
        """Return where a value falls, on an axis that is drawn from `start` to `end`."""
        return round(start + (end - start) * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)

    def marks(self, start: float, end: float) -> list[tuple[float, str]]:
        """Return each tick's place and text."""
        return [
            (self.place(tick, start, end), f"{tick:.0%}" if self.is_share else f"{tick:,.0f}") for tick in self.ticks
        ]


class Dot(NamedTuple):
    """A point's place in the SVG, and the text above it."""

    x: float
    y: float
    note: str


@dataclass(frozen=True)
class Chart:
    """Named lines on two axes."""

    title: str
    lines: Mapping[str, Points]
    x: Axis
    y: Axis
    has_diagonal: bool = False

    def dots(self) -> dict[str, list[Dot]]:
        """Return the places of the points, for each line that has any."""
        return {name: _with_notes_apart(list(map(self._dot, points))) for name, points in self.lines.items() if points}

    def _dot(self, point: Mapping[str, float]) -> Dot:
        is_useful_promise = point.get("promise") and point["call_share"] < 1
        return Dot(
            self.x.place(point[self.x.key], FRAME["left"], FRAME["right"]),
            self.y.place(point[self.y.key], FRAME["bottom"], FRAME["top"]),
            str(point["promise"]) if is_useful_promise else "",
        )


def charts_of(report: Mapping[str, Any]) -> list[Chart]:
    policies = report["policies"]
    charts = []
    if not report["setup"]["folds"]:  # Cross-validation has no trials.
        lines = {name: figures["learning_curve"] for name, figures in policies.items()}
        title = "Learning: the LLM's accuracy on trials not yet learned from"
        charts.append(Chart(title, lines, Axis.of_trials(lines), Axis.of_accuracy(lines)))

    recommended = policies[report["verdict"]["name"]]
    lines = {"final": recommended["final"]["reliability"], "the LLM's own": recommended["llm"]["reliability"]}
    stated = Axis("stated", "stated probability of relevant")
    observed = Axis("observed", "share that was relevant")
    title = "Reliability of the recommended settings: on the diagonal is honest"
    charts.append(Chart(title, lines, stated, observed, has_diagonal=True))

    calls = Axis("call_share", "pairs that get an LLM call")
    lines = {name: figures["cost_curve"] for name, figures in policies.items()}
    charts.append(Chart("Cost: final accuracy if the surest pairs skip the LLM", lines, calls, Axis.of_accuracy(lines)))
    if report["student"]:
        lines = {"student": report["student"]}
        title = "A student: final accuracy at each skip.disagreement"
        charts.append(Chart(title, lines, calls, Axis.of_accuracy(lines)))
    return charts


def _with_notes_apart(dots: Sequence[Dot]) -> list[Dot]:
    """Return the dots, less each note that would be written over an earlier one."""
    placed: list[Dot] = []
    for dot in dots:
        is_crowded = any(one.note and math.hypot(one.x - dot.x, one.y - dot.y) < _NOTE_WIDTH for one in placed)
        placed.append(dot._replace(note="") if is_crowded else dot)
    return placed


def _round_ticks(low: float, high: float) -> list[float]:
    """Return a few evenly spaced round numbers that reach from `low` to `high`."""
    least_step = (high - low) / _MOST_STEPS
    unit = 10 ** math.floor(math.log10(least_step))
    step = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple >= least_step)
    first = math.floor(round(low / step, 6))
    last = math.ceil(round(high / step, 6))
    return [step * number for number in range(first, last + 1)]
