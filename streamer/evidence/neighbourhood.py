"""What is known about a pair before the LLM is asked: its neighbours in the pool, and the cheap evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np

from streamer.embedding.vectors import Floats, joined
from streamer.evidence.lexical import overlap
from streamer.evidence.pool import Exclusion, Member, Pool
from streamer.records.decisions import Evidence
from streamer.records.pairs import Pair, sign


@dataclass(frozen=True)
class Candidates:
    """Possible demonstrations, a row each."""

    vectors: Floats
    signs: Floats
    overlaps: Floats

    @classmethod
    def of(cls, members: Sequence[Member], pool: Pool) -> Self:
        signs = np.array([sign(member.label) for member in members], dtype=np.float32)
        return cls(pool.vectors(members), signs, np.array([m.overlap for m in members], dtype=np.float32))

    @cached_property
    def joined(self) -> Floats:
        return joined(self.vectors)

    @cached_property
    def cosines(self) -> Floats:
        """How close each candidate's query is to its own ad."""
        own: Floats = np.vecdot(self.vectors[:, 0], self.vectors[:, 1])
        return own


@dataclass(frozen=True)
class Neighbourhood:
    pair: Pair
    exclusion: Exclusion
    vectors: Floats
    shortlist: list[Member]
    candidates: Candidates
    similarities: Floats
    evidence: Evidence


def neighbourhoods(
    pool: Pool, pairs: Sequence[Pair], vectors: Floats, exclusions: Sequence[Exclusion], per_label: int
) -> list[Neighbourhood]:
    targets, found = joined(vectors), []
    for row, shortlist in enumerate(pool.nearest(targets, exclusions, per_label)):
        pair, candidates = pairs[row], Candidates.of(shortlist, pool)
        similarities = candidates.joined @ targets[row]
        evidence = evidence_of(pair, vectors[row], candidates, similarities)
        found.append(Neighbourhood(pair, exclusions[row], vectors[row], shortlist, candidates, similarities, evidence))
    return found


def evidence_of(pair: Pair, vectors: Floats, neighbours: Candidates, similarities: Floats) -> Evidence:
    """Signals of relevance that cost no LLM call. The neighbours never include the pair itself."""
    query, ad = vectors
    cosine, words = float(query @ ad), overlap(pair)
    signs = neighbours.signs
    # Experts judge ads against one query, so these weights are near 0 unless a neighbour's query is almost the same.
    same_query = np.exp(10 * (neighbours.vectors[:, 0] @ query - 1))
    same_both = same_query * np.exp(4 * (neighbours.vectors[:, 1] @ ad - 1))
    relevant, irrelevant = (sorted(similarities[signs == side].tolist())[-3:] for side in (1, -1))
    weight = same_query.sum()
    evidence = {
        "cosine": cosine,
        "overlap": words,
        "neighbour_vote": fmean(relevant) - fmean(irrelevant) if relevant and irrelevant else 0.0,
        "query_vote": same_query @ signs / (weight + 1),
        "close_vote": same_both @ signs / (same_both.sum() + 0.1),
        "cosine_gap": same_query @ (cosine - neighbours.cosines) / (weight + 0.5),
        "overlap_gap": same_query @ (words - neighbours.overlaps) / (weight + 0.5),
    }
    return {name: round(float(value), 4) for name, value in evidence.items()}
