"""From a row's cells to its fields: which cell holds what, and whether it holds what it seems to."""

from collections.abc import Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import pydantic_core

from streamer.errors import Reject, Stop
from streamer.files.columns import as_json
from streamer.files.escapes import (
    GROUP_OF_QUERIES,
    INTEGER_WITH_POINT,
    ROUNDED_NUMBER,
    SPREADSHEET_ERROR,
    TURNED_INTO_A_DATE,
    Exact,
    Formula,
    looks_damaged,
)
from streamer.files.layout import AD_FIELDS, TEXT_FIELDS, Layout, cell_at
from streamer.files.rows import heading_of, is_filled
from streamer.records.damage import has_bad_bytes
from streamer.records.plain_text import JOINER, is_placeholder

_VERDICTS = ("label", "grade")
# Pairs' hashes rest on this list, so it must not grow.
_ERRORS_LEFT_OUT = ("#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#ERROR!")
_ROUNDED_FROM = 1e15


class Judgment(NamedTuple):
    source: str | None
    label: Any
    labeled_at: Any = None


class Fields(NamedTuple):
    values: dict[str, Any]  # by field. An empty one is left out
    judges: Sequence[Judgment] = ()  # where the row holds several labels
    is_group: bool = False  # Its query stands for many, as `(Low volume terms)` does.
    faults: Mapping[str, Reject] = {}  # by field. They spoil a record, but not the pair

    def per_judge(self) -> list[dict[str, Any]]:
        """Return the fields of each label that the row holds."""
        own = ({name: value for name, value in one._asdict().items() if value is not None} for one in self.judges)
        return [self.values | fields for fields in own] or [self.values]


class FieldReader:
    def __init__(self, layout: Layout, origin: str, *, null_retracts: bool = False) -> None:
        """`origin` names the rows in a message. With `null_retracts`, a null label is a retraction, as on a topic."""
        self._layout = layout
        self._origin = origin
        self._null_retracts = null_retracts
        self.sources = lru_cache(64)(layout.sources)

    def read(self, cells: Mapping[str, Any]) -> Fields:
        """Raise Reject if the query or the ad is damaged, and Stop if it is not clear which column to read."""
        values: dict[str, Any] = {}
        judges: Sequence[Judgment] = ()
        faults = {}
        found = {
            name: {source: single(cell_at(source, cells), name) for source in sources}
            for name, sources in self.sources(tuple(cells)).items()
        }
        for name, by_source in found.items():
            filled = {source: cell for source, cell in by_source.items() if _counts(name, cell)}
            named = len(self._layout.columns.get(name, ()))
            if name in _VERDICTS and named > 1:
                judges = [Judgment(heading_of(at).strip(), field_value(name, one)) for at, one in filled.items()]
            elif name == "metadata" and named > 1:
                values[name] = {heading_of(at).strip(): field_value(name, one) for at, one in filled.items()}
            elif len(filled) > max(1, named):
                if name not in ("grade", "reason"):  # Those are extras, and a file's own columns may have their names.
                    raise Stop(f"{self._origin} has two columns for '{name}'. Choose one with --column {name}=NUMBER.")
            elif filled:
                try:
                    values[name] = _joined(name, [_undamaged(name, cell) for cell in filled.values()])
                except Reject as error:
                    if name in TEXT_FIELDS:
                        raise
                    faults[name] = error
            elif name == "grade":
                values[name] = None  # The label column beside it then holds only labels.
            elif name == "label" and self._null_retracts and any(cells.get(at, "") is None for at in by_source):
                values[name] = None
        # A placeholder stays in an ad that has other text, since the ad's hash rests on it. The models never see it.
        if not any(_has_text(cell) for name in AD_FIELDS for cell in found.get(name, {}).values()):
            values = {name: value for name, value in values.items() if name not in AD_FIELDS}
        if isinstance(values.get("label"), list):
            judges = _listed_judges(values)
        return Fields(values, judges, any(map(_is_group, found.get("query", {}).values())), faults)

    def trusting(
        self, cells: Mapping[str, Any], fields: Sequence[str] = ("event_id", *TEXT_FIELDS)
    ) -> Mapping[str, Any]:
        """Return cells that went through no spreadsheet, with any that only look damaged marked as exact."""
        sources = self.sources(tuple(cells))
        marked = {
            source: Exact(cell)
            for name in fields
            for source in sources.get(name, ())
            if type(cell := cells.get(source)) is str
            and (looks_damaged(cell) or (name == "event_id" and is_placeholder(cell)))
        }
        return {**cells, **marked} if marked else cells


