"""Dates as people write them. One that could mean two moments is refused."""

import re
from datetime import datetime

import dateutil.parser

from streamer.errors import Reject


def read_date(text: str, date_format: str | None) -> datetime | str:
    advice = "say how to read it with --date-format, such as '%d/%m/%Y %H:%M'"
    try:
        if date_format:
            return datetime.strptime(text, date_format)
        if re.fullmatch(r"\d{10}(\d{3})?", text):
            return text  # Unix time
        if re.fullmatch(r"[\d.,]{1,7}|\d+[.,]\d+", text):
            raise ValueError("a bare number, such as a spreadsheet's day count")
        # Two readings that differ in what they assume: a date that is whole and clear comes out the same.
        text = re.sub(r"\b(GMT|UTC)(?=[+-]\d)", "", text)  # dateutil reads UTC+8 the POSIX way, as 8 hours behind
        day_first = not re.match(r"\d{4}", text)
        one = dateutil.parser.parse(text, default=datetime(2000, 1, 1), tzinfos=_utc_only)
        other = dateutil.parser.parse(text, default=datetime(2004, 3, 3), dayfirst=day_first, tzinfos=_utc_only)
    except (ValueError, OverflowError):
        raise Reject("invalid", f"labeled_at: cannot read '{text[:40]}' as a date; {advice}") from None
    if one != other:
        raise Reject("invalid", f"labeled_at: '{text[:40]}' is ambiguous; {advice}")
    return one


def _utc_only(zone: str | None, offset: int | None) -> int | None:
    if zone and offset is None:
        raise ValueError("names such as CST stand for several time zones")
    return offset
