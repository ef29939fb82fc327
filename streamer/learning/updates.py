"""A record of the `model-updates` log: all that is known about one `event_id`."""

from datetime import datetime
from typing import Literal, NamedTuple

import orjson

from streamer.errors import Stop
from streamer.events import Answer, DecidedBy, Evidence, Label, Pair, PolicyStamp, Record, ReviewReason, digest
from streamer.selection import features

SCHEMA_VERSION = 1


def generation_of(embedder_fingerprint: str) -> str:
    """Names a space of vectors and features. Records of two generations never meet."""
    return digest(embedder_fingerprint, str(features.VERSION))[:12]


class Version(NamedTuple):
    """Orders the labels of one event. The greatest wins."""

    labeled_at_us: int
    timestamp_ms: int
    partition: int
    offset: int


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
    shown: list[Shown] | None  # None if the text of a demonstration was no longer to be had
    features: bytes | None = None


class Update(Record):
    schema_version: Literal[1] = 1
    generation: str
    event_id: str
    judgment: Judgment
    first_label_ms: int = 0  # the earliest record timestamp among its labels, which the join window applies to
    stated: StatedPair | None = None
    trial: Trial | None = None
    vectors: bytes | None = None

    @property
    def pair(self) -> Pair | None:
        """The winning label's own pair, else the decision's, else an earlier label's."""
        if self.stated and (self.stated.version == self.judgment.version or not self.trial):
            return self.stated.pair
        return self.trial.pair if self.trial else None


def read_update(raw: bytes) -> Update:
    """Raises ValueError for a record that no release wrote."""
    try:
        return Update.model_validate_json(raw)
    except ValueError:
        fields = orjson.loads(raw)
        version = fields.get("schema_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > SCHEMA_VERSION:
            raise Stop(f"model-updates holds records of format {version}; upgrade this worker.") from None
        raise
