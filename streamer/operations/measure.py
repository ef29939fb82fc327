"""Measures a range of a store's decisions, with the audits that experts have answered."""

from typing import Any

from streamer.errors import Stop
from streamer.learning.judging import resolved
from streamer.measuring.population import NO_SEGMENT, Population, Question, weight_reader
from streamer.records.decisions import Decision
from streamer.records.paths import value_at
from streamer.records.period import Period
from streamer.settings import Settings
from streamer.stores.interface import Store, standing_in


def measure_store(store: Store, settings: Settings, question: Question, period: Period) -> Population:
    population = Population(question)
    weight = weight_reader(question.weight or "")
    audited: dict[str, int] = {}  # an event that was sent again is audited again, and counts once
    for decision in store.decisions(period):
        if decision.review == "audit":
            audited.setdefault(decision.event_id, len(population))
        segment = question.segment(_field(decision, question.by_field)) if question.by_field else NO_SEGMENT
        weighs = weight(_field(decision, question.weight)) if question.weight else 1
        population.add(decision.probability, decision.decided_by == "expert", segment, weighs)
    if not population:
        raise Stop("there are no decisions in that range. Give a wider one, or a FILE.")
    if question.by and list(population.names) == [NO_SEGMENT]:
        raise Stop(f"--by {question.by}: no event has that. Give locale, decided_at:day, or a path in metadata.")
    records = standing_in(store, audited) if audited else {}
    for event_id, row in audited.items():
        side = resolved(records[event_id], settings).judgment.label if event_id in records else None
        if side:
            population.audit(row, side == "irrelevant")
        else:
            population.unanswered += 1
    return population


def _field(decision: Decision, path: str) -> Any:
    if path in ("locale", "decided_at"):
        return getattr(decision, path)
    return value_at(path.removeprefix("metadata."), decision.metadata)
