"""What is known about a pair before the LLM is asked: its neighbours in the pool, and the cheap evidence."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np

from streamer.events import LABELS, Event, Evidence, Pair, sign
from streamer.selection.pool import Member, Own, Pool
from streamer.selection.text import overlap
from streamer.vectors import Floats, joined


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
class Situation:
    pair: Pair
    own: Own
    vectors: Floats
    shortlist: list[Member]
    candidates: Candidates
    similarities: Floats
    evidence: Evidence


def survey(
    pool: Pool, events: Sequence[Event], vectors: Floats, per_label: int, set_aside: Collection[str] = ()
) -> list[Situation]:
    owns = [Own(event.event_id, event.pair.hash, set_aside) for event in events]
    targets = joined(vectors)
    relevant, irrelevant = (pool.nearest(label, targets, owns, per_label) for label in LABELS)
    situations = []
    for row, event in enumerate(events):
        shortlist = relevant[row] + irrelevant[row]
        candidates = Candidates.of(shortlist, pool)
        similarities = candidates.joined @ targets[row]
        evidence = weigh(event.pair, vectors[row], candidates, similarities)
        situations.append(Situation(event.pair, owns[row], vectors[row], shortlist, candidates, similarities, evidence))
    return situations


def weigh(pair: Pair, vectors: Floats, neighbours: Candidates, similarities: Floats) -> Evidence:
    """Signals of relevance that cost no LLM call. The neighbours never include the pair itself."""
    query, ad = vectors
    cosine, words = float(query @ ad), overlap(pair)
    signs = neighbours.signs
    # These fall steeply, so that only much the same query counts: experts judge ads against one query.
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
