"""One stream of each kind. `make bench ARGS=promise` runs a hundred."""

from itertools import islice

import numpy as np
import pytest

from streamer.keys import Keys
from streamer.settings import Settings
from streamer.student.certificate import Certificate
from streamer.student.supervisor import Supervisor
from tests.support.student_stream import SCENARIOS, Scenario, outcome, stream

PROMISING = Settings(skip={"disagreement": 0.05})


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_promise_holds_and_is_reported_honestly(name):
    found = outcome(SCENARIOS[name], seed=0)
    assert 0.01 < found["disagreement"] <= 0.05
    assert (found["calls"] > 0.85) == (name == "useless")
    assert found["whole_stream"] <= found["reported"].disagreement_bound
    assert found["reported"].disagreement == pytest.approx(found["whole_stream"], abs=0.015)


def test_after_a_shift_the_llm_is_asked_until_later_answers_certify_a_student():
    decisions, differing, _ = zip(*stream(Scenario(8_000, shift_at=6_000), seed=0), strict=True)
    alarm = next(n for n, one in enumerate(decisions) if one.student.period != decisions[0].student.period)
    assert 6_000 < alarm < 6_800
    assert all(one.decided_by == "llm" for one in decisions[alarm : alarm + 75])
    assert any(one.decided_by == "student" for one in decisions[alarm:])
    assert np.mean(differing[alarm:]) <= 0.05


def test_sure_pairs_are_asked_as_often_as_their_stamps_say():
    decisions = [decision for decision, *_ in stream(Scenario(8_000), seed=1) if decision.student.label]
    for chance in (0.3, 0.05):
        asked = [one.decided_by == "llm" for one in decisions if one.student.ask_chance == chance]
        assert np.mean(asked) == pytest.approx(chance, abs=3 * (chance / len(asked)) ** 0.5)


def test_what_is_kept_stays_within_the_window():
    *_, (_, _, supervisor) = stream(Scenario(12_000, useless=True), seed=0, window=2_000)
    assert len(supervisor._rows) == len(supervisor.student._voters.ids) == 2_000


@pytest.mark.parametrize(
    ("changes", "keeps_rules", "keeps_checks"),
    [
        ({}, True, True),
        ({"skip": {"disagreement": 0.1}}, False, True),
        ({"llm": {"model": "another"}}, False, False),
        ({"prompt": {"instruction": "Be strict."}}, False, False),
        ({"calibration": {"threshold": 0.7}}, False, False),
    ],
)
def test_a_successor_goes_on_as_far_as_the_settings_are_the_same(changes, keeps_rules, keeps_checks):
    *_, (_, _, first) = islice(stream(Scenario(), seed=0), 1_500)
    last = Certificate.model_validate_json(first.certificate(0).to_json())
    settings = Settings(skip={"disagreement": 0.05}).changed(**changes)
    certificate = Supervisor(settings, Keys(settings), last, first.student).certificate(0)
    assert bool(certificate.assessment.rules) == keeps_rules == (certificate.check_chance < 1)
    assert (certificate.period == last.period) == keeps_checks


def test_an_alarm_is_not_forgotten_with_its_certificate():
    successor = Supervisor(PROMISING, Keys(PROMISING))
    for decision, *_ in stream(Scenario(3_000, shift_at=2_000), seed=0):
        successor.remember(decision)
    assert successor.certificate(0).alarms == 1


def test_while_training_cannot_be_done_the_last_student_is_still_assessed():
    supervisor = None
    for number, (decision, _, first) in enumerate(islice(stream(Scenario(), seed=0), 3_000)):
        if number == 800:
            supervisor = Supervisor(PROMISING, Keys(PROMISING), first.certificate(0), first.student)
        elif supervisor:
            supervisor.observe(decision)
    assert supervisor.task(may_train=False).student is supervisor.student
    assert supervisor.task().student is None
