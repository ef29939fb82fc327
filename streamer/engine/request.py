"""An event that is handed to the pipeline to be decided."""

from collections.abc import Callable
from dataclasses import dataclass

from streamer.errors import Reject
from streamer.records.decisions import Decision
from streamer.records.events import Event


@dataclass(eq=False)
class Request:
    event: Event
    decision_id: str
    on_outcome: Callable[[Decision | Reject], None]
    rehearsal: bool = False  # goes straight to the LLM, and is neither remembered nor reviewed
    is_popular: bool = False  # its pair fills too many of a file's rows to be left to the student
    cancelled: bool = False  # any thread may set it
    asked_at: float | None = None  # while it waits for the LLM, and has not been failing
