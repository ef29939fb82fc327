"""The columns of a table that is to be written, and its cells as text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, time
from pathlib import Path
from typing import Any

import pydantic_core

from streamer.files.rows import heading_of

_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass
class Columns:
    kinds: dict[str, set[type]] = field(default_factory=dict)  # of each column's values, in order
    parquet: Path | None = None  # the file that they came from, if it states their types
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # what a workbook offers in a column's cells

    def note(self, cells: Mapping[str, Any]) -> None:
        for name, value in cells.items():
            kinds = self.kinds.setdefault(name, set())
            if value is not None:
                is_odd = getattr(value, "tzinfo", None) or (isinstance(value, int) and abs(value) >= 2**63)
                kinds.add(str if is_odd else type(value))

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


def cell_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return _UNDECODED.sub("\ufffd", value or "")
    if isinstance(value, dict | list | bytes):
        return as_json(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def as_json(value: object) -> bytes:
    return pydantic_core.to_json(value, bytes_mode="base64", inf_nan_mode="null")
