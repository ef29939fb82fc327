"""Judged pairs, as an evaluation takes them."""

from pathlib import Path
from typing import NamedTuple

from streamer.errors import Stop
from streamer.files.table import Layout, Table
from streamer.records.events import Event, ExpertLabel
from streamer.records.pairs import Label


class Case(NamedTuple):
    event: Event
    truth: Label
    source: str | None = None

    @property
    def label(self) -> ExpertLabel:
        return ExpertLabel(**dict(self.event), label=self.truth, source=self.source)


def read_cases(path: Path, layout: Layout, part: str) -> list[Case]:
    """Ids are replaced, since files often number their rows from 1 each, and one id would hide another."""

    latest = {label.event_id: label for label in Table(path, layout).all(ExpertLabel)}
    if bare := [label.event_id for label in latest.values() if label.label and not label.pair]:
        raise Stop(f"{path}: {len(bare):,} rows have no query and ad, such as '{bare[0]}'. Every row needs its pair.")
    cases = [
        Case(Event.model_validate(dict(label) | {"event_id": f"{part}-{number}"}), label.label, label.source)
        for number, label in enumerate(latest.values())
        if label.label
    ]
    if not cases:
        raise Stop(f"{path} has no labelled pairs.")
    return cases
