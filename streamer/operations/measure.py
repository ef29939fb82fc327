"""Measures a range of a store's decisions, with the audits that experts have answered."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from more_itertools import batched

from streamer.errors import Stop
from streamer.learning.judging import resolved
from streamer.measuring.population import Population, Question
from streamer.measuring.segments import NO_SEGMENT
from streamer.records.decisions import Decision
from streamer.records.paths import ABSENT, value_at
from streamer.records.period import Period
from streamer.settings import Settings
from streamer.stores.interface import Store, standing_in

_BATCH = 1_000


def measure_store(store: Store, settings: Settings, question: Question, period: Period) -> Population:
    def cells(path: str | None) -> Iterator[list[Any]]:
        return (_column(some, path) for some in batched(store.decisions(period), _BATCH))

    population = Population(question, partial(cells, question.by_field), partial(cells, question.weight))
    audited: dict[str, int] = {}  # An event that was sent again is audited again, and counts once.
    for decisions in batched(store.decisions(period), _BATCH):
        for row, decision in enumerate(decisions, len(population)):
            if decision.review == "audit":
                audited.setdefault(decision.event_id, row)
        population.extend(
            np.array([decision.probability for decision in decisions]),
            np.array([decision.decided_by == "expert" for decision in decisions]),
            _column(decisions, question.by_field),
            _column(decisions, question.weight),
        )
    if not population:
        raise Stop("there are no decisions in that range. Give a wider one, or a FILE.")
    if question.by and list(population.segments.numbers) == [NO_SEGMENT]:
        raise Stop(f"--by {question.by}: no event has that. Give locale, decided_at:day, or a path in metadata.")
    records = standing_in(store, audited) if audited else {}
    for event_id, row in audited.items():
        side = resolved(records[event_id], settings).judgment.label if event_id in records else None
        if side:
            population.audit(row, side == "irrelevant")
        else:
            population.unanswered += 1
    return population


def _column(decisions: Sequence[Decision], path: str | None) -> list[Any]:
    if not path:
        return []
    if path in ("locale", "decided_at"):
        return [getattr(decision, path) for decision in decisions]
    values = (value_at(path.removeprefix("metadata."), decision.metadata) for decision in decisions)
    return [None if value is ABSENT else value for value in values]
