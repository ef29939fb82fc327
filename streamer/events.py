"""The records on the public topics, and the limits on what is accepted."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic_core
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from streamer.errors import Reject, Usage

MAX_EVENT_BYTES = 256 * 1024
MAX_NESTING = 64
MAX_QUERY_CHARS = 1_000
MAX_AD_CHARS = 4_000

_ESCAPES = re.compile(r"\\(\\|ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f][\da-f]{2}))", re.IGNORECASE)

Label = Literal["relevant", "irrelevant"]
LABELS: tuple[Label, Label] = ("relevant", "irrelevant")
DecidedBy = Literal["llm", "cache", "expert", "pool"]
SkipReason = Literal["not_decided_by_llm", "no_demonstrations", "demonstration_changed", "pair_changed"]
ReviewReason = Literal["uncertain", "audit"]
Evidence = dict[str, float]


def sign(label: Label) -> int:
    return 1 if label == "relevant" else -1


def likelier(probability: float) -> Label:
    return "relevant" if probability >= 0.5 else "irrelevant"


def digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=8).hexdigest()


def in_share(event_id: str, purpose: str, share: float) -> bool:
    """Sample events the same way on every worker and retry, and independently for each purpose."""
    return int(digest(purpose, event_id), 16) < share * 2**64


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class Pair:
    """The text that gets a label. The model sees nothing else of an event."""

    query: str
    ad: str

    @cached_property
    def hash(self) -> str:
        return digest(normalise(self.query), normalise(self.ad))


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


Name = Annotated[str, Field(max_length=512), BeforeValidator(_number_as_text)]
Id = Annotated[Name, AfterValidator(_not_blank)]
Query = Annotated[str, AfterValidator(_not_blank)]
Probability = Annotated[float, Field(ge=0, le=1)]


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
    """A record of `expert-labels`. A null label retracts."""

    event_id: Id
    label: Annotated[Label | None, BeforeValidator(_lower_case)]
    query: Query | None = None
    ad: Ad | None = None
    locale: Name | None = None
    decision_id: Id | None = None
    source: Name | None = None
    labeled_at: Annotated[datetime, AfterValidator(_assume_utc)] | None = None

    @model_validator(mode="after")
    def _has_whole_pair(self) -> Self:
        if (self.query is None) != (self.ad is None):
            raise ValueError("query and ad go together: give both, or only the event_id")
        return self

    @cached_property
    def pair(self) -> Pair | None:
        return self.ad.paired_with(self.query) if self.ad and self.query else None


class Answer(Record):
    """What the LLM itself said."""

    model: str
    prompt_version: str
    label: Label
    probability: Probability | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = Field(0, exclude=True)  # only for the bill

    @property
    def usage(self) -> Usage:
        return Usage(self.prompt_tokens, self.completion_tokens, self.cached_tokens)


class Demonstration(Record):
    id: str
    pair_hash: str
    label: Label
    score: float


class PolicyStamp(Record):
    name: str
    generation: str
    version: int
    explored: bool
    round: int | None = None  # of the comparison with the control


class Decision(Event):
    """A record of `labeled-events`."""

    schema_version: Literal[1] = 1
    decision_id: str
    decided_at: datetime
    label: Label
    probability: Probability
    decided_by: DecidedBy
    llm: Answer | None
    demonstrations: list[Demonstration]
    evidence: Evidence
    policy: PolicyStamp
    review: ReviewReason | None = None


class ReviewRequest(Decision):
    """A record of `review-requests`."""

    reason: ReviewReason


R = TypeVar("R", bound=Record)


def decode(raw: bytes | None) -> dict[str, Any]:
    """One JSON object within the limits. Integers keep all their digits, so metadata survives."""
    if not raw:
        raise Reject("invalid", "the message is empty; send a JSON object")
    if len(raw) > MAX_EVENT_BYTES:
        raise Reject("too_large", f"the message has {len(raw):,} bytes; the limit is {MAX_EVENT_BYTES:,}")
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
