"""What the demo shows: a live board on a terminal, and plain lines in a pipe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client.samples import Sample
from rich.console import Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from streamer.cli.common import printable, stdout
from streamer.cli.tail import COLOURS, describe
from streamer.records.decisions import Decision
from streamer.records.events import ExpertLabel
from streamer.records.pairs import Label

_LINES_BETWEEN_SUMMARIES = 10
_LINES_BESIDE_THE_LABELS = 17


class Board:
    def __init__(self, model: str, source: str) -> None:
        self._title = f"streamer demo: {model} on {source}"
        self._status = "Waiting for Kafka."
        self._decisions: list[Decision] = []
        self._truths: dict[str, Label | None] = {}
        self._right = self._llm_right = self._fixed = 0
        self.pool = self.dead_letters = self.rehearsed = self.rehearsals_due = self._rewards = 0
        self._calibrated = False

    @property
    def labelled(self) -> int:
        return len(self._decisions)

    @contextmanager
    def showing(self, pairs: Sequence[ExpertLabel]) -> Iterator[None]:
        self._pairs = {label.event_id: label.pair for label in pairs if label.pair}
        if stdout.is_terminal:
            with Live(console=stdout, get_renderable=self._render, refresh_per_second=2):
                yield
        else:
            stdout.print(self._title, soft_wrap=True)
            yield
            stdout.print(self._summary(), soft_wrap=True)

    def say(self, status: str) -> None:
        self._status = status
        if not stdout.is_terminal:
            stdout.print(status, soft_wrap=True)

    def add_decision(self, decision: Decision) -> None:
        self._decisions.append(decision)

    def add_expert_label(self, decision: Decision, expert: ExpertLabel) -> None:
        self._truths[decision.event_id] = expert.label
        right, llm_right = decision.label == expert.label, (decision.llm or decision).label == expert.label
        self._right += right
        self._llm_right += llm_right
        self._fixed += right and not llm_right
        if not stdout.is_terminal:
            mark = self._mark(decision)
            mark.align("left", 7)
            stdout.print(mark + describe(decision), soft_wrap=True)
            if len(self._truths) % _LINES_BETWEEN_SUMMARIES == 1:
                stdout.print(self._demonstrations(decision))
                stdout.print(self._summary(), soft_wrap=True)

    def what_learning_changed(self) -> str:
        spoiled = self._fixed - (self._right - self._llm_right)
        return f"Learning corrected {self._fixed} of the LLM's answers (marked `fixed`), and spoiled {spoiled}."

    def _mark(self, decision: Decision) -> Text:
        if not (truth := self._truths.get(decision.event_id)):
            return Text("…", "dim")
        if truth != decision.label:
            return Text("WRONG", "bold red")
        return Text("right") if (decision.llm or decision).label == truth else Text("fixed", "bold cyan")

    def update(self, samples: Sequence[Sample]) -> None:
        def total(name: str, **labels: str) -> int:
            return round(sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items()))

        self.pool = total("streamer_pool_size")
        self.dead_letters = total("streamer_dead_letters_total", kind="event")
        self._rewards = total("streamer_model_records", state="rewarded")
        self.rehearsed = total("streamer_model_records", state="rehearsed")
        self.rehearsals_due = total("streamer_rehearsals_due")
        self._calibrated = bool(total("streamer_model_calibrated"))

    def _summary(self) -> Text:
        judged = len(self._truths)
        accuracy = (
            f"{self._right / judged:.0%} of {judged} (the LLM's own {self._llm_right / judged:.0%})" if judged else "–"
        )
        figures = [
            f"labelled {self.labelled}",
            f"pool {self.pool}",
            f"rehearsed {self.rehearsed}",
            f"rewards applied {self._rewards}",
        ]
        return Text(" · ".join([*figures, f"accuracy {accuracy}"] + ["calibrated"] * self._calibrated), "bold")

    def _render(self) -> RenderableType:
        table = _table("label", "P(rel)", "expert")
        for decision in self._decisions[-max(3, stdout.height - _LINES_BESIDE_THE_LABELS) :]:
            verdict = self._mark(decision)
            label = Text(decision.label, COLOURS[decision.label])
            table.add_row(label, f"{decision.probability:.2f}", verdict, *_texts(decision.pair.query, decision.pair.ad))
        parts: list[RenderableType] = [Text(self._title, "bold"), Text(self._status, "dim"), Panel(table)]
        if self._decisions:
            # It changes with every fifth label, to stay long enough to be read.
            parts.append(self._demonstrations(self._decisions[(self.labelled - 1) // 5 * 5]))
        return Group(*parts, self._summary())

    def _demonstrations(self, decision: Decision) -> Panel:
        table = _table("label", "score")
        for shown in decision.demonstrations:
            pair = self._pairs[shown.id]
            table.add_row(Text(shown.label, COLOURS[shown.label]), f"{shown.score:.2f}", *_texts(pair.query, pair.ad))
        title = Text(printable(f"demonstrations behind: {decision.pair.query} → {decision.pair.ad}"))
        return Panel(table, title=title, title_align="left")


def _table(*headings: str) -> Table:
    columns = [Column(heading, width=10 if heading == "label" else 7) for heading in headings]
    texts = [Column(heading, ratio=ratio, no_wrap=True) for heading, ratio in (("query", 2), ("ad", 3))]
    return Table(*columns, *texts, box=None, expand=True, pad_edge=False)


def _texts(*texts: str) -> list[Text]:
    return [Text(printable(text)) for text in texts]
