"""The columns of a table that is to be written, and its cells as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, time
from typing import Any

import pydantic_core

from streamer.files.rows import heading_of
from streamer.records.damage import has_bad_bytes, repaired


class LongInteger(int):
    """The kind of an integer that fits in 64 bits, but not in a float."""


@dataclass
class Columns:
    kinds: dict[str, set[type]] = field(default_factory=dict)  # of each column's values, in order
    arrow_types: Mapping[str, Any] = field(default_factory=dict)  # of those that came from Parquet
    # Only a workbook holds these.
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # all that a column's cells may hold
    widths: Mapping[str, int] = field(default_factory=dict)  # in characters, of the columns whose text is wrapped
    guidelines: Sequence[str] = ()  # the lines of a second sheet

    def note(self, cells: Mapping[str, Any]) -> None:
        for name, value in cells.items():
            kinds = self.kinds.setdefault(name, set())
            if value is not None:
                kinds.add(_kind_of(value))

    @property
    def headings(self) -> list[str]:
        return [cell_text(heading_of(name)) for name in self.kinds]

    @property
    def unique_headings(self) -> list[str]:
        """For formats that cannot repeat one."""
        return [
            f"{heading} ({name.count(chr(0)) + 1})" if name.endswith("\0") else heading
            for name, heading in zip(self.kinds, self.headings, strict=True)
        ]


def _kind_of(value: object) -> type:
    """A value that no typed column holds whole counts as text."""
    if isinstance(value, str) or getattr(value, "tzinfo", None):
        return str
    if isinstance(value, int) and abs(value) > 2**53:
        return LongInteger if abs(value) < 2**63 else str
    return type(value)


def cell_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return str(repaired(value)) if has_bad_bytes(value) else value or ""
    if isinstance(value, dict | list | bytes):
        return as_json(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def as_json(value: object) -> bytes:
    return pydantic_core.to_json(repaired(value), bytes_mode="base64", inf_nan_mode="null")
