"""A record of the `model-updates` log: all that is known about one `event_id`."""

from datetime import datetime
from typing import Literal, NamedTuple, Self

import orjson

from streamer.errors import Stop
from streamer.records.decisions import (
    Answer,
    DecidedBy,
    Demonstration,
    Evidence,
    PolicyStamp,
    ReviewReason,
    StudentStamp,
)
from streamer.records.events import Record
from streamer.records.pairs import Label, Pair, digest
from streamer.selection import features

SCHEMA_VERSION = 2


def generation_of(embedder_fingerprint: str) -> str:
    """Names a space of vectors and features. Records of two generations never meet."""
    return digest(embedder_fingerprint, str(features.VERSION))[:12]


class Version(NamedTuple):
    """Orders the labels of one event. The greatest wins."""

    labeled_at_us: int
    timestamp_ms: int
    partition: int
    offset: int

    def no_later_than_sent(self) -> Self:
        """A date ahead of its own record, as from a wrong time zone, would outrank the corrections that follow it."""
        return self._replace(labeled_at_us=min(self.labeled_at_us, 1000 * self.timestamp_ms))


class Judgment(Record):
    label: Label | None
    version: Version
    source: str | None = None
    decision_id: str | None = None


class StatedPair(Record):
    """The pair from the greatest label that came with one."""

    pair: Pair
    version: Version


class Shown(Record):
    id: str
    pair: Pair
    label: Label


class Awaited(Record):
    """A decision's demonstrations, while the log lacks the text of one."""

    demonstrations: list[Demonstration]
    missing: int  # the place of the first such


class Trial(Record):
    """A decision, with what it takes to learn from it."""

    decision_id: str
    decided_at: datetime
    decided_by: DecidedBy
    pair: Pair
    locale: str | None
    label: Label
    probability: float
    llm: Answer | None
    evidence: Evidence
    policy: PolicyStamp
    review: ReviewReason | None = None
    student: StudentStamp | None = None
    shown: list[Shown] | None  # None if the text of a demonstration is not to be had
    awaited: Awaited | None = None
    features: bytes | None = None


class Rehearsal(Record):
    """A labelled pair, taken as if it were new. Its own label is hidden from the evidence and the prompt."""

    pair_hash: str
    evidence: Evidence
    prompt_key: str | None = None  # of the LLM that was asked, if one was
    llm: Answer | None = None  # None also if it gave no answer
    features: bytes | None = None


class Update(Record):
    schema_version: Literal[1, 2] = 2
    generation: str
    event_id: str
    judgment: Judgment
    first_label_ms: int = 0  # the earliest record timestamp among its labels, which the join window applies to
    stated: StatedPair | None = None
    former_pairs: tuple[Pair, ...] = ()  # a few that other labels gave this id, which decisions may have been shown
    trial: Trial | None = None
    rehearsal: Rehearsal | None = None
    provisional: bool = False  # logged before its id's decisions were known. Its labels will be merged again
    vectors: bytes | None = None

    @property
    def pair(self) -> Pair | None:
        """The winning label's own pair, else the decision's, else an earlier label's."""
        if self.stated and (self.stated.version == self.judgment.version or not self.trial):
            return self.stated.pair
        return self.trial.pair if self.trial else None

    @property
    def known_pairs(self) -> list[Pair]:
        return [*self.former_pairs, *(part.pair for part in (self.trial, self.stated) if part)]


def read_update(raw: bytes) -> Update:
    """Raises ValueError for a record that no release wrote."""
    try:
        update = Update.model_validate_json(raw)
    except ValueError:
        fields = orjson.loads(raw)
        version = fields.get("schema_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > SCHEMA_VERSION:
            raise Stop(f"model-updates holds records of format {version}; upgrade this worker.") from None
        raise
    return update if update.schema_version == SCHEMA_VERSION else _from_format_1(update)


def _from_format_1(update: Update) -> Update:
    """It kept dates that were ahead of their records."""
    dated = {"judgment": update.judgment, "stated": update.stated}
    changes = {k: v.model_copy(update={"version": v.version.no_later_than_sent()}) for k, v in dated.items() if v}
    return update.model_copy(update={"schema_version": SCHEMA_VERSION, **changes})
