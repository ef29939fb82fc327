"""EPR: a retriever trained contrastively, here a bilinear map over the frozen embeddings.

It trains on the pool's own pairs, each against the rest, so no trial or test label reaches it.
"""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from streamer.embedding.embedder import Embedder
from streamer.embedding.vectors import Floats, joined
from streamer.errors import Reject, SetAside
from streamer.evaluation.cases import Case
from streamer.evidence.neighbourhood import Neighbourhood, neighbourhoods
from streamer.evidence.pool import Exclusion, Member, Pool
from streamer.learning.reward import rewards
from streamer.llm.caller import Caller
from streamer.llm.prompt import Prompt, wording_for
from streamer.records.decisions import Answer
from streamer.records.pairs import LABELS
from streamer.selection.policy import Belief, Pick, best_last
from streamer.settings import Settings

CANDIDATES = 4  # the LLM judges this many for each pair, one at a time
_MOST_PAIRS = 5_000

Triple = tuple[Neighbourhood, Member, Member]  # a pair, a good demonstration for it, and a bad one


@dataclass(frozen=True)
class Retriever:
    pool: Pool
    per_label: int
    matrix: Floats

    def select(self, neighbourhood: Neighbourhood, belief: Belief) -> list[Pick]:
        target = joined(neighbourhood.vectors)[None] @ self.matrix
        (members,) = self.pool.nearest(target, [neighbourhood.exclusion], self.per_label)
        scores = joined(self.pool.vectors(members)) @ target[0]
        return best_last(map(Pick, members, scores.tolist()), self.per_label)


class EprTrainer:
    def __init__(self, settings: Settings, pool: Pool, embedder: Embedder) -> None:
        self._settings, self._pool, self._embedder = settings, pool, embedder

    def from_neighbours(self, cases: Sequence[Case]) -> Retriever:
        """Good: the nearest pair with the same label. Bad: the nearest with the other."""
        triples = []
        for case, neighbourhood in self._sample(cases, _MOST_PAIRS):
            nearest = {member.label == case.truth: member for member in reversed(neighbourhood.shortlist)}
            if len(nearest) == 2:
                triples.append((neighbourhood, nearest[True], nearest[False]))
        return self._train(triples)

    async def from_feedback(self, cases: Sequence[Case], caller: Caller, calls: int) -> Retriever:
        """Good and bad: the neighbours that, shown alone, make the LLM most and least sure of the right label."""
        wording, sample = wording_for(self._settings), self._sample(cases, calls // CANDIDATES)
        tried = [
            (case, neighbourhood, member)
            for case, neighbourhood in sample
            for label in LABELS
            for member in [member for member in neighbourhood.shortlist if member.label == label][: CANDIDATES // 2]
        ]
        prompts = (wording.prompt(s.pair, [member.judged]) for _, s, member in tried)
        answers = await asyncio.gather(*(_answer_or_none(caller, prompt) for prompt in prompts))
        scored: dict[str, list[tuple[float, Member]]] = {}
        for (case, neighbourhood, member), answer in zip(tried, answers, strict=True):
            if answer:
                scored.setdefault(neighbourhood.exclusion.id, []).append((rewards(answer, case.truth)[0], member))
        ranked = [
            (neighbourhood, sorted(scored[neighbourhood.exclusion.id]))
            for _, neighbourhood in sample
            if neighbourhood.exclusion.id in scored
        ]
        return self._train([(s, ranks[-1][1], ranks[0][1]) for s, ranks in ranked if ranks[-1][0] > ranks[0][0]])

    def _sample(self, cases: Sequence[Case], count: int) -> list[tuple[Case, Neighbourhood]]:
        cases = random.Random(self._settings.selection.seed).sample(cases, min(count, len(cases)))
        pairs = [case.event.pair for case in cases]
        exclusions = [Exclusion(case.event.event_id, case.event.pair.hash) for case in cases]
        found = neighbourhoods(self._pool, pairs, self._embedder.embed(pairs), exclusions, CANDIDATES)
        return list(zip(cases, found, strict=True))

    def _train(self, triples: Sequence[Triple]) -> Retriever:
        """InfoNCE against the bad demonstration and the rest of the batch, starting from plain similarity."""
        pool = self._pool
        change = torch.zeros(pool.dimension, pool.dimension, requires_grad=True)
        identity = torch.eye(pool.dimension)
        if triples:
            found, good, bad = zip(*triples, strict=True)
            vectors = np.array([s.vectors for s in found]), pool.vectors(good), pool.vectors(bad)
            states, goods, bads = (torch.from_numpy(joined(group)) for group in vectors)
            optimiser = torch.optim.AdamW([change], lr=1e-3, weight_decay=0.1)
            order = torch.Generator().manual_seed(self._settings.selection.seed)
            for _ in range(5):
                for batch in torch.randperm(len(states), generator=order).split(64):
                    scores = states[batch] @ (identity + change) @ torch.cat([goods[batch], bads[batch]]).T
                    optimiser.zero_grad()
                    torch.nn.functional.cross_entropy(20 * scores, torch.arange(len(batch))).backward()
                    optimiser.step()
        return Retriever(pool, self._settings.selection.per_label, (identity + change).detach().numpy())


async def _answer_or_none(caller: Caller, prompt: Prompt) -> Answer | None:
    with suppress(Reject, SetAside):
        return await caller.ask(prompt)
    return None
