import json

import numpy as np
import pytest

from streamer.engine.rehearsal import Rehearser
from streamer.errors import Reject
from streamer.records.decisions import StudentStamp
from streamer.records.events import ExpertLabel
from streamer.records.pairs import LABELS
from tests.support.checks import conforms
from tests.support.fakes import SimulatedLlm, ToyEngine, case, copy_of, shop


def fair(query, ad, shown):
    return 0.8 if query.split()[0] in ad.split() else 0.3


def rehearsed(engine):
    return engine.replica.model.tallies["rehearsed"]


def test_seeds_alone_calibrate_and_train_and_touch_no_accuracy_figure():
    seeds = sorted(shop(400, "seed"), key=lambda one: one.truth)
    engine, llm = ToyEngine(seeds, rehearsal={"labels": 120}, control={"share": 0.2}), SimulatedLlm(fair)
    for _ in range(2):
        engine.rehearse(llm)
    model = engine.replica.model
    assert (llm.calls, rehearsed(engine), model.fit.rows, model.tallies["seeded"]) == (120, 120, 120, 400)
    assert (model.quality.labels, model.comparison.bandit.labels, model.comparison.knn.labels) == (0, 0, 0)
    assert model.calibrator.with_llm
    assert len(engine.replica.outcomes.rehearsed(None, 999)) == 400
    assert copy_of(engine, engine.settings).model.calibrator == model.calibrator
    assert copy_of(engine, engine.settings.changed(skip={"error_rate": 0.4})).model.calibrator.skip_rule is None
    record = engine.replica.records.get(["seed0"])["seed0"]
    assert conforms(json.loads(record.to_json()), "model-updates")


def test_a_pair_never_sees_its_own_label_and_half_see_none_of_their_querys():
    seeds = [case(f"{q}-{n}", f"query{q}", f"query{q} ad{n}", LABELS[n % 2]) for q in range(20) for n in range(10)]
    same_query = []

    def judge(query, ad, shown):
        assert ad not in [text for _, text, _ in shown]
        same_query.append(query in [other for other, _, _ in shown])
        return 0.6

    ToyEngine(seeds).rehearse(SimulatedLlm(judge))
    assert (len(same_query), np.mean(same_query)) == (200, pytest.approx(0.5, abs=0.1))


def test_real_decisions_count_and_displace_rehearsals_and_uncertain_ones_do_neither():
    llm, cases = SimulatedLlm(fair), shop(150, "e")
    for review, calls in ((None, 0), ("uncertain", 50)):
        engine = ToyEngine(shop(50, "seed"), rehearsal={"labels": 150})
        engine.teach(cases, [one.model_copy(update={"review": review}) for one in engine.decide(cases, llm)])
        engine.rehearse(llm)
        assert rehearsed(engine) == calls

    engine = ToyEngine(shop(150, "seed"), rehearsal={"labels": 150}, review={"uncertain_per_hour": 0})
    engine.rehearse(llm)
    engine.teach(cases, engine.decide(cases, llm))
    without = copy_of(engine, engine.settings.changed(rehearsal={"labels": 0}))
    assert engine.replica.model.calibrator == without.model.calibrator


def test_it_starts_again_for_another_prompt_and_lapses_with_its_label():
    seeds = shop(40, "seed")
    engine = ToyEngine(seeds)
    engine.rehearse(SimulatedLlm(fair))
    other = engine.settings.changed(prompt={"instruction": "Other."})
    assert (len(Rehearser(other, copy_of(engine, other)).due()), engine.log.rehearser.due()) == (40, [])
    engine.log.learn(ExpertLabel(event_id=one.event.event_id, label=None) for one in seeds)
    assert (rehearsed(engine), engine.replica.model.digest) == (0, ToyEngine([]).replica.model.digest)


def test_pairs_that_the_llm_refuses_are_not_asked_again_and_their_number_is_bounded():
    def picky(query, ad, shown):
        if "seed" in ad:
            raise Reject("too_long", "")
        return 0.6

    engine = ToyEngine(shop(100, "seed"), rehearsal={"labels": 10})
    engine.rehearse(SimulatedLlm(picky))
    assert (engine.replica.outcomes.count_rehearsed(engine.replica.keys.reference), engine.log.rehearser.due()) == (
        (20, 0),
        [],
    )


def test_uncertain_labels_push_no_real_outcome_out_of_the_window():
    engine = ToyEngine(shop(60, "seed"), rehearsal={"labels": 100}, calibration={"window": 120})
    for cases, review in ((shop(110, "fair"), None), (shop(130, "odd"), "uncertain")):
        decisions = engine.decide(cases, SimulatedLlm(fair))
        engine.teach(cases, [one.model_copy(update={"review": review}) for one in decisions])
    assert (engine.replica.model.fair_outcomes, engine.log.rehearser.due()) == (110, [])


def test_a_students_decision_is_rehearsed_once_labelled_and_checks_count_for_what_they_stand_for():
    engine = ToyEngine(shop(20, "seed"), skip={"disagreement": 0.05, "cache_seconds": 0}, rehearsal={"labels": 1})
    engine.rehearse(llm := SimulatedLlm(lambda *_: 0.9))
    cases = [case("by_student", "a", "b"), case("check", "a", "b"), case("hard", "e", "f", "irrelevant")]
    by_student, check, hard = engine.decide(cases, llm)
    sure = StudentStamp(version="v", query="met", label="relevant", ask_chance=0.25, check=False, period="p")
    decisions = [
        by_student.model_copy(update={"decided_by": "student", "llm": None, "demonstrations": [], "student": sure}),
        check.model_copy(update={"student": sure.model_copy(update={"check": True})}),
        hard.model_copy(update={"student": sure.model_copy(update={"label": None, "ask_chance": 1})}),
    ]
    engine.teach(cases, decisions)
    assert engine.replica.model.quality.llm_accuracy == pytest.approx(4 / 5)
    assert [event.event_id for event in engine.log.rehearser.due()] == ["by_student"]
    engine.rehearse(llm)
    assert not engine.log.rehearser.due()
    assert len(engine.replica.outcomes.rehearsed_for_student(engine.replica.keys.reference, 10)) == 1
