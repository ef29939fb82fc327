"""The `comparison` of `report.json`: what the `--compare` file changed, and what came of it."""

from typing import Any

from streamer.evaluation.candidate import Candidate
from streamer.evaluation.intervals import accuracy_interval, gain
from streamer.evaluation.redaction import shareable
from streamer.settings import Settings


def comparison_figures(rival: Candidate, usual: Candidate) -> dict[str, Any]:
    """Return the rival's figures. Each difference is the rival's accuracy less that of the usual settings."""
    return {
        **_summary(rival),
        "against": _summary(usual),
        "llm": gain(rival.llm, usual.llm),
        "final": gain(rival.final, usual.final),
        "flips": _flips(rival, usual),
    }


def changed_settings(before: Settings, after: Settings) -> list[dict[str, Any]]:
    """Return each setting that differs, with both its values, less any secret."""
    shown_before = shareable(before).tables
    shown_after = shareable(after).tables
    return [
        {"setting": f"{name}.{key}", "before": shown_before[name].get(key), "after": shown_after[name].get(key)}
        for name, section in before
        for key in type(section).model_fields
        if getattr(section, key) != getattr(getattr(after, name), key)
    ]


def _summary(candidate: Candidate) -> dict[str, Any]:
    return {
        "row": candidate.name,
        "calibration_turned_off": candidate.with_calibration is not None,
        "accuracy": accuracy_interval(candidate.final),
        "unanswered": candidate.unanswered,
        "million_pairs": candidate.million_pairs(),
    }


def _flips(rival: Candidate, usual: Candidate) -> list[dict[str, Any]]:
    """Return every pair whose final label differs. Those that the rival gets wrong come first."""
    flips = []
    for case, before, after in zip(usual.test, usual.final, rival.final, strict=True):
        if before.label != after.label:
            effect = "fixed" if after.right else "broken" if before.right else "still wrong"
            flips.append(case.described() | {"before": before.label, "after": after.label, "effect": effect})
    return sorted(flips, key=lambda flip: flip["effect"])
