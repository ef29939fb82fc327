"""A measurement as one HTML file. Its chart is plain HTML, so that names in any script wrap and are shown whole."""

import math
from pathlib import Path

from streamer.errors import Stop
from streamer.files.permissions import replacing
from streamer.files.writing import check_folder, explaining
from streamer.measuring.words import HEADINGS, Figures, interval_in_words, sentences, table_rows
from streamer.pages import render

_MOST_CHARTED = 40
_TITLE = b"<title>streamer: the share of irrelevant ads</title>"


def check_page(out: Path) -> None:
    """Raise Stop unless a page can be written there, in place of nothing or of an earlier page."""
    check_folder(out)
    if out.exists() and out.stat().st_size:
        with explaining(out), out.open("rb") as file:
            if _TITLE not in file.read(1_000):
                raise Stop(f"{out} exists, and is no earlier page of `measure`. Choose another --out, or delete it.")


def write_page(out: Path, figures: Figures) -> None:
    weighed = [(name, one) for name, one in figures["segments"].items() if one["irrelevant"] is not None]
    largest = sorted(weighed, key=lambda segment: -segment[1]["events"])[:_MOST_CHARTED]
    charted = [("overall", figures["overall"]), *sorted(largest, key=lambda segment: segment[0])]
    highest = max(max(one["uncorrected"], one["high"] if one["corrected"] else 0) for _, one in charted)
    values = {
        "sentences": list(sentences(figures)),
        "notes": figures["notes"],
        "charted": charted,
        "not_charted": len(figures["segments"]) - len(largest),
        "axis_end": max(1, math.ceil(10 * highest)) / 10,
        "headings": HEADINGS,
        "rows": table_rows(figures),
    }
    filters = {"interval_in_words": interval_in_words}
    page = render(Path(__file__).with_name("page.html"), values, filters)
    with explaining(out), replacing(out) as unfinished:
        unfinished.write_text(page, encoding="utf-8")
