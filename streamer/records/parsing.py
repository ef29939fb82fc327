"""From bytes or loose fields to a record, within the limits on size and nesting."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import pydantic_core
from pydantic import ValidationError

from streamer.errors import Reject
from streamer.records.events import Event, ExpertLabel, Record
from streamer.records.scale import Scale

MAX_EVENT_BYTES = 256 * 1024
MAX_NESTING = 64
_ESCAPES = re.compile(r"\\(\\|ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f][\da-f]{2}))", re.IGNORECASE)
R = TypeVar("R", bound=Record)


def check_size(raw: bytes, limit: int = MAX_EVENT_BYTES) -> None:
    if len(raw) > limit:
        raise Reject("too_large", f"the message has {len(raw):,} bytes; the limit is {limit:,}")


def decode(raw: bytes | None, limit: int = MAX_EVENT_BYTES) -> dict[str, Any]:
    """One JSON object within the limits. Integers keep all their digits, so metadata survives."""
    if not raw:
        raise Reject("invalid", "the message is empty; send a JSON object")
    check_size(raw, limit)
    try:
        fields = pydantic_core.from_json(_ESCAPES.sub(_mended, raw.decode("utf-8-sig")), allow_inf_nan=False)
    except UnicodeDecodeError as error:
        raise Reject("invalid", f"the message is not UTF-8 (at byte {error.start})") from None
    except ValueError as error:
        problem = str(error).replace("recursion limit exceeded", f"nesting deeper than {MAX_NESTING} levels")
        raise Reject("invalid", f"the message is not valid JSON: {problem}") from None
    if not isinstance(fields, dict):
        raise Reject("invalid", "the message must be a JSON object")
    if raw.count(b"{") + raw.count(b"[") > MAX_NESTING:
        for name, value in fields.items():
            if _depth(value) >= MAX_NESTING:
                raise Reject("invalid", f"{name[:40]}: nesting deeper than {MAX_NESTING} levels")
    return fields


def _mended(escape: re.Match[str]) -> str:
    """Java and JavaScript cut text in the middle of an emoji, and write the half that is left."""
    return r"\ufffd" if escape["half"] else escape[0]


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def validate(kind: type[R], fields: Mapping[str, Any]) -> R:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc'])) or 'record'}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()[:5]
        ]
        raise Reject("invalid", "; ".join(problems)) from None


def parse(kind: type[R], raw: bytes | None) -> R:
    return validate(kind, decode(raw))


def graded(fields: Mapping[str, Any], scale: Scale) -> dict[str, Any]:
    """An expert label's fields, with the label that follows from its grade. With no scale, a grade is only kept."""
    if fields.get("withdraw") is True:
        return {**fields, "label": None}
    if fields.get("grade") in (None, ""):
        return dict(fields)
    if "label" in fields and _is_the_models_grade(fields, scale):
        return {**fields, "grade": None}
    if scale:
        return {**fields, "grade": (grade := scale.require(fields["grade"])), "label": scale.side(grade)}
    if "label" not in fields:
        raise Reject("invalid", "label: it is missing, and a grade needs a [scale] in the settings")
    return dict(fields)


def _is_the_models_grade(fields: Mapping[str, Any], scale: Scale) -> bool:
    """A review request that is sent back with a new label still holds that."""
    chances, grade = fields.get("grade_probabilities"), scale.find(fields["grade"])
    if not (grade and isinstance(chances, dict) and all(isinstance(one, int | float) for one in chances.values())):
        return False
    side = scale.side(grade)
    was_served = (sum(chances.get(one, 0) for one in scale.relevant) >= 0.5) == (side == "relevant")
    is_likeliest = all(chances.get(grade, 0) >= chances.get(other, 0) for other in scale.on(side))
    return is_likeliest and (was_served or fields["label"] == side)


def with_id(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Give a record that has no id one from its text, the same for an event and for its label."""
    if fields.get("event_id") is not None:
        return dict(fields)
    return {**fields, "event_id": "pair-" + validate(Event, {**fields, "event_id": "-"}).pair.hash}


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A record from flat fields, in which the ad's parts stand beside the query."""
    names = {"ad_id": "id", "title": "title", "description": "description", "keywords": "keywords", "url": "url"}
    record = {name: value for name, value in flat.items() if name not in names}
    parts = {names[name]: value for name, value in flat.items() if name in names and value is not None}
    if isinstance(parts.get("keywords"), str):
        parts["keywords"] = [keyword.strip() for keyword in parts["keywords"].split(",")]
    ad = record.get("ad") or {}
    if parts and isinstance(ad, str | dict):
        record["ad"] = ({"title": ad} if isinstance(ad, str) else ad) | parts
    return record


def encode(record: Event | ExpertLabel, without: set[str] | None = None) -> bytes:
    absent = {name for name, value in record if value is None and name != "label"}
    fields = record.model_dump(mode="json", exclude=absent | (without or set()))
    if record.ad and "ad" in fields:
        fields["ad"] = record.ad.model_dump(exclude_none=True)
    return pydantic_core.to_json(fields)
