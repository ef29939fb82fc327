"""A measurement in sentences and as a table, for the terminal and the page."""

from collections.abc import Iterator, Mapping
from typing import Any

from streamer.errors import counted

Figures = Mapping[str, Any]
HEADINGS = ("segment", "irrelevant", "95% interval", "model alone", "events", "audited")


def table_rows(figures: Figures) -> Iterator[list[str]]:
    for name, one in (("overall", figures["overall"]), *figures["segments"].items()):
        shares = _percent(one["irrelevant"]), interval_in_words(one), _percent(one["uncorrected"])
        yield [name, *shares, f"{one['events']:,}", f"{one['audited']:,}"]


def interval_in_words(one: Figures) -> str:
    if one["irrelevant"] is None:
        return "no weight"
    if one["corrected"]:
        return f"{one['low']:.1%} to {one['high']:.1%}"
    return "uncorrected"


def sentences(figures: Figures) -> Iterator[str]:
    overall = figures["overall"]
    weighted = f", weighted by {figures['weighted_by']}" if figures["weighted_by"] else ""
    bounds = f" (95% interval {interval_in_words(overall)})" if overall["corrected"] else ""
    yield f"{overall['irrelevant']:.1%} of the ads are irrelevant{weighted}{bounds}."
    if not figures["corrected"]:
        yield "These are the model's own figures, uncorrected, and may be far off. Experts' audits correct them."
    else:
        yield (
            "An interval is for the rate behind these rows: what more traffic of the same kind would show. "
            "So it does not shrink to nothing when every row is audited."
        )
        audits = counted(overall["audited"], "audit")
        if overall["audits_alone"] >= 1.05 * overall["audited"] + 1:
            yield f"With the model, {audits} are as precise as {overall['audits_alone']:,} would be alone."
        else:
            yield f"The model adds little to the precision of the {audits}."
    if unanswered := figures["unanswered_audits"]:
        yield f"{counted(unanswered, 'audit')} had no answer. If those were the hard ones, the figures are biased."
    if gap := figures["comparison"]:
        change = f"{gap['second']} less {gap['first']}: {100 * gap['difference']:+.1f} points"
        if gap["low"] is None:
            yield f"{change}, uncorrected."
        else:
            shown = "They differ" if gap["low"] > 0 or gap["high"] < 0 else "That may be chance"
            yield f"{change} (95% interval {100 * gap['low']:+.1f} to {100 * gap['high']:+.1f}). {shown}."


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"
