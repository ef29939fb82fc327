"""One trained student: its network, its voters, and a note of what it has seen. It never changes."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from streamer.embedding.vectors import Floats, pack, unpack
from streamer.records.decisions import Evidence, QueryKind
from streamer.records.pairs import Pair
from streamer.student import votes
from streamer.student.network import Architecture
from streamer.student.votes import Keys, Voters, query_keys

LOGIT = "logit"


class Signals(NamedTuple):
    """What a student makes of a pair, before a rule turns that into a label."""

    kind: QueryKind
    values: Evidence
    grades: Sequence[float] = ()  # the odds of each, where there is a scale


def pack_student(weights: bytes, voters: Voters, spent_ids: Keys, trained_queries: Keys) -> bytes:
    """One safetensors file."""
    arrays: dict[str, NDArray[Any]] = {
        "weights": np.frombuffer(weights, np.uint8),
        "ids": voters.ids,
        "queries": voters.queries,
        "vectors": np.frombuffer(pack(voters.vectors), np.uint8),
        "sides": voters.sides.astype(np.float32),
        "spent_ids": spent_ids,
        "trained_queries": trained_queries,
    }
    return safetensors.numpy.save(arrays)


def weights_in(packed: bytes) -> bytes:
    return safetensors.numpy.load(packed)["weights"].tobytes()


def version_of_student(packed: bytes) -> str:
    """A student is named by its checksum."""
    return hashlib.sha256(packed).hexdigest()[:16]


class Student:
    def __init__(self, packed: bytes, architecture: Architecture) -> None:
        arrays = safetensors.numpy.load(packed)
        vectors = unpack(arrays["vectors"].tobytes()).reshape(2, len(arrays["ids"]), -1)
        self.version = version_of_student(packed)
        self.spent_ids: Keys = arrays["spent_ids"]  # of the answers that may not certify it on queries that it has met
        self.trained_queries: Keys = arrays["trained_queries"]
        self._network = architecture.load(arrays["weights"].tobytes())
        self._voters = Voters(arrays["ids"], arrays["queries"], vectors, arrays["sides"])
        self._met = set(self._voters.queries.tolist())

    def signals(self, pairs: Sequence[Pair], vectors: Floats) -> list[Signals]:
        kinds: list[QueryKind] = ["met" if query in self._met else "new" for query in query_keys(pairs).tolist()]
        logits = self._network.logits(pairs)
        return list(
            map(Signals, kinds, self._values(logits, self._voters.votes(vectors)), np.exp(logits[:, 1:]).tolist())
        )

    def values(
        self, pairs: Sequence[Pair], vectors: Floats, own_ids: Keys | None = None, own_queries: Keys | None = None
    ) -> list[Evidence]:
        """For answered pairs, which must not vote on themselves."""
        return self._values(self._network.logits(pairs), self._voters.votes(vectors, own_ids, own_queries))

    def _values(self, logits: Floats, voted: Floats) -> list[Evidence]:
        rows = np.column_stack([logits[:, 0], voted]).tolist()
        return [dict(zip((LOGIT, *votes.NAMES), row, strict=True)) for row in rows]

    def has_met(self, queries: Keys, own_ids: Keys) -> NDArray[np.bool_]:
        """Whether a voter other than the pair itself has its query."""
        known = np.sort(self._voters.queries)
        counts = known.searchsorted(queries, "right") - known.searchsorted(queries, "left")
        met: NDArray[np.bool_] = counts > np.isin(own_ids, self._voters.ids)
        return met
