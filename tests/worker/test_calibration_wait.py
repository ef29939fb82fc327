"""How long events wait for a learner, on a clock that the tests turn."""

from types import SimpleNamespace

import pytest

from streamer.worker.labeler import calibration_wait
from streamer.worker.labeler.calibration_wait import CalibrationWait
from streamer.worker.labeler.own_rehearsal import OwnRehearsal
from tests.support.fakes import SimulatedLlm, ToyEngine, matching, shop


class Labeler:
    """Beside a learner that has logged 150 seeds, and does no more unless it is told to."""

    def __init__(self, **sections):
        self.engine, self.now, self.probes = ToyEngine(shop(150, "seed"), **sections), 0, 0
        self.llm_hangs = False
        replica = self.engine.replica
        topics = SimpleNamespace(ends=lambda log: {0: replica.offset})
        follower = SimpleNamespace(settings=self.engine.settings, replica=replica, topics=topics, log=None, log_id="")
        self.pipeline = SimpleNamespace(load=0, caller=SimpleNamespace(paused=False), probe_llm=self._probe)
        self._wait = CalibrationWait(follower, self.pipeline)

    def _probe(self):
        self.probes += 1
        return SimpleNamespace(done=lambda: not self.llm_hangs)

    def waits(self, seconds):
        """How many of so many seconds events wait for."""
        waited = 0
        for self.now in range(self.now + 1, self.now + 1 + seconds):  # noqa: B020
            self._wait.update(self.now)
            waited += bool(self._wait.reason)
        return waited

    def rehearse(self, count):
        log = self.engine.log
        due = log.rehearser.due()[:count]
        cases = [SimpleNamespace(event=event) for event in due]
        log._log_rehearsals(zip(due, self.engine.decide(cases, SimulatedLlm(matching)), strict=True))


@pytest.fixture(autouse=True)
def _no_label_is_unread(monkeypatch):
    monkeypatch.setattr(OwnRehearsal, "_has_learner_that_cannot_rehearse", lambda self: False)
    monkeypatch.setattr(calibration_wait, "has_labelled", lambda topics: False)
    monkeypatch.setattr(calibration_wait, "label_ends", lambda topics: {})
    monkeypatch.setattr(calibration_wait, "label_positions", lambda topics, group: {})


def test_a_learner_that_makes_no_progress_is_waited_for_once_and_again_when_it_starts():
    labeler = Labeler(skip={"expert_pairs": False})
    assert (labeler.waits(300), labeler.probes) == (61, 1)
    labeler.engine.teach(shop(30, "a trickle"))
    assert labeler.waits(100) == 0
    for _ in range(3):
        labeler.rehearse(50)
        assert labeler.waits(50) == 50
    labeler.rehearse(30)
    assert (labeler.waits(10), labeler.engine.replica.model.is_calibrated) == (0, True)


def test_an_outage_of_the_llm_or_of_kafka_uses_up_no_patience():
    labeler = Labeler()
    labeler.pipeline.caller.paused = True
    assert labeler.waits(600) == 600
    labeler.pipeline.caller.paused, labeler.llm_hangs = False, True
    assert labeler.waits(600) == 600
    labeler.llm_hangs = False
    assert labeler.waits(50) == 50
    labeler.now += 600
    assert labeler.waits(100) == 61


@pytest.mark.parametrize(
    "sections",
    [{"calibration": {"enabled": False}}, {"rehearsal": {"labels": 50}}, {"calibration": {"min_labels": 200}}],
)
def test_nothing_waits_for_a_rehearsal_that_cannot_calibrate(sections):
    assert Labeler(**sections).waits(5) == 0
