"""Finds a value in nested fields by a path such as `payload.after.lines.0`."""

from functools import partial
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


def value_at(path: str, value: Any, *, through_lists: bool = False) -> Any:
    """A name may itself hold dots, and a text that holds JSON is looked into.

    With `through_lists`, a name that meets a list is looked up in each of its items, which gives a list.
    """
    deeper = partial(value_at, through_lists=through_lists)
    value = unpacked(value)
    if isinstance(value, list):
        step, _, rest = path.partition(".")
        if step.isdecimal() and int(step) < len(value):
            return deeper(rest, value[int(step)]) if rest else value[int(step)]
        if through_lists and not step.isdecimal():
            found = [deeper(path, item) for item in value]
            if any(one is not ABSENT for one in found):
                return [None if one is ABSENT else one for one in found]
    elif isinstance(value, dict):
        if path in value:
            return value[path]
        for end in (place for place, character in enumerate(path) if character == "."):
            if path[:end] in value and (inner := deeper(path[end + 1 :], value[path[:end]])) is not ABSENT:
                return inner
    return ABSENT
