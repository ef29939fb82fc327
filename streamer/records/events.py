"""The records of the two input topics."""

import math
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from streamer.records.pairs import Label, Pair
from streamer.records.scale import grade_text

MAX_QUERY_CHARS = 1_000
MAX_AD_CHARS = 4_000
MAX_REASON_CHARS = 500


def _number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


def _lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _assume_utc(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _finite(value: object) -> object:
    """JSON can write a number that no float holds, and it would come out as null."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("has a number too large for a 64-bit float; send it as a string")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _finite(inner)
    return value


def _as_grade(value: object) -> object:
    """Producers may have had a field of this name for their own use, so no value of it spoils a label."""
    text = grade_text(value)
    return text.strip()[:100] or None if isinstance(text, str) else None


def _as_reason(value: object) -> object:
    """A review request that is sent back with a label still holds the reason for which it was requested."""
    is_reason = isinstance(value, str) and value not in ("audit", "uncertain", "tie")
    return str(value).strip()[:MAX_REASON_CHARS] or None if is_reason else None


def optional(default: Any = None) -> Any:
    """A field that is written only when it has another value, so that records stay as they were without its feature."""
    return Field(default, exclude_if=lambda value: value == default)


Name = Annotated[str, Field(max_length=512), BeforeValidator(_number_as_text)]
Id = Annotated[Name, AfterValidator(_not_blank)]
Query = Annotated[str, AfterValidator(_not_blank)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64")

    def to_json(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self)


class Ad(Record):
    id: Name | None = None
    title: str | None = None
    description: str | None = None
    keywords: list[str] | None = None
    url: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_title(cls, value: object) -> object:
        return {"title": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if not self.text:
            raise ValueError("needs a title, a description or keywords")
        return self

    @property
    def text(self) -> str:
        parts = (self.title, self.description, ", ".join(filter(str.strip, self.keywords or ())))
        return " | ".join(part.strip() for part in parts if part and part.strip())

    def paired_with(self, query: str) -> Pair:
        return Pair(query.strip()[:MAX_QUERY_CHARS], self.text[:MAX_AD_CHARS])


class Event(Record):
    """A record of `query-ad-events`."""

    event_id: Id
    query: Query
    ad: Ad
    locale: Name | None = None
    metadata: Annotated[Any, AfterValidator(_finite)] = None

    @cached_property
    def pair(self) -> Pair:
        return self.ad.paired_with(self.query)


class ExpertLabel(Record):
    """A record of `expert-labels`. A null label retracts every source's, and `withdraw` only its own source's."""

    event_id: Id
    label: Annotated[Label | None, BeforeValidator(_lower_case)]
    query: Query | None = None
    ad: Ad | None = None
    locale: Name | None = None
    decision_id: Id | None = None
    source: Name | None = None
    labeled_at: Annotated[datetime, AfterValidator(_assume_utc)] | None = None
    grade: Annotated[str | None, BeforeValidator(_as_grade)] = optional()
    reason: Annotated[str | None, BeforeValidator(_as_reason)] = optional()
    withdraw: Annotated[bool, BeforeValidator(lambda value: value is True)] = optional(False)

    @model_validator(mode="after")
    def _has_whole_pair(self) -> Self:
        if (self.query is None) != (self.ad is None):
            raise ValueError("query and ad go together: give both, or only the event_id")
        return self

    @cached_property
    def pair(self) -> Pair | None:
        return self.ad.paired_with(self.query) if self.ad and self.query else None
