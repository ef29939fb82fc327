"""What a student has saved, and how often it has differed from the reference, as the checks show it."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

from streamer.records.decisions import Decision
from streamer.student.certification import upper_limit


class Savings(NamedTuple):
    """Figures for the pairs that reached the student. Shares run from 0 to 1, and the bound has 95% confidence."""

    pairs: int = 0
    calls_saved: int = 0
    money_saved: float = 0
    disagreement: float = 0
    disagreement_bound: float = 0


@dataclass
class Tally:
    """Running sums over the decisions that have a student's stamp. Certificates store it under these names."""

    events: float = 0
    saved: float = 0  # the student's own labels
    spent: float = 0
    differing: float = 0  # how many of the student's labels differ from the reference, as estimated from the checks
    weights: float = 0  # the sum, over the student's labels, of how many events one check then stood for
    asked_later: float = 0  # the student's labels whose pair came again, and so cost its call after all

    def add(self, decision: Decision, price: float) -> None:
        stamp = decision.student
        if not stamp:
            return
        if stamp.is_second_sight:
            self.asked_later += 1
            return
        self.events += 1
        self.spent += price
        if decision.decided_by == "student":
            self.saved += 1
            self.weights += 1 / stamp.ask_chance
        elif stamp.label and decision.label != stamp.label:
            # This check stands for 1 / ask_chance events. One of those is itself, which got the reference's label.
            self.differing += 1 / stamp.ask_chance - 1

    def halved(self) -> "Tally":
        return Tally(*(value / 2 for value in astuple(self)))

    def savings(self) -> Savings:
        """Assuming that each event was checked independently, with the chance in its stamp, return the figures."""
        if not self.saved:
            return Savings(round(self.events))
        events_per_check = self.weights / self.saved
        estimate = self.differing / self.events
        bound = upper_limit(self.differing / events_per_check, self.events / events_per_check, 0.95)
        students_share = self.saved / self.events  # No other label can differ.
        calls_saved = max(0, self.saved - self.asked_later)
        price_of_a_call = self.spent / max(1, self.events - self.saved)
        return Savings(
            pairs=round(self.events),
            calls_saved=round(calls_saved),
            money_saved=calls_saved * price_of_a_call,
            disagreement=min(estimate, students_share),
            disagreement_bound=min(bound, students_share),
        )
