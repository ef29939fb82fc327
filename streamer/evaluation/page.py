"""Renders a report as one HTML file that needs nothing else."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from streamer import pages
from streamer.evaluation.charts import FRAME, charts_of
from streamer.evaluation.words import percent, setting_value, verdict_lines, versus

_MOST_FLIPS = 200
_FILTERS: dict[str, Callable[..., str]] = {"percent": percent, "versus": versus, "setting_value": setting_value}


def render(report: Mapping[str, Any]) -> str:
    values = {"lines": verdict_lines(report), "charts": charts_of(report), "frame": FRAME, "most_flips": _MOST_FLIPS}
    return pages.render(Path(__file__).with_name("page.html"), {**report, **values}, _FILTERS)
