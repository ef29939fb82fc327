"""A measurement in words and as a table, and as one HTML file with a plot."""

import base64
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from streamer.errors import Stop, counted
from streamer.files.permissions import replacing
from streamer.files.writing import check_folder, explaining

HEADINGS = ("segment", "irrelevant", "95% interval", "model alone", "events", "audited")
_MOST_PLOTTED = 40
_TITLE = b"<title>streamer: the share of irrelevant ads</title>"


def table_rows(figures: Mapping[str, Any]) -> Iterator[list[str]]:
    for name, one in (("overall", figures["overall"]), *figures["segments"].items()):
        interval = "uncorrected" if one["low"] is None else f"{one['low']:.1%} to {one['high']:.1%}"
        yield [
            name,
            f"{one['irrelevant']:.1%}",
            interval,
            f"{one['uncorrected']:.1%}",
            f"{one['events']:,}",
            f"{one['audited']:,}",
        ]


def sentences(figures: Mapping[str, Any]) -> Iterator[str]:
    overall = figures["overall"]
    if not figures["corrected"]:
        yield "These are the model's own figures, uncorrected, and may be far off. Experts' audits correct them."
    else:
        audits = counted(overall["audited"], "audit")
        yield f"With the model, {audits} are as precise as {overall['audits_alone']:,} would be alone."
    if unanswered := figures["unanswered_audits"]:
        yield f"{counted(unanswered, 'audit')} had no answer. If those were the hard ones, the figures are biased."
    if gap := figures["comparison"]:
        change = f"{gap['second']} less {gap['first']}: {100 * gap['difference']:+.1f} points"
        if gap["low"] is None:
            yield f"{change}, uncorrected."
        else:
            shown = "They differ" if gap["low"] > 0 or gap["high"] < 0 else "That may be chance"
            yield f"{change} (95% interval {100 * gap['low']:+.1f} to {100 * gap['high']:+.1f}). {shown}."


def check_page(out: Path) -> None:
    """Raise Stop unless a page can be written there, in place of nothing or of an earlier page."""
    check_folder(out)
    if out.exists() and out.stat().st_size:
        with explaining(out), out.open("rb") as file:
            if _TITLE not in file.read(1_000):
                raise Stop(f"{out} exists, and is no earlier page of `measure`. Choose another --out, or delete it.")


def write_page(out: Path, figures: Mapping[str, Any]) -> None:
    import jinja2

    loader = jinja2.PackageLoader(__package__ or "", "")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    page = template.render(
        headings=HEADINGS, rows=table_rows(figures), sentences=sentences(figures), svg=_plot(figures)
    )
    with explaining(out), replacing(out) as unfinished:
        unfinished.write_text(page, encoding="utf-8")


def _plot(figures: Mapping[str, Any]) -> str:
    """Of the largest segments."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    largest = sorted(figures["segments"].items(), key=lambda segment: -segment[1]["events"])[:_MOST_PLOTTED]
    names, rows = zip(("overall", figures["overall"]), *sorted(largest, key=lambda segment: segment[0]), strict=True)
    figure, places = Figure(figsize=(7, 1.4 + 0.3 * len(rows)), layout="constrained"), range(len(rows))
    axes = figure.subplots()
    if figures["corrected"]:
        axes.hlines(places, [row["low"] for row in rows], [row["high"] for row in rows], label="95% interval")
        axes.plot([row["irrelevant"] for row in rows], places, "o", label="corrected by audits")
    axes.plot([row["uncorrected"] for row in rows], places, "x", color="0.5", label="model alone")
    axes.set_yticks(places, [name[:40] for name in names], parse_math=False)
    axes.set(xlabel="irrelevant", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(svg := io.BytesIO(), format="svg")
    return base64.b64encode(svg.getvalue()).decode()
