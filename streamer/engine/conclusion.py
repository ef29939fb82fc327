"""The last step of a decision: from a plan and the LLM's answer to the final label."""

import math
from datetime import datetime

from streamer.engine.planner import Plan
from streamer.engine.review import Reviewer
from streamer.records.decisions import Decision, Demonstration, PolicyStamp
from streamer.records.events import Event
from streamer.records.pairs import centred, likelier


def conclude(plan: Plan, threshold: float, reviewer: Reviewer | None, now: datetime) -> Decision:
    answer, calibrator = plan.answer, plan.model.calibrator
    label, probability = likelier(plan.probability, threshold), plan.probability
    if answer:
        label, probability = calibrator.verdict(answer, plan.evidence, threshold)
    ranked_by = centred(probability, threshold)
    if plan.decided_by == "cache":
        ranked_by = 1  # a repeat may be audited, but only the first decision is reviewed as uncertain
    elif answer and not calibrator.with_llm and answer.probability is None:
        ranked_by = (probability + _from_evidence(plan)) / 2  # a bare label is uncertain if the evidence is against it
    review = None
    if reviewer and plan.decided_by != "expert":
        review = reviewer.reason(plan.event.event_id, ranked_by, now.timestamp())
    grade, chances = None, None
    if grader := calibrator.grader:
        grade, chances = grader.grade(label, probability, plan.grade_odds or grader.odds(plan.evidence, answer))
    return Decision(
        **{name: getattr(plan.event, name) for name in Event.model_fields},
        decision_id=plan.decision_id,
        decided_at=now,
        label=label,
        probability=probability,
        calibrated=plan.model.is_calibrated or plan.decided_by in ("expert", "pool"),
        decided_by=plan.decided_by,
        llm=answer,
        demonstrations=[
            Demonstration(
                id=member.id, pair_hash=member.pair_hash, label=member.label, score=round(score, 4), grade=member.grade
            )
            for member, score, _ in plan.picks
        ],
        evidence=plan.evidence,
        policy=PolicyStamp(
            name=plan.policy,
            generation=plan.model.generation,
            version=plan.model.version,
            explored=plan.explored,
            round=plan.round,
            line=grader.scale.line if grader else None,
        ),
        review=review,
        student=plan.student,
        grade=grade,
        grade_probabilities=chances,
    )


def _from_evidence(plan: Plan) -> float:
    """Before a model of the evidence is fitted, the neighbours' votes are good enough to rank by."""
    if plan.model.calibrator.without_llm:
        return plan.probability
    return (1 + math.tanh(plan.evidence["close_vote"] + 5 * plan.evidence["neighbour_vote"])) / 2
