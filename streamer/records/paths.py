"""Finds a value in nested fields by a path such as `payload.after.lines.0`."""

from typing import Any

from streamer.errors import Reject
from streamer.records.damage import decode_tolerantly

ABSENT: Any = object()  # as opposed to null


def unpacked(value: Any) -> Any:
    """Return what a text holds as JSON, or ABSENT if it holds none. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return decode_tolerantly(b'{"inner": %b}' % value.encode(errors="surrogateescape"))["inner"]
    except (Reject, UnicodeEncodeError):
        return ABSENT


def value_at(path: str, value: Any) -> Any:
    """A name may itself hold dots, and a text that holds JSON is looked into."""
    value = unpacked(value)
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
