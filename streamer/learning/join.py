"""Merges expert labels and decisions into a key's record.

Invariants:
- The result depends on which labels and decisions were seen, never on their order or on repeats.
- A record never goes back to an older label, and never loses its decision.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta

import numpy as np

from streamer.embedding.embedder import Embedder
from streamer.errors import Reject
from streamer.events import Decision, ExpertLabel, Pair, sign
from streamer.learning.replica import Replica
from streamer.learning.updates import Judgment, Shown, StatedPair, Trial, Update, Version
from streamer.selection.features import Features
from streamer.selection.situation import Candidates
from streamer.selection.text import overlap
from streamer.vectors import Floats, pack, unpack

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_CLOCK_SKEW_US = timedelta(days=1) // _MICROSECOND

Versioned = tuple[ExpertLabel, Version]


def version_of(label: ExpertLabel, timestamp_ms: int, partition: int, offset: int) -> Version:
    labeled_at_us = _microseconds(label.labeled_at) if label.labeled_at else 1000 * timestamp_ms
    if labeled_at_us > min(1000 * timestamp_ms, _microseconds(datetime.now(UTC))) + _CLOCK_SKEW_US:
        raise Reject("invalid", "labeled_at: over a day in the future, so it would outrank every correction")
    return Version(labeled_at_us, timestamp_ms, partition, offset)


def _microseconds(moment: datetime) -> int:
    """Times are compared as integers, since a producer's timestamp can be past any date."""
    return (moment - _EPOCH) // _MICROSECOND


class Joiner:
    def __init__(self, replica: Replica, embedder: Embedder, window: timedelta) -> None:
        self._replica = replica
        self._embedder = embedder
        self._window = window

    def merge(
        self, labels: Sequence[Versioned], newly_decided: Iterable[str], fetch: Callable[[set[str]], list[Decision]]
    ) -> list[Update]:
        """The records that change. `fetch` gives every decision known for some event ids."""
        before = self._replica.records({label.event_id for label, _ in labels} | set(newly_decided))
        records = dict(before)
        for label, version in labels:
            records[label.event_id] = self._with_label(records.get(label.event_id), label, version)
        for decision in fetch(set(records)):
            if self._prefers(record := records[decision.event_id], decision):
                records[decision.event_id] = record.model_copy(update={"trial": self._trial(decision, records)})
        changed = [record for key, record in records.items() if record != before.get(key)]
        return with_vectors(changed, self._embedder, self._replica)

    def _with_label(self, record: Update | None, label: ExpertLabel, version: Version) -> Update:
        judgment = Judgment(label=label.label, version=version, source=label.source, decision_id=label.decision_id)
        first = {"first_label_ms": min(version.timestamp_ms, record.first_label_ms) if record else version.timestamp_ms}
        record = record or Update(generation=self._replica.generation, event_id=label.event_id, judgment=judgment)
        record = record.model_copy(update=first)
        if version > record.judgment.version:
            record = record.model_copy(update={"judgment": judgment})
        if label.pair and (not record.stated or version > record.stated.version):
            record = record.model_copy(update={"stated": StatedPair(pair=label.pair, version=version)})
        return record

    def _prefers(self, record: Update, decision: Decision) -> bool:
        """The decision that the label names, else the earliest within the window."""
        if 1000 * record.first_label_ms - _microseconds(decision.decided_at) > self._window // _MICROSECOND:
            return False

        def rank(one: Trial | Decision) -> tuple[bool, datetime, str]:
            return one.decision_id != record.judgment.decision_id, one.decided_at, one.decision_id

        return not record.trial or rank(decision) < rank(record.trial)

    def _trial(self, decision: Decision, unwritten: dict[str, Update]) -> Trial:
        records = self._replica.records({shown.id for shown in decision.demonstrations})
        shown = []
        for logged in decision.demonstrations:
            known = (found[logged.id].pair for found in (records, unwritten) if logged.id in found)
            if pair := next((pair for pair in known if pair and pair.hash == logged.pair_hash), None):
                shown.append(Shown(id=logged.id, pair=pair, label=logged.label))
        logged_fields = {name: value for name, value in decision if name in Trial.model_fields}
        complete = len(shown) == len(decision.demonstrations)
        return Trial(**logged_fields | {"pair": decision.pair, "shown": shown if complete else None})


def with_vectors(records: Sequence[Update], embedder: Embedder, replica: Replica | None = None) -> list[Update]:
    """Fill in the vectors and features, which are a cache of the texts. The pool's own vectors spare work."""
    unfeatured = {r.event_id: r.trial for r in records if r.trial and r.trial.shown and not r.trial.features}
    pairs = [record.pair for record in records if record.pair]
    for trial in unfeatured.values():
        pairs += [trial.pair, *(shown.pair for shown in trial.shown or ())]
    vectors = _vectors_of(pairs, embedder, replica)
    filled = []
    for record in records:
        changes: dict[str, object] = {"vectors": pack(vectors[record.pair]) if record.pair else None}
        if record.event_id in unfeatured:
            trial = unfeatured[record.event_id]
            shown = Candidates(
                np.array([vectors[one.pair] for one in trial.shown or ()]),
                np.array([sign(one.label) for one in trial.shown or ()]),
                np.array([overlap(one.pair) for one in trial.shown or ()]),
            )
            own = vectors[trial.pair]
            evidence = trial.evidence | {"cosine": round(float(own[0] @ own[1]), 4)}  # it may be another embedder's
            row = Features(embedder.dimension).trial_row(own, evidence, shown)
            changes["trial"] = trial.model_copy(update={"features": pack(row)})
        filled.append(record.model_copy(update=changes))
    return filled


def in_generation(record: Update, generation: str) -> Update:
    """The record, less all that its embedder made."""
    trial = record.trial and record.trial.model_copy(update={"features": None})
    return record.model_copy(update={"generation": generation, "trial": trial, "vectors": None})


def _vectors_of(pairs: Sequence[Pair], embedder: Embedder, replica: Replica | None) -> dict[Pair, Floats]:
    vectors = {}
    if replica:
        for pair in dict.fromkeys(pairs):
            with replica.pool.lock:
                member = replica.pool.find(pair.hash)
            if member and member.pair == pair:
                vectors[pair] = unpack(member.vectors).reshape(2, -1)
    missing = [pair for pair in dict.fromkeys(pairs) if pair not in vectors]
    return vectors | dict(zip(missing, embedder.embed(missing), strict=True))