def field_value(name: str, cell: Any) -> Any:
    """Return a cell as a field's value. Typed formats make numbers of ids, labels, and queries such as 501."""
    if isinstance(cell, str):
        return str(cell) if isinstance(cell, Exact) else cell.strip()
    if name == "labeled_at" or cell is None:
        return cell
    if name == "metadata" or isinstance(cell, dict | list | bytes | date | Decimal):
        try:
            value = pydantic_core.to_jsonable_python(cell, bytes_mode="utf8", inf_nan_mode="null")
        except ValueError:
            raise Reject("invalid", f"{name}: it holds bytes that are not UTF-8") from None
        is_list_of_texts = name in ("ad", "title", "description") and isinstance(value, list)
        return as_json(value).decode() if is_list_of_texts else value
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def single(cell: Any, name: str) -> Any:
    """A list of one item is that item, as labelling tools write a choice."""
    if isinstance(cell, list) and name in AD_FIELDS:
        cell = [item for item in cell if item is not None]
    while isinstance(cell, list) and len(cell) == 1 and name not in ("keywords", "metadata"):
        (cell,) = cell
    return cell


def _counts(name: str, cell: Any) -> bool:
    """Return whether a cell gives its field a value."""
    if type(cell) is not str:
        return is_filled(cell)
    text = cell.strip()
    if name in ("description", "keywords") and text in _ERRORS_LEFT_OUT:
        return False
    if name in (*AD_FIELDS, *_VERDICTS, "metadata") or (name == "query" and text.isalpha()):
        return bool(text)  # A dash may be a grade, and people do search for `null`.
    return bool(text) and not is_placeholder(text)


def _has_text(cell: Any) -> bool:
    if type(cell) is not str:
        return is_filled(cell)
    return is_filled(cell) and not is_placeholder(cell) and not SPREADSHEET_ERROR.fullmatch(cell.strip())


def _is_group(query: Any) -> bool:
    return type(query) is str and bool(GROUP_OF_QUERIES.fullmatch(query.strip()))


def _undamaged(name: str, cell: Any) -> Any:
    """Return the cell's value. Raise Reject if a spreadsheet or an encoding has lost what it was."""
    if isinstance(cell, Formula):
        raise Reject("invalid", f"{name}: it is a formula with no saved value; open the workbook and save it")
    if has_bad_bytes(cell):
        raise Reject("invalid", f"{name}: it is not UTF-8, though other text in the file is; type it again")
    value = field_value(name, cell)
    if name == "query" and isinstance(value, dict | list):
        raise Reject(
            "invalid", "query: it holds several; give an object for each row, as pandas' orient='records' does"
        )
    if isinstance(cell, Exact) or name not in ("event_id", "query", "ad", "title"):
        return value
    text = str(value)
    if SPREADSHEET_ERROR.fullmatch(text):
        raise Reject("invalid", f"{name}: the cell holds a spreadsheet's error, {text}")
    if name in ("event_id", "query"):
        if ROUNDED_NUMBER.fullmatch(text) or (isinstance(cell, float) and abs(cell) >= _ROUNDED_FROM):
            raise Reject("invalid", f"{name}: a spreadsheet has rounded it to {cell}; export the column as text")
        is_date = isinstance(cell, date | time | timedelta) or TURNED_INTO_A_DATE.fullmatch(text)
        if is_date and name == "query":
            raise Reject("invalid", f"query: a spreadsheet has turned it into a date, {text}; export it as text")
    whole = INTEGER_WITH_POINT.fullmatch(text) if name == "event_id" else None
    return whole[1] if whole else value


def _joined(name: str, values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else (", " if name == "keywords" else JOINER).join(map(str, values))


def _listed_judges(values: dict[str, Any]) -> list[Judgment]:
    """Take the lists out of a row's values. Labelling tools list answers, judges and dates apart."""
    size = len(values["label"])
    lists = {name: values.pop(name) for name in Judgment._fields if isinstance(values.get(name), list)}
    columns = [lists[name] if len(lists.get(name, ())) == size else [None] * size for name in Judgment._fields]
    judges = (
        Judgment(*(field_value(name, single(cell, name)) for name, cell in zip(Judgment._fields, cells, strict=True)))
        for cells in zip(*columns, strict=True)
    )
    return [judge for judge in judges if is_filled(judge.label)]
