"""Tells text from what only looks like it, in other people's files and in the product's own.

In other people's files, `#N/A` is a failed lookup, `NULL` is an empty cell and `1.5E+10` is a number that a spreadsheet
has rounded. But a record may really hold those texts. So the product writes them in a way that reads back unchanged:

- In CSV, TSV and workbooks, such a text gets an apostrophe in front. So does a formula in CSV and TSV.
- JSON and Parquet go through no spreadsheet, so there a table of the product's records is taken at its word.

The product knows its own files by their columns, and takes an apostrophe off in no others.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from streamer.records.plain_text import is_placeholder

REVIEW_COLUMN = "requested_at"
REQUEST_COLUMN = "streamer_request"
AUDIT_COLUMN = "audit_line"
EXPORTED_LABELS = ("event_id", "query", "title", "label", "grade", "reason", "source", "labeled_at")
# Tables of records: exported labels and decisions, review and audit sheets, and the pairs of an evaluation.
_RECORD_MARKS = (
    set(EXPORTED_LABELS),
    {"decision_id", "decided_at", "decided_by"},
    {REVIEW_COLUMN, "decision_id"},
    {REQUEST_COLUMN},
    {AUDIT_COLUMN},
    {"event_id", "query", "ad", "expert"},
)
_LABEL_OUTPUT_MARK = "decided_by"
_CHOSEN_FROM_A_LIST = ("label", "grade")

JSON_OPENINGS = ('["', '{"', "[{")
SPREADSHEET_ERROR = re.compile(
    r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|SPILL!|CALC!|ERROR!|NV|WERT!|BEZUG!|NOM\?|VALEUR!)"
)
ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d\d+")
INTEGER_WITH_POINT = re.compile(r"(\d+)\.0")
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mrz|Mai|Okt|Dez)"
TURNED_INTO_A_DATE = re.compile(rf"\d\d?-{_MONTH}(-\d\d)?|{_MONTH}-\d\d|\d\d\. {_MONTH}|\d{{4}}-\d\d-\d\d[ T]00:00:00")
GROUP_OF_QUERIES = re.compile(r"[(（][^()（）]+[)）]")  # such as `(Low volume terms)`
_DAMAGE = (SPREADSHEET_ERROR, ROUNDED_NUMBER, INTEGER_WITH_POINT, TURNED_INTO_A_DATE)
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_HARMLESS = re.compile(r"\s*([+-]?[\d.,]+([eE][+-]?\d+)?%?|-+)\s*")


class Exact(str):
    """A text that means just what it says, whatever it looks like."""


class Formula(str):
    """A workbook's formula that has no saved value."""


def holds_records(headings: Collection[str]) -> bool:
    return any(marks.issubset(headings) for marks in _RECORD_MARKS)


def is_own(headings: Collection[str]) -> bool:
    return _LABEL_OUTPUT_MARK in headings or holds_records(headings)


def exact(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record's cells with their texts marked as exact."""
    return {
        name: Exact(value) if isinstance(value, str) and value and name not in _CHOSEN_FROM_A_LIST else value
        for name, value in cells.items()
    }


def looks_damaged(text: str) -> bool:
    """Return whether the text looks like something that a spreadsheet has left."""
    return any(pattern.fullmatch(text) for pattern in _DAMAGE)


def escaped(text: str, *, formulas: bool) -> str:
    """Return the text for a cell. With `formulas`, a text that a spreadsheet would run is escaped too."""
    if text.startswith("'"):
        needs_escape = _may_be_escaped(text, formulas)
    else:
        needs_escape = (formulas and _is_formula(text)) or (isinstance(text, Exact) and _would_be_misread(text))
    return f"'{text}" if needs_escape else text


def unescaped(cell: Any, *, formulas: bool) -> Any:
    is_escaped = isinstance(cell, str) and cell.startswith("'") and _may_be_escaped(cell, formulas)
    return Exact(cell[1:]) if is_escaped else cell


def _may_be_escaped(text: str, formulas: bool) -> bool:
    """Other texts that start with an apostrophe, such as `'tis the season`, are left as they are."""
    bare = text.lstrip("'")
    return _would_be_misread(bare) or (formulas and _is_formula(bare))


def _would_be_misread(text: str) -> bool:
    is_json = text.startswith(JSON_OPENINGS)
    is_padded = text != text.strip()
    return is_padded or is_json or is_placeholder(text) or looks_damaged(text) or bool(GROUP_OF_QUERIES.fullmatch(text))


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _HARMLESS.fullmatch(text)
