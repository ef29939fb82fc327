"""Finds a value in nested fields by a path such as `payload.after.lines.0`."""

from typing import Any

from streamer.errors import Reject
from streamer.records.parsing import decode

ABSENT: Any = object()  # as opposed to null


def value_at(path: str, value: Any) -> Any:
    """A name may itself hold dots, and a text that holds JSON is looked into."""
    if isinstance(value, str):
        try:
            value = decode(b'{"inner": %b}' % value.encode(errors="replace"))["inner"]
        except Reject:
            return ABSENT
    if isinstance(value, list):
        step, _, rest = path.partition(".")
        if step.isdecimal() and int(step) < len(value):
            return value_at(rest, value[int(step)]) if rest else value[int(step)]
    elif isinstance(value, dict):
        if path in value:
            return value[path]
        for end in (place for place, character in enumerate(path) if character == "."):
            if path[:end] in value and (found := value_at(path[end + 1 :], value[path[:end]])) is not ABSENT:
                return found
    return ABSENT
