"""The sheets that judges fill in: those of review requests, and those of audits.

A spreadsheet may change any cell that looks like a number, a date or a formula. So a review sheet's row also holds its
request as one word of letters and digits, from which the label is made. The other cells are there to be read.
"""

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, Self

from streamer.errors import Reject, Stop
from streamer.files.columns import Columns, cell_text
from streamer.files.escapes import REQUEST_COLUMN, Exact, exact, unescaped
from streamer.files.saved import SavedTable
from streamer.records.events import MAX_AD_CHARS, Record
from streamer.records.pairs import normalise
from streamer.records.parsing import MAX_EVENT_BYTES
from streamer.records.plain_text import JOINER

_PREFIX = "request"
_CUT = " … [cut here]"
_WIDTHS = {"query": 30, "ad": 60, "title": 45, "description": 50, "keywords": 25, "label": 14, "reason": 35}


class SheetRequest(Record):
    version: Literal[1] = 1
    event_id: str
    decision_id: str
    query: str
    ad: str
    locale: str | None
    source: str  # for a row whose own source is empty
    requested_at: datetime

    def as_cell(self) -> str:
        return _PREFIX + base64.b64encode(zlib.compress(self.to_json()), b"._").decode().rstrip("=")

    @classmethod
    def from_cell(cls, cell: object) -> Self:
        """Raise Reject if the cell has been changed, which zlib's checksum shows."""
        unpacker = zlib.decompressobj()
        with suppress(ValueError, zlib.error):
            packed = base64.b64decode(cell_text(cell).strip().removeprefix(_PREFIX) + "==", b"._")
            content = unpacker.decompress(packed, MAX_EVENT_BYTES)
            if unpacker.eof:
                return cls.model_validate_json(content)
        raise Reject("invalid", f"{REQUEST_COLUMN}: it has been changed; copy it back from the sheet that went out")


def as_requested(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return a review sheet's row with the cells that went out, and the judge's answer. Raise Reject if it is lost."""
    request = SheetRequest.from_cell(cells[REQUEST_COLUMN])
    sent = request.model_dump(include={"event_id", "decision_id", "query", "locale"})
    sent |= {"title": request.ad, "description": None, "keywords": None, "url": None}
    given = cell_text(cells.get("source")).strip()
    source = Exact(request.source) if given in ("", request.source.lstrip("0")) else cells["source"]
    return {**cells, **exact(sent), "source": source}


def check_alignment(saved: SavedTable) -> None:
    """Raise Stop if some of a review sheet's columns were sorted without the others."""
    requests = {}
    for row in saved.rows():
        with suppress(Reject):
            requests[row.line] = row.cells, SheetRequest.from_cell(row.cells.get(REQUEST_COLUMN))
    for column, name in (("query", "query"), ("event_id", "event_id"), ("title", "ad")):
        sent = {_opening(getattr(request, name)) for _, request in requests.values()}
        for line, (cells, request) in requests.items():
            shown = _opening(cell_text(unescaped(cells.get(column), formulas=True)))
            # A spreadsheet may turn 007 into another row's 7, so only a text with a letter counts.
            if shown != _opening(getattr(request, name)) and shown in sent and any(map(str.isalpha, shown)):
                raise Stop(
                    f"{saved.place(line)}: the {column} belongs with another row's {REQUEST_COLUMN}, as after a sort "
                    "of only some columns. Undo that, so that no answer lands on another pair."
                )


def _opening(text: str) -> str:
    """Return as much of a text as both a title and the ad that was joined from it have."""
    return normalise(text.strip()[:500].partition(JOINER)[0])


def sheet_columns(names: Iterable[str], choices: Sequence[str], guidelines: Sequence[str]) -> Columns:
    kinds: dict[str, set[type]] = {name: {str} for name in names}
    return Columns(kinds, choices={"label": choices}, widths=_WIDTHS, guidelines=guidelines)


def sheet_row(names: Iterable[str], cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row with its long texts cut. A blank is an empty text, since JSON's null would be a retraction."""
    row = {name: cells.get(name) or "" for name in names}
    return exact({name: cell if name == REQUEST_COLUMN else _shortened(cell) for name, cell in row.items()})


def _shortened(cell: Any) -> Any:
    """The cut comes after all that makes the pair, so the row still holds the same pair."""
    if len(cell_text(cell)) <= MAX_AD_CHARS:
        return cell
    text = ", ".join(map(str, cell)) if isinstance(cell, list) else cell_text(cell).strip()
    return text if len(text) <= MAX_AD_CHARS else text[:MAX_AD_CHARS] + _CUT
