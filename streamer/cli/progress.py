"""Shows a job's stage, its time left and its spend: as a bar on a terminal, and as a line now and then in a pipe."""

import time
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from streamer.cli.common import stderr

_LINE_SECONDS = 30


class JobProgress:
    def __init__(self) -> None:
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left · {task.fields[bill]}"),
            console=stderr,
            transient=True,
            disable=not stderr.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None, bill="")
        self._stage, self._next_line = "", time.monotonic() + _LINE_SECONDS

    def __call__(self, stage: str, done: int, total: int, bill: str) -> None:
        if stage != self._stage:
            self._stage = stage
            self._bar.reset(self._task, description=stage)
        self._bar.update(self._task, completed=done, total=total or None, bill=bill)
        if not stderr.is_terminal and time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            seconds = self._bar.tasks[0].time_remaining
            left = f", {timedelta(seconds=round(seconds))} left" if seconds else ""
            stderr.print(f"{stage}: {done:,} of {total:,}{left} · {bill}")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._bar.stop()
        if kind is KeyboardInterrupt:
            stderr.print("Interrupted. The answers so far are kept: run this again to resume.")
