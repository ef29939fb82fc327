"""Who answers a pair. Each answerer is offered the pairs that those before it passed on, and the LLM gets the rest."""

from streamer.engine.answerers import evidence, expert, recent, student
from streamer.engine.answerers.answerer import Answerer

BEFORE_THE_LLM: list[type[Answerer]] = [
    expert.ExpertLabels,
    recent.RecentAnswers,
    evidence.EvidenceAlone,
    student.StudentAnswerer,
]
