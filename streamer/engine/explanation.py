"""Why a pair got its label, in a form that prints as JSON."""

from typing import Any

import numpy as np

from streamer.embedding.embedder import Embedder
from streamer.evidence.lexical import overlap
from streamer.evidence.neighbourhood import Candidates
from streamer.learning.replica import Replica
from streamer.llm.prompt import wording_for
from streamer.records.decisions import Decision
from streamer.records.pairs import JudgedPair, sign
from streamer.selection.features import Features
from streamer.settings import Settings


def explanation(decision: Decision, replica: Replica, embedder: Embedder, settings: Settings) -> dict[str, Any]:
    """`score` is the one logged. The expected reward and the confidence term are those of today's model."""
    records = replica.records.get({decision.event_id, *(shown.id for shown in decision.demonstrations)})
    pairs = {record.pair.hash: record.pair for record in records.values() if record.pair}
    reasons = {key: record.judgment.reason for key, record in records.items()}
    known = [
        JudgedPair(pairs[shown.pair_hash], shown.label, shown.grade, reasons.get(shown.id))
        for shown in decision.demonstrations
        if shown.pair_hash in pairs
    ]
    today = {}
    if known:
        own, *vectors = embedder.embed([decision.pair, *(one.pair for one in known)])
        signs, overlaps = np.array([(sign(label), overlap(pair)) for pair, label, *_ in known]).T
        model, expected_sign = replica.model, 2 * replica.model.calibrator.before_asking(decision.evidence) - 1
        candidates = Candidates.beside(own, np.array(vectors), signs, overlaps)
        rows = Features(embedder.dimension).rows(own, decision.evidence, candidates, expected_sign)
        terms = zip(rows @ model.fit.theta, settings.bandit.alpha * model.fit.confidence(rows), strict=True)
        today = {
            pair.hash: (pair.query, pair.ad, float(reward), float(bonus))
            for (pair, *_), (reward, bonus) in zip(known, terms, strict=True)
        }
    names, wording = ("query", "ad", "expected_reward", "confidence"), wording_for(settings)
    asked = decision.llm if decision.decided_by == "llm" else None
    faithful = asked and asked.prompt_version == wording.version and len(known) == len(decision.demonstrations)
    record, said = records.get(decision.event_id), {"label", "source", "grade", "reason"}
    return decision.model_dump(mode="json") | {
        "prompt": wording.prompt(decision.pair, known).text if faithful else None,
        "demonstrations": [
            shown.model_dump() | dict(zip(names, today.get(shown.pair_hash, [None] * 4), strict=True))
            for shown in decision.demonstrations
        ],
        "expert": record.judgment.model_dump(include=said) if record else None,
        "judges": [one.model_dump(include=said) for one in record.standing] if record else [],
        "model_version": replica.model.version,
    }
