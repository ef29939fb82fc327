"""The open review requests as a sheet, which `streamer send labels` takes back."""

from contextlib import ExitStack
from pathlib import Path

from streamer.files.columns import Columns
from streamer.files.escapes import REVIEW_COLUMN, exact
from streamer.files.writing import check_folder, check_out, write_table
from streamer.operations.export import event_row
from streamer.operations.review.requests import ReviewRequests
from streamer.records.pairs import LABELS
from streamer.settings import Settings
from streamer.stores.interface import Store

# What the judge needs comes first. The model's answer is left out, or audits would be biased.
_COLUMNS = ("query", "title", "description", "keywords", "label", "reason", "source", "url", "locale", "event_id")


def write_sheet(store: Store, settings: Settings, out: Path, judge: str | None) -> int:
    """Write a row for each open request, and return how many there were."""
    check_out(out)
    check_folder(out)
    with ExitStack() as stack:
        requests = ReviewRequests(store, settings.scale, stack)
    names = (*_COLUMNS, "decision_id", REVIEW_COLUMN)
    rows = []
    for one in requests.open(judge):
        # `send` tells by this time whether a label that it has seen before answers this request or an earlier one.
        since = requests.open_since(one).isoformat()
        rows.append(event_row(one) | {"source": judge, "decision_id": one.decision_id, REVIEW_COLUMN: since})
    columns = Columns({name: {str} for name in names}, choices={"label": settings.scale.grades or LABELS})
    # JSON's null would retract, so a blank is an empty text.
    write_table(out, columns, (exact({name: row.get(name) or "" for name in names}) for row in rows))
    return len(rows)
