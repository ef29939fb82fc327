"""EPR: a retriever trained contrastively, here a bilinear map over the frozen embeddings.

It trains on the pool's own pairs, each against the rest, so no trial or test label reaches it.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from streamer.evaluation.bench import Asker, Bench, Case
from streamer.events import LABELS
from streamer.labeling.prompt import wording_for
from streamer.learning.reward import rewards
from streamer.selection.policy import Belief, Pick, best_last
from streamer.selection.pool import Member, Pool, distinct
from streamer.selection.situation import Situation, survey
from streamer.vectors import Floats, joined

CANDIDATES = 4  # the LLM judges this many for each pair, one at a time
_MOST_PAIRS = 5_000

Triple = tuple[Situation, Member, Member]  # a pair, a good demonstration for it, and a bad one


@dataclass(frozen=True)
class Retriever:
    pool: Pool
    per_label: int
    matrix: Floats

    def select(self, situation: Situation, belief: Belief) -> list[Pick]:
        target = joined(situation.vectors)[None] @ self.matrix
        found = (self.pool.nearest(label, target, [situation.own], self.per_label)[0] for label in LABELS)
        members = distinct((member for members in found for member in members), situation.own)
        scores = joined(self.pool.vectors(members)) @ target[0]
        return best_last(map(Pick, members, scores.tolist()), self.per_label)


def from_neighbours(bench: Bench, pool: Sequence[Case]) -> Retriever:
    """Good: the nearest pair with the same label. Bad: the nearest with the other."""
    triples = []
    for case, situation in _sample(bench, pool, _MOST_PAIRS):
        nearest = {member.label == case.truth: member for member in reversed(situation.shortlist)}
        if len(nearest) == 2:
            triples.append((situation, nearest[True], nearest[False]))
    return _train(bench, triples)


async def from_feedback(bench: Bench, asker: Asker, pool: Sequence[Case], calls: int) -> Retriever:
    """Good and bad: the neighbours that, shown alone, make the LLM most and least sure of the right label."""
    wording, sample = wording_for(bench.settings), _sample(bench, pool, calls // CANDIDATES)
    tried = [
        (case, situation, member)
        for case, situation in sample
        for label in LABELS
        for member in [member for member in situation.shortlist if member.label == label][: CANDIDATES // 2]
    ]
    answers = await asker.ask([wording.prompt(s.pair, [(member.pair, member.label)]) for _, s, member in tried])
    scored: dict[str, list[tuple[float, Member]]] = {}
    for (case, situation, member), answer in zip(tried, answers, strict=True):
        if answer:
            scored.setdefault(situation.own.id, []).append((rewards(answer, case.truth)[0], member))
    ranked = [(situation, sorted(scored[situation.own.id])) for _, situation in sample if situation.own.id in scored]
    return _train(bench, [(s, ranks[-1][1], ranks[0][1]) for s, ranks in ranked if ranks[-1][0] > ranks[0][0]])


def _sample(bench: Bench, pool: Sequence[Case], count: int) -> list[tuple[Case, Situation]]:
    cases = random.Random(bench.settings.selection.seed).sample(pool, min(count, len(pool)))
    events = [case.event for case in cases]
    vectors = bench.embedder.embed([event.pair for event in events])
    return list(zip(cases, survey(bench.replica.pool, events, vectors, CANDIDATES), strict=True))


def _train(bench: Bench, triples: Sequence[Triple]) -> Retriever:
    """InfoNCE against the bad demonstration and the rest of the batch, starting from plain similarity."""
    pool = bench.replica.pool
    change = torch.zeros(pool.dimension, pool.dimension, requires_grad=True)
    identity = torch.eye(pool.dimension)
    if triples:
        situations, good, bad = zip(*triples, strict=True)
        vectors = np.array([s.vectors for s in situations]), pool.vectors(good), pool.vectors(bad)
        states, goods, bads = (torch.from_numpy(joined(group)) for group in vectors)
        optimiser = torch.optim.AdamW([change], lr=1e-3, weight_decay=0.1)
        order = torch.Generator().manual_seed(bench.settings.selection.seed)
        for _ in range(5):
            for batch in torch.randperm(len(states), generator=order).split(64):
                scores = states[batch] @ (identity + change) @ torch.cat([goods[batch], bads[batch]]).T
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(20 * scores, torch.arange(len(batch))).backward()
                optimiser.step()
    return Retriever(pool, bench.settings.selection.per_label, (identity + change).detach().numpy())
