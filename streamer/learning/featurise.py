"""Gives log records their vectors and features. Both can always be worked out again from a record's texts."""

from collections.abc import Sequence

import numpy as np

from streamer.embedding.embedder import Embedder
from streamer.embedding.vectors import Floats, pack, unpack
from streamer.evidence.lexical import overlap
from streamer.evidence.neighbourhood import Candidates
from streamer.learning.replica import Replica
from streamer.learning.updates import Update
from streamer.records.pairs import Pair, sign
from streamer.selection.features import Features


def with_vectors(records: Sequence[Update], embedder: Embedder, replica: Replica | None = None) -> list[Update]:
    """Return the records with their pairs' vectors, and with features for the decisions that lack them.

    A pair that is in the replica's pool is not embedded again.
    """
    lacking_features = {
        record.event_id: record.trial
        for record in records
        if record.trial and record.trial.shown and not record.trial.features
    }
    pairs = [record.pair for record in records if record.pair]
    for trial in lacking_features.values():
        pairs += [trial.pair, *(shown.pair for shown in trial.shown or ())]
    vectors = _vectors_of(pairs, embedder, replica)
    filled = []
    for record in records:
        changes: dict[str, object] = {"vectors": pack(vectors[record.pair]) if record.pair else None}
        if record.event_id in lacking_features:
            trial = lacking_features[record.event_id]
            own = vectors[trial.pair]
            shown = Candidates.beside(
                own,
                np.array([vectors[one.pair] for one in trial.shown or ()]),
                np.array([sign(one.label) for one in trial.shown or ()]),
                np.array([overlap(one.pair) for one in trial.shown or ()]),
            )
            # The logged cosine may come from another embedder, so it is worked out again.
            evidence = trial.evidence | {"cosine": round(float(own[0] @ own[1]), 4)}
            row = Features(embedder.dimension).trial_row(own, evidence, shown)
            changes["trial"] = trial.model_copy(update={"features": pack(row)})
        filled.append(record.model_copy(update=changes))
    return filled


def in_generation(record: Update, generation: str) -> Update:
    """Return the record for another embedder's log, without the old embedder's vectors, features and rehearsals."""
    trial = record.trial and record.trial.model_copy(update={"features": None})
    return record.model_copy(update={"generation": generation, "trial": trial, "rehearsals": (), "vectors": None})


def _vectors_of(pairs: Sequence[Pair], embedder: Embedder, replica: Replica | None) -> dict[Pair, Floats]:
    vectors = {}
    if replica:
        for pair in dict.fromkeys(pairs):
            member = replica.pool.find(pair.hash)
            if member and member.pair == pair:
                vectors[pair] = unpack(member.vectors).reshape(2, -1)
    missing = [pair for pair in dict.fromkeys(pairs) if pair not in vectors]
    return vectors | dict(zip(missing, embedder.embed(missing), strict=True))
