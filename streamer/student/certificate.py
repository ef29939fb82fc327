"""The trainer's word to the labelers: which student may answer, and where. It also carries the trainer's figures."""

from typing import Any, Literal

from streamer.records.decisions import QueryKind
from streamer.records.events import Record
from streamer.student.rules import Rule
from streamer.student.savings import Tally

CERTIFICATE_SECONDS = 300  # past this, nobody is watching the checks
FORECAST_PROMISES = (0.02, 0.05, 0.1)
_ROUTING = ("alarms", "student", "assessment", "check_chance")


class Agreement(Record):
    """Of the network alone with the reference."""

    checks: int
    share: float


class Assessment(Record):
    """How one student did on the checks that it was not trained on."""

    rules: dict[QueryKind, Rule] = {}
    forecast: dict[str, float] = {}  # the share of calls that each promise would save
    agreement: dict[QueryKind, Agreement] = {}


class Schedule(Record):
    """Counted in the LLM's answers. Each student waits for twice as many as the last."""

    model: str
    new_answers: int  # since the last student
    interval: int


class Certificate(Record):
    schema_version: Literal[1] = 1
    reference: str  # the `certificate` of `Keys`. Checks under one key say nothing about another
    promise: float | None = None
    alarms: int = 0
    student: str | None = None
    trained_at: float | None = None
    training_since: float | None = None  # when the next student fell due
    assessment: Assessment = Assessment()
    check_chance: float = 1.0
    checks: int = 0  # since the last alarm
    drift: dict[QueryKind, float] = {}
    schedule: Schedule | None = None
    tally: Tally = Tally()
    written_at: float = 0

    @property
    def period(self) -> str:
        return f"{self.reference}.{self.alarms}"

    def routes_as(self, other: "Certificate") -> bool:
        return all(getattr(self, name) == getattr(other, name) for name in _ROUTING)

    def figures(self) -> dict[str, Any]:
        """For `status`, `explain` and an exported student."""
        quality = {"checks", "sure_share", "disagreement", "bound"}
        return {
            "version": self.student,
            "trained_at": self.trained_at,
            "promise": self.promise,
            **self.tally.savings()._asdict(),
            "certified": {kind: rule.model_dump(include=quality) for kind, rule in self.assessment.rules.items()},
            "agreement_alone": {kind: one.model_dump() for kind, one in self.assessment.agreement.items()},
            "would_save": self.assessment.forecast,
            "check_chance": self.check_chance,
            "alarms": self.alarms,
            "expires_at": self.written_at + CERTIFICATE_SECONDS,
        }
