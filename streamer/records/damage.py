"""Values that strict JSON cannot hold: text that is not UTF-8, and numbers that are not finite.

Such a value spoils a record only in a field that is read. So readers keep each bad byte as a lone surrogate, as
Python's `surrogateescape` does, and whoever takes a field from the record either refuses it or repairs it.
"""

import base64
import json
import math
import re
from collections.abc import Callable
from typing import Any

import pydantic_core

from streamer.errors import Reject
from streamer.records.parsing import MAX_EVENT_BYTES, MAX_NESTING, decode

TOO_DEEP = f"nesting deeper than {MAX_NESTING} levels"
_SURROGATE = re.compile("[\ud800-\udfff]")
_HALF_A_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the surrogates that stand for no byte


def decode_tolerantly(
    raw: bytes | None, limit: int = MAX_EVENT_BYTES, not_finite: Callable[[str], float] = lambda _: math.nan
) -> dict[str, Any]:
    """Return one JSON object within the limits, as `decode` does, but with its bad bytes left in it.

    `not_finite` gives the value of `NaN` and `Infinity`.
    """
    try:
        return decode(raw, limit)
    except Reject as refusal:
        if not raw or len(raw) > limit:
            raise
        try:
            fields = json.loads(raw.decode("utf-8-sig", "surrogateescape"), parse_constant=not_finite)
            fields = _map_leaves(fields, lambda leaf: _replace(_HALF_A_CHARACTER, leaf))
        except ValueError:
            raise refusal from None
        except RecursionError:
            raise Reject("invalid", TOO_DEEP) from None
    return within_limits(fields, limit)


def within_limits(fields: Any, limit: int = MAX_EVENT_BYTES) -> dict[str, Any]:
    """Return the fields unchanged, or raise Reject if they are no object, or are too large or too deep as JSON."""
    try:
        as_json = pydantic_core.to_json(repaired(fields), inf_nan_mode="null")
    except (RecursionError, ValueError):  # pydantic has a limit on depth too
        raise Reject("invalid", TOO_DEEP) from None
    decode(as_json, limit)
    return dict(fields)


def has_bad_bytes(value: object) -> bool:
    """Whether this text, or a text in this list, was not UTF-8."""
    texts = value if isinstance(value, list) else [value]
    return any(isinstance(text, str) and not text.isascii() and _SURROGATE.search(text) for text in texts)


def repaired(value: Any) -> Any:
    """Return a copy with the replacement character in place of each byte that was not UTF-8."""
    return _map_leaves(value, lambda leaf: _replace(_SURROGATE, leaf))


def as_json_values(value: Any) -> Any:
    """Return a copy with bytes in Base64, and with None in place of each number that is not finite."""
    return _map_leaves(value, _as_json_value)


def _as_json_value(leaf: object) -> object:
    if isinstance(leaf, bytes):
        return base64.b64encode(leaf).decode()
    return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf


def _replace(surrogates: re.Pattern[str], leaf: object) -> object:
    return surrogates.sub("\ufffd", leaf) if isinstance(leaf, str) and not leaf.isascii() else leaf


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_leaves(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_leaves(inner, change) for inner in value]
    return change(value)
