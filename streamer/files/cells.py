"""From a row's fields to a record."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any, TypeVar

import pydantic_core

from streamer.errors import Reject
from streamer.files.dates import read_date
from streamer.files.layout import RETRACT, TEXT_FIELDS, Layout, missing_fields
from streamer.files.rows import is_filled
from streamer.records.events import Event, ExpertLabel
from streamer.records.judges import Vote
from streamer.records.pairs import LABELS, Label, Pair
from streamer.records.parsing import decode, nest, validate, with_id
from streamer.records.scale import Scale, grade_key

Input = TypeVar("Input", Event, ExpertLabel)

_LABEL_WORDS: dict[str, Label] = {"relevant": "relevant", "irrelevant": "irrelevant", "not relevant": "irrelevant"}
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|gesamt|gesamtergebnis|summe|totale)( ?[:(–-].*)?", re.IGNORECASE)
_NO_TEXT = re.compile(r"[\s–—-]*")
_NEGATIVE = re.compile(r"[0nf-]|bad|poor|irr|un", re.IGNORECASE)
_SPREADSHEET_ERRORS = ("#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#ERROR!")
_ROUNDED_FROM = 1e15


class Unlabelled(Reject):
    def __init__(self) -> None:
        super().__init__("invalid", "label: it is empty")


class UnknownLabel(Reject):
    def __init__(self, value: str, scale: Scale) -> None:
        advice = f"say what it means, as in {likely_meaning(value)}"
        known = f"the grades are {', '.join(scale.grades)}; or " if scale else ""
        super().__init__("invalid", f"label: '{value}' is unknown; {known}{advice}")
        self.value = value


def likely_meaning(value: str) -> str:
    return f"--label-value '{value}={'irrelevant' if _NEGATIVE.match(value) else 'relevant'}'"


def without_errors(name: str, values: list[Any]) -> list[Any]:
    """A failed lookup or formula is no text to judge."""
    errors = [value for value in values if name in TEXT_FIELDS and value in _SPREADSHEET_ERRORS]
    if errors and name in ("query", "ad", "title"):
        raise Reject("invalid", f"{name}: the cell holds a spreadsheet's error, {errors[0]}")
    return [value for value in values if value not in errors]


def is_total(cells: Mapping[str, Any], fields: Mapping[str, Any]) -> bool:
    """A report's summary row. A search for `total` has an ad, or a label."""
    if any(not _NO_TEXT.fullmatch(str(fields.get(name) or "")) for name in (*TEXT_FIELDS[1:], "label", "grade")):
        return False
    return bool(_TOTAL.fullmatch(str(next(filter(is_filled, cells.values()), "")).strip()))


def field_value(name: str, values: Sequence[Any]) -> Any:
    """Typed formats make numbers and dates of ids, labels, and queries such as 501. Several columns are joined."""
    if len(values) > 1:
        return (", " if name == "keywords" else " | ").join(str(field_value(name, [value])) for value in values)
    (value,) = values
    if name == "labeled_at" and not isinstance(value, date):
        return value
    if name == "metadata" or isinstance(value, dict | list | bytes | date | Decimal):
        try:
            return pydantic_core.to_jsonable_python(value, bytes_mode="utf8", inf_nan_mode="null")
        except ValueError:
            raise Reject("invalid", f"{name}: it holds bytes that are not UTF-8") from None
    if isinstance(value, float) and value.is_integer():
        return f"{value:.5E}" if name == "event_id" and abs(value) >= _ROUNDED_FROM else str(int(value))
    return value if value is None else str(value).strip()


def pair_of(fields: Mapping[str, Any]) -> Pair:
    """No field but the texts can spoil it."""
    texts = {name: fields[name] for name in TEXT_FIELDS if name in fields}
    if missing := missing_fields(texts, labelled=False):
        raise Reject("invalid", f"{missing[0]}: it is empty")
    return validate(Event, nest(texts) | {"event_id": "-"}).pair


