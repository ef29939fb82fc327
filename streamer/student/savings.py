"""What a student has saved, and how often it has differed from the reference, as the checks show it."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

from streamer.records.decisions import Decision
from streamer.student.bounds import upper_limit


class Savings(NamedTuple):
    """Of the pairs that reached the student. Shares run from 0 to 1, and the bound holds with 95% confidence."""

    pairs: int = 0
    calls_saved: int = 0
    money_saved: float = 0
    disagreement: float = 0
    disagreement_bound: float = 0


@dataclass
class Tally:
    events: float = 0
    saved: float = 0
    spent: float = 0
    differing: float = 0  # among the saved, as estimated from the checks
    weights: float = 0  # for each saved call, how many events a check then stood for

    def add(self, decision: Decision, price: float) -> None:
        self.events += 1
        self.spent += price
        if not (stamp := decision.student) or not stamp.label:
            return
        if decision.decided_by == "student":
            self.saved += 1
            self.weights += 1 / stamp.ask_chance
        elif decision.label != stamp.label:
            self.differing += 1 / stamp.ask_chance - 1  # less itself, since it got the reference's label

    def halved(self) -> "Tally":
        return Tally(*(value / 2 for value in astuple(self)))

    def savings(self) -> Savings:
        if not self.saved:
            return Savings(round(self.events))
        weight, most = self.weights / self.saved, self.saved / self.events
        bound = upper_limit(self.differing / weight, self.events / weight, 0.95)
        money = self.saved * self.spent / max(1, self.events - self.saved)
        estimate = self.differing / self.events
        return Savings(round(self.events), round(self.saved), money, min(estimate, most), min(bound, most))
