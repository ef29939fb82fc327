"""Measures a range of `labeled-events`, with the audits that experts have answered."""

from collections import defaultdict
from typing import Any

from streamer.errors import Stop
from streamer.kafka.decisions import decisions_in
from streamer.kafka.labels import keep_standing, labels_in_order
from streamer.kafka.topics import Topics
from streamer.measuring.population import NO_SEGMENT, Population, Question, weight_reader
from streamer.records.decisions import Decision
from streamer.records.events import ExpertLabel
from streamer.records.judges import resolve
from streamer.records.paths import value_at
from streamer.records.period import Period
from streamer.settings import Settings


def measure_deployment(settings: Settings, question: Question, period: Period) -> Population:
    topics, population, weight = Topics(settings), Population(question), weight_reader(question.weight or "")
    audited: dict[str, int] = {}  # an event that was sent again is audited again, and counts once
    for decision in decisions_in(topics, period):
        if decision.review == "audit":
            audited.setdefault(decision.event_id, len(population))
        segment = question.segment(_field(decision, question.by_field)) if question.by_field else NO_SEGMENT
        weighs = weight(_field(decision, question.weight)) if question.weight else 1
        population.add(decision.probability, decision.decided_by == "expert", segment, weighs)
    if not population:
        raise Stop(f"{topics.decisions.name} has no decisions in that range. Give a wider one, or a FILE.")
    if question.by and list(population.names) == [NO_SEGMENT]:
        raise Stop(f"--by {question.by}: no event has that. Give locale, decided_at:day, or a path in metadata.")
    standing: dict[str, dict[str | None, ExpertLabel]] = defaultdict(dict)
    for label in labels_in_order(topics, audited.__contains__) if audited else ():
        keep_standing(standing[label.event_id], label, label)
    for event_id, row in audited.items():
        if side := resolve(list(standing[event_id].values()), settings.labels.resolve, settings.scale).label:
            population.audit(row, side == "irrelevant")
        else:
            population.unanswered += 1
    return population


def _field(decision: Decision, path: str) -> Any:
    if path in ("locale", "decided_at"):
        return getattr(decision, path)
    return value_at(path.removeprefix("metadata."), decision.metadata)
