import asyncio
from typing import NamedTuple

from streamer.engine import answerers
from streamer.engine.answerers.answerer import Answerer, Pass, Verdict
from tests.support.fakes import SimulatedLlm, ToyEngine, case, matching, shop


class ExactMatch(NamedTuple):
    def verdict(self, question, threshold):
        return Verdict("pool", "relevant", 1.0, calibrated=True, review_probability=None)


class ExactMatches(Answerer):
    def answer(self, questions):
        return [ExactMatch() if one.event.query == one.event.ad.title else Pass() for one in questions]


def test_a_new_answerer_is_one_class_in_the_list_and_gets_what_those_before_it_passed_on(monkeypatch):
    monkeypatch.setattr(answerers, "BEFORE_THE_LLM", [*answerers.BEFORE_THE_LLM, ExactMatches])
    engine, llm = ToyEngine([*shop(20, "seed"), case("judged", "jug", "jug", "irrelevant")]), SimulatedLlm(matching)
    cases = [case("a", "jug", "jug"), case("b", "mug", "mug"), case("c", "mug", "cup"), case("d", "mug", "cup")]
    assert [one.decided_by for one in engine.decide(cases, llm)] == ["expert", "pool", "llm", "cache"]
    assert llm.calls == 1
    rehearsed = asyncio.run(engine.pipeline(llm).decide([one.event for one in cases], rehearsal=True))
    assert {one.decided_by for one in rehearsed} == {"llm"}
