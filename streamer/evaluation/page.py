"""Renders a report as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from streamer.evaluation.words import verdict_lines

Points = Sequence[Mapping[str, float]]


def render(report: Mapping[str, Any]) -> str:
    policies = report["policies"]
    lead = report["verdict"]["policy"]
    plots = [
        _plot(
            "Learning: the LLM's accuracy on trials not yet learned from",
            {name: figures["learning_curve"] for name, figures in policies.items()},
            ("trials", "trials"),
            ("accuracy", "accuracy"),
        ),
        _plot(
            f"Reliability of {lead}: on the diagonal is honest",
            {"LLM's own": policies[lead]["llm"]["reliability"], "final": policies[lead]["final"]["reliability"]},
            ("stated", "stated probability of relevant"),
            ("observed", "share that was relevant"),
        ),
        _plot(
            "Cost: final accuracy if the surest pairs skip the LLM",
            {name: figures["cost_curve"] for name, figures in policies.items()},
            ("call_share", "pairs that get an LLM call"),
            ("accuracy", "accuracy"),
        ),
    ]
    if student := report["student"]:
        title = "A student: final accuracy at each skip.disagreement"
        plots.append(
            _plot(title, {"student": student}, ("call_share", "pairs that get an LLM call"), ("accuracy",) * 2)
        )
    if report["setup"]["folds"]:  # it has no trials
        del plots[0]
    loader = jinja2.PackageLoader("streamer.evaluation", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"percent": percent, "versus": versus}
    return environment.get_template("page.html").render(report, plots=plots, lines=verdict_lines(report))


def percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.1f}"


def versus(gap: Mapping[str, float] | None) -> str:
    if not gap or gap["low"] == gap["high"] == 0:
        return "–"
    return f"{100 * gap['difference']:+.1f} ({100 * gap['low']:+.1f}, {100 * gap['high']:+.1f})"


def _plot(title: str, lines: Mapping[str, Points], x: tuple[str, str], y: tuple[str, str]) -> dict[str, str]:
    """`x` and `y` are each a key of the points and the name of the axis."""
    if not any(lines.values()):
        return {"title": title, "svg": ""}
    figure = Figure(figsize=(5, 3.8), layout="constrained")
    axes = figure.subplots()
    if x[0] == "stated":
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    for name, points in lines.items():
        style: dict[str, Any] = {"color": "black", "linewidth": 2.5} if name == "bandit" else {"linewidth": 1.3}
        label = name.replace("$", r"\$")
        axes.plot([p[x[0]] for p in points], [p[y[0]] for p in points], marker=".", label=label, **style)
        for point in (point for point in points if point.get("promise") and point["call_share"] < 1):
            axes.annotate(str(point["promise"]), (point[x[0]], point[y[0]]), (3, 5), textcoords="offset points")
    axes.set(xlabel=x[1], ylabel=y[1])
    low, high = axes.get_ylim()
    room = max(0, 0.1 - (high - low)) / 2  # or a few pairs' difference would look like a cliff
    axes.set_ylim(low - room, high + room)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if x[0] != "trials":
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize="small", columnspacing=1)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return {"title": title, "svg": base64.b64encode(svg.getvalue()).decode()}
