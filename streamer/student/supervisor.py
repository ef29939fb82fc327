"""Follows the decisions, says what training is due, and issues certificates. It is told the time, and does no I/O.

Invariants:
- It holds the latest `student.window` answers, and nothing else that grows.
- A rule rests only on checks of the present period. An alarm starts a new period, and so withdraws every rule.
"""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

from streamer.keys import Keys
from streamer.llm.budget import Budget
from streamer.records.decisions import Decision, StudentStamp
from streamer.settings import Settings
from streamer.student.certificate import Assessment, Certificate, Schedule
from streamer.student.drift import ALARM, SUSPICION, cusum_step
from streamer.student.model import Student
from streamer.student.savings import Tally
from streamer.student.split import Answered
from streamer.student.training import Product, Task

_RAISED_CHANCE = 0.3
_ENOUGH_CHECKS = 2_000  # a narrower bound than these give would save less than further checks cost
_FEWEST_NEW_CHECKS = 32
_NEW_CHECKS_SHARE = 0.1
_RECENT_EVENTS = 200_000
_LONGEST_INTERVAL = 10**9
_DAY = 86_400


class Supervisor:
    def __init__(
        self, settings: Settings, keys: Keys, last: Certificate | None = None, student: Student | None = None
    ) -> None:
        """It goes on from the `last` certificate and its student, as far as the settings are still the same."""
        self._settings, self._reference = settings, keys.reference
        self._price = Budget(settings.budget).price
        self._rows: OrderedDict[str, Answered] = OrderedDict()
        reference, promise, model = (
            keys.certificate,
            settings.skip.disagreement,
            settings.student.model,
        )
        state = last if last and last.reference == reference else Certificate(reference=reference)
        self.student = student if student and student.version == state.student else None
        self._state = state.model_copy(update={"promise": promise, "drift": dict(state.drift)})
        if not self.student or state.promise != promise:
            self._change(student=self.student and self.student.version, assessment=Assessment(), drift={})
        self._tally, self._checks = replace(state.tally), state.checks
        self._unassessed = self._checks
        schedule = state.schedule if self.student and state.schedule and state.schedule.model == model else None
        self._new_answers = schedule.new_answers if schedule else 0
        self._interval = schedule.interval if schedule else settings.student.min_answers
        self._taken_answers = 0  # of those, the ones that the task in hand has
        self._counts_history = not schedule

    def remember(self, decision: Decision) -> None:
        """For decisions from before this supervisor's time, which its predecessor has counted."""
        self._new_answers += self._keep(decision) and self._counts_history
        reference, _, alarms = (decision.student.period if decision.student else "").partition(".")
        if reference == self._state.reference and alarms.isdecimal() and int(alarms) > self._state.alarms:
            self._change(alarms=int(alarms), assessment=Assessment())  # the certificate that said so has been lost

    def observe(self, decision: Decision) -> None:
        self._new_answers += self._keep(decision)
        if not (stamp := decision.student):
            return
        self._tally.add(decision, self._price(decision.llm.usage) if decision.llm else 0)
        if self._tally.events > _RECENT_EVENTS:
            self._tally = self._tally.halved()
        if stamp.check and stamp.period == self._state.period:
            self._checks += 1
            self._unassessed += 1
            self._watch(stamp, differs=stamp.label not in (None, decision.label))

    def task(self, now: float | None = None, *, may_train: bool = True) -> Task | None:
        """The work that is due. Give its product to `finish` before asking again.

        If it is told the time, a student is also replaced when it is a day old.
        """
        fewest, is_old = self._settings.student.min_answers, now and now - (self._state.trained_at or now) > _DAY
        trains = self._new_answers >= (fewest if is_old else self._interval) and len(self._rows) >= fewest
        self._change(training_since=(self._state.training_since or now) if trains else None)
        trains &= may_train
        wanted = max(_FEWEST_NEW_CHECKS, _NEW_CHECKS_SHARE * min(self._checks, _ENOUGH_CHECKS))
        if not trains and not (self.student and self._unassessed >= wanted):
            return None
        self._unassessed, self._taken_answers = 0, self._new_answers
        return Task(list(self._rows.values()), self._state.period, None if trains else self.student)

    def finish(self, product: Product, now: float) -> None:
        is_current = product.period == self._state.period
        if product.packed and is_current:
            self._interval = min(_LONGEST_INTERVAL, 2 * self._interval) if self.student else self._interval
            self._new_answers -= self._taken_answers
        if product.packed:
            self.student = product.student
            self._change(student=product.student.version, trained_at=now, training_since=None)
        self._change(assessment=product.assessment if is_current else Assessment())

    def certificate(self, now: float) -> Certificate:
        schedule = Schedule(model=self._settings.student.model, new_answers=self._new_answers, interval=self._interval)
        figures = {"checks": self._checks, "tally": replace(self._tally), "drift": dict(self._state.drift)}
        return self._state.model_copy(
            update=figures | {"check_chance": self._check_chance(), "schedule": schedule, "written_at": now}
        )

    def _check_chance(self) -> float:
        if not self._state.assessment.rules or max(self._state.drift.values(), default=0) >= SUSPICION:
            return 1.0
        return max(self._settings.skip.check_share, _RAISED_CHANCE * (self._checks < _ENOUGH_CHECKS))

    def _keep(self, decision: Decision) -> bool:
        if decision.decided_by != "llm" or not decision.llm or decision.known_reference != self._reference:
            return False
        period = decision.student.period if decision.student and decision.student.check else None
        key = decision.decision_id
        self._rows[key] = Answered(key, decision.pair, decision.llm, decision.evidence, period)
        if len(self._rows) > self._settings.student.window:
            self._rows.popitem(last=False)
        return True

    def _watch(self, stamp: StudentStamp, *, differs: bool) -> None:
        drift, promise = self._state.drift, self._state.promise
        if not (stamp.query and promise):
            return
        drift[stamp.query] = cusum_step(drift.get(stamp.query, 0), differs, promise)
        if drift[stamp.query] >= ALARM:
            self._change(alarms=self._state.alarms + 1, assessment=Assessment(), drift={})
            self._checks = self._unassessed = self._new_answers = 0
            self._interval, self._tally = self._settings.student.min_answers, Tally()

    def _change(self, **fields: Any) -> None:
        self._state = self._state.model_copy(update=fields)