def label_meanings(layout: Layout, values: Callable[[], Iterable[object]]) -> dict[str, Vote]:
    """What each value of a label column stands for, by its `grade_key`; and by its spelling, where that must decide.

    A grade may be called `Irrelevant`. That word is then read as the column's other `values` are: as a grade among
    grades, and as a label among labels. Among both, or neither, it is the grade only if it is spelled as the grade is.
    """
    scale = layout.scale
    labels = {word: Vote(label) for word, label in _LABEL_WORDS.items()}
    grades = {grade_key(grade): Vote(scale.side(grade), grade) for grade in scale.grades}
    meanings = labels | grades
    if shared := labels.keys() & grades.keys():
        others = {grade_key(value) for value in values()} - shared
        if others & labels.keys() or not others & grades.keys():
            meanings = grades | labels
        if bool(others & labels.keys()) == bool(others & grades.keys()):
            meanings |= {grade: Vote(scale.side(grade), grade) for grade in scale.grades}
    for value, name in layout.label_values.items():
        meanings.pop(value, None)
        meanings[grade_key(value)] = (
            Vote() if name == RETRACT else labels[name] if name in LABELS else grades[grade_key(name)]
        )
    return meanings


class RecordMaker:
    def __init__(self, layout: Layout, label_values: Callable[[], Iterable[object]], *, from_spreadsheet: bool) -> None:
        """`label_values` gives those of all the rows. It is seldom called."""
        self._scale, self._meanings = layout.scale, label_meanings(layout, label_values)
        self._date_format = layout.date_format
        self._from_spreadsheet = from_spreadsheet

    def make(self, kind: type[Input], fields: Mapping[str, Any]) -> Input:
        flat = dict(fields)
        if self._from_spreadsheet and "event_id" in flat:
            flat["event_id"] = _repaired_id(flat["event_id"])
        if kind is ExpertLabel:
            flat |= self._verdict(flat)
            if isinstance(flat.get("labeled_at"), str):
                flat["labeled_at"] = read_date(flat["labeled_at"].strip(), self._date_format)
        if missing := missing_fields(flat, labelled=kind is ExpertLabel):
            raise Reject("invalid", f"{missing[0]}: it is empty")
        record = validate(kind, with_id(nest(flat)))
        decode(record.to_json())  # the worker's own limits
        return record

    def _verdict(self, fields: Mapping[str, Any]) -> dict[str, str | None]:
        if "label" in fields and fields["label"] is None:
            return {"label": None}
        if self._scale and fields.get("grade") is not None:
            grade = self._scale.find(fields["grade"]) or self._meaning(fields["grade"]).grade
            side = self._scale.side(grade) if grade else self._meaning(fields["grade"]).label
            if "label" in fields and self._meaning(fields["label"]).label != side:
                raise Reject("invalid", "label: it contradicts the grade; correct one of them, or empty it")
            return {"label": side, "grade": grade}
        if "label" not in fields:
            raise Unlabelled
        meaning = self._meaning(fields["label"])
        if "grade" in fields and fields["label"] in LABELS:
            meaning = Vote(meaning.label)
        return {"label": meaning.label, "grade": meaning.grade if self._scale else fields.get("grade")}

    def _meaning(self, value: object) -> Vote:
        if not (meaning := self._meanings.get(str(value)) or self._meanings.get(grade_key(value))):
            raise UnknownLabel(str(value)[:40], self._scale)
        return meaning


def _repaired_id(event_id: object) -> object:
    """Spreadsheets take ids for numbers. Sent as they come back, they would never meet their events."""
    if isinstance(event_id, str) and re.fullmatch(r"\d[.,]\d+E\+\d+", event_id):
        raise Reject("invalid", f"event_id: a spreadsheet has rounded it to {event_id}; export the column as text")
    return re.sub(r"^(\d+)\.0$", r"\1", event_id) if isinstance(event_id, str) else event_id
